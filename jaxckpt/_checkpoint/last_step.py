"""Remembers the state at the last `maybe_save`, so that it can be saved after the loop has failed.

A preemption signal often kills the data workers too, which makes the loop raise in the middle of a
step. The live state may be half updated by then, so the snapshot is saved instead.
"""

import copy
import dataclasses
import logging
import math
import weakref
from typing import Any

import jax
import numpy as np

from jaxckpt._checkpoint.saver import Saver
from jaxckpt._checkpoint.state import State
from jaxckpt._errors import CheckpointError
from jaxckpt._models import nnx, stateful
from jaxckpt._processes.group import ProcessGroup
from jaxckpt._storage.location import Location
from jaxckpt._tree.flatten import SCALARS

_LOG = logging.getLogger("jaxckpt")

# The other processes may be stuck in a step that this one never took, and the job has little time.
_SECONDS_FOR_OTHERS_TO_FAIL = 30
_PLAIN = frozenset(SCALARS)
_MOST_BYTES_COPIED, _MOST_LEAVES_COPIED = 4 << 20, 2000


class _Position:
    """Holds the state of an iterator or generator, and is saved as that object would be."""

    def __init__(self, state: Any) -> None:
        self._state = state

    def get_state(self) -> Any:
        return self._state

    def set_state(self, state: Any) -> None:
        self._state = state


class LastStepSnapshot:
    """The snapshot is taken at every step, so it copies little and keeps no large array alive."""

    def __init__(self) -> None:
        self._noted: tuple[Any, list[Any]] | None = None
        self._obstacle: str | None = None
        self.has_unsaved_step = False

    def note(self, state: State) -> None:
        self._noted, self.has_unsaved_step = None, True
        if self._obstacle is not None:
            return
        try:
            leaves, structure = jax.tree.flatten(state)
            self._noted = structure, [x if type(x) in _PLAIN else _held(x) for x in leaves]
        except Exception as error:
            # This must not stop training, and would cost as much at every later step.
            self._obstacle = str(error)

    def forget(self) -> None:
        """Drops the snapshot, because the state has been saved or restored since."""
        self._noted, self.has_unsaved_step = None, False

    def save(self, saver: Saver, group: ProcessGroup, root: Location) -> bool:
        """Saves the state as it was, and returns whether it could. A failure is only logged."""
        hurried = dataclasses.replace(
            group, timeout=min(group.timeout, _SECONDS_FOR_OTHERS_TO_FAIL)
        )
        try:
            state = hurried.run_on_all("ending after a signal", self._recover)
            saver.save(group, state, None, wait=True, cause="preempted")
        except (CheckpointError, OSError) as error:
            _LOG.error("The loop ended after a signal, and no last save was made: %s", error)
            return False
        _LOG.warning("The loop ended after a signal. Its last whole step is saved in %s.", root)
        return True

    def _recover(self) -> State:
        if self._noted is None:
            raise CheckpointError(self._obstacle)
        structure, held = self._noted
        leaves = [leaf() if isinstance(leaf, weakref.ref) else leaf for leaf in held]
        if any(x is None or (isinstance(x, jax.Array) and x.is_deleted()) for x in leaves):
            raise CheckpointError("the state has changed since the last maybe_save")
        state: State = jax.tree.unflatten(structure, leaves)
        return state


def _held(leaf: Any) -> Any:
    """Returns a copy of the leaf or a weak reference to it, from which to get its value later."""
    if isinstance(leaf, jax.Array):
        # A counter or a PRNG key may be replaced before the batch is fetched.
        return leaf if leaf.shape in ((), (2,)) else weakref.ref(leaf)
    if isinstance(leaf, np.ndarray) and not leaf.flags.writeable:
        return weakref.ref(leaf)
    if isinstance(leaf, np.ndarray | jax.Ref):
        _check_small(leaf, [leaf])
        return leaf[...] if isinstance(leaf, jax.Ref) else leaf.copy()
    if nnx.is_graph_node(leaf) or nnx.is_a(leaf, "Variable"):
        raise CheckpointError(f"the state has a {type(leaf).__name__}, which is no pytree")
    if stateful.accessors(leaf) is None:
        return leaf
    state = stateful.get_state(leaf)
    _check_small(leaf, jax.tree.leaves(state))
    return _Position(copy.deepcopy(state))


def _check_small(owner: Any, leaves: list[Any]) -> None:
    arrays = [leaf for leaf in leaves if type(leaf) not in _PLAIN and hasattr(leaf, "shape")]
    nbytes = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
    if nbytes > _MOST_BYTES_COPIED or len(leaves) > _MOST_LEAVES_COPIED:
        raise CheckpointError(
            f"the state has a {type(owner).__name__} that changes in place, and is too large to "
            "copy at every step"
        )
