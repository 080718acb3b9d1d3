"""The state as it was at the last `maybe_save`, for a save after the loop has failed.

A preemption signal often reaches the data workers too, and their death makes the loop raise at
some point within a step. The state may be half updated by then, so it is not what is saved.
"""

import copy
import dataclasses
import logging
import random
import weakref
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxckpt._checkpoint.saver import Saver
from jaxckpt._checkpoint.state import State
from jaxckpt._checkpoint.team import Team
from jaxckpt._errors import CheckpointError
from jaxckpt._models import nnx, stateful
from jaxckpt._storage.location import Location

_LOG = logging.getLogger("jaxckpt")

# The other processes may be stuck in a step that this one never took, and the job has little time.
_SECONDS_FOR_OTHERS_TO_FAIL = 30
_PLAIN = frozenset([bool, int, float, complex, str, bytes])
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_MOST_BYTES_COPIED = 1 << 16


class _Position:
    """Is saved as the iterator or generator that had this state."""

    def __init__(self, state: Any) -> None:
        self._state = state

    def get_state(self) -> Any:
        return self._state

    def set_state(self, state: Any) -> None:
        self._state = state


class BetweenSteps:
    """It is made at every step, so it copies little, and keeps no large array alive."""

    def __init__(self, state: State) -> None:
        leaves, self._structure = jax.tree.flatten(state)
        self._has_mutable_leaf = False
        self._leaves = [leaf if type(leaf) in _PLAIN else self._held(leaf) for leaf in leaves]

    def _held(self, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            # A counter or a PRNG key may be replaced before the batch is fetched.
            return leaf if leaf.shape in ((), (2,)) else weakref.ref(leaf)
        if isinstance(leaf, np.ndarray | np.generic) and leaf.nbytes <= _MOST_BYTES_COPIED:
            return leaf.copy()
        is_stateful = stateful.accessors(leaf) is not None
        if is_stateful and isinstance(leaf, _GENERATORS):
            return _Position(stateful.get_state(leaf))
        if is_stateful and isinstance(leaf, Iterable):
            return _Position(copy.deepcopy(stateful.get_state(leaf)))
        self._has_mutable_leaf |= is_stateful or not callable(leaf) or nnx.is_graph_node(leaf)
        return weakref.ref(leaf) if isinstance(leaf, np.ndarray) else leaf

    def save(self, saver: Saver, team: Team, now: State, root: Location) -> bool:
        """Saves the state as it was, and returns whether it could. A failure is only logged."""
        hurried = dataclasses.replace(team, timeout=min(team.timeout, _SECONDS_FOR_OTHERS_TO_FAIL))
        try:
            state = hurried.together("ending after a signal", lambda: self._recover(now))
            saver.save(team, state, None, wait=True, cause="preempted")
        except (CheckpointError, OSError) as error:
            _LOG.error("The loop ended after a signal, and no last save was made: %s", error)
            return False
        _LOG.warning("The loop ended after a signal. Its last whole step is saved in %s.", root)
        return True

    def _recover(self, now: State) -> State:
        """Returns the state as it was, unless training has since replaced a part of it."""
        changed = CheckpointError("the state has changed since the last maybe_save")
        leaves = [leaf() if isinstance(leaf, weakref.ref) else leaf for leaf in self._leaves]
        if any(x is None or (isinstance(x, jax.Array) and x.is_deleted()) for x in leaves):
            raise changed
        if self._has_mutable_leaf:
            # A change within such a leaf does not show, so all the others must show none.
            current = jax.tree.leaves(now)
            if len(current) != len(leaves) or not all(map(_is_unchanged, leaves, current)):
                raise changed
        state: State = jax.tree.unflatten(self._structure, leaves)
        return state


def _is_unchanged(before: Any, now: Any) -> bool:
    if isinstance(before, np.ndarray | np.generic) and before is not now:
        return bool(np.array_equal(before, now))
    return before is now or isinstance(before, _Position)
