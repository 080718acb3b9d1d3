"""Builds the result of a restore, with NNX objects, `jax.Ref`s and stateful objects.

Such a mutable object in the template is either copied or updated in place. One that is updated in
place is called *live*.
"""

import copy
import dataclasses
import functools
import logging
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jaxckpt._compat import flax_versions, jax_versions
from jaxckpt._errors import MismatchError
from jaxckpt._models import nnx, pytorch, stateful
from jaxckpt._models.flattening import AbstractRef, Identity
from jaxckpt._tree import containers
from jaxckpt._tree.assemble import Placed
from jaxckpt._tree.nodes import Array, Branch, Constant, Node
from jaxckpt._typing import PyTree

_LOG = logging.getLogger("jaxckpt")


@dataclasses.dataclass
class Builder:
    """Builds one tree from fitted nodes.

    `build` does not modify live objects. It queues their updates, `apply` makes them, and `undo`
    reverts them. That lets a restore change either all objects or none.

    Attributes:
        label: The name of the source in error messages.
        shared: `Fitting.shared`: the node that holds the values of each shared object. An object
            that is not listed takes the values at its first path.
    """

    label: str = ""
    shared: Mapping[Hashable, Branch] = dataclasses.field(default_factory=dict)
    _placed: Placed = dataclasses.field(default_factory=dict)
    _built: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    _changes: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    _undos: list[Callable[[], object]] = dataclasses.field(default_factory=list)

    def build(self, root: Node, placed: Placed) -> PyTree:
        """Returns the tree that `root` describes, given the final value of each array."""
        self._placed = placed
        try:
            return self._value(root)
        finally:
            self._placed, self._built = {}, {}

    def apply(self) -> None:
        """Updates the live objects. If this raises, the caller must call `undo`."""
        with jax.transfer_guard("allow"):
            for change in self._changes:
                change()

    def undo(self) -> None:
        """Reverts the updates that `apply` made. If one fails, the others are still reverted."""
        failures = []
        while self._undos:
            try:
                self._undos.pop()()
            except Exception as error:
                failures.append(error)
        if failures:
            _LOG.error("An object refused its own earlier state: %r", failures[0])

    def _value(self, node: Node) -> Any:
        if isinstance(node, Array):
            return self._placed[node]
        if isinstance(node, Constant):
            return node.value
        if node.role == "stateful" and not node.children and node.identity not in self.shared:
            return node.origin
        if node.identity is None:
            return self._new(node)
        if node.identity not in self._built:
            node = self.shared.get(node.identity, node)
            self._built[node.identity] = self._update(node) if _is_live(node) else self._new(node)
        return self._built[node.identity]

    def _children(self, node: Branch) -> dict[Hashable, Any]:
        return {key: self._value(child) for key, child in node.children.items()}

    def _new(self, node: Branch) -> Any:
        """Returns a new object for `node`, leaving the template's object unchanged."""
        if node.role == "graph":
            # Register the module before building its children, which may refer back to it.
            result = self._built[node.identity] = nnx.shallow_copy(node.origin)
            nnx.set_attributes(result, self._children(node))
            return result
        if node.role == "stateful":
            return self._state(node.children["value"], tensors=False)
        children = self._children(node)
        if node.kind != "variable" or node.origin is None:
            return containers.build(node, children)
        if not (jax_versions.is_ref(node.origin) or isinstance(node.origin, AbstractRef)):
            return nnx.variable_like(node.origin, children["value"])
        value = children["value"]
        return AbstractRef(value) if isinstance(value, jax.ShapeDtypeStruct) else jax.new_ref(value)

    def _update(self, node: Branch) -> Any:
        """Queues the update of a live object, and returns that object."""
        target = self._built[node.identity] = node.origin
        if node.role == "stateful":
            state = self._state(node.children["value"], tensors=True)
            # A user's `set_state` is the most likely update to fail, so it runs first.
            self._changes.insert(0, functools.partial(self._set_state, node, state))
            return target
        children = self._children(node)
        if node.role == "graph":
            self._changes.append(functools.partial(self._set_attributes, target, children))
        elif jax_versions.is_ref(target):
            self._changes.append(functools.partial(self._set_ref, target, children["value"]))
        else:
            self._changes.append(functools.partial(self._set_variable, target, children["value"]))
        return target

    def _state(self, node: Node, *, tensors: bool) -> Any:
        """Builds the state of a stateful object.

        NumPy arrays in the state stay writable NumPy arrays, whatever `device=` says. With
        `tensors`, stored PyTorch tensors become tensors again.
        """
        if isinstance(node, Array) and node.kind == "numpy":
            return np.require(self._placed[node], requirements="W")
        if not isinstance(node, Branch):
            return self._value(node)
        children = {
            key: self._state(child, tensors=tensors) for key, child in node.children.items()
        }
        if tensors and list(children) == [stateful.TENSOR]:
            return pytorch.to_tensor(children[stateful.TENSOR])
        return containers.build(node, children)

    def _set_state(self, node: Branch, state: Any) -> None:
        accessors = stateful.accessors(node.origin)
        assert accessors is not None and node.details is not None
        try:
            self._undos.append(functools.partial(accessors.set, copy.deepcopy(accessors.get())))
            accessors.set(state)
        except Exception as error:
            raise MismatchError(
                f"{self.label} does not fit {node.details['path']}: the "
                f"{type(node.origin).__name__} refused its saved state with "
                f"{type(error).__name__}: {error!s:.1000}\n"
                "Nothing was changed. To restore the rest, leave it out of the state."
            ) from error

    def _set_attributes(self, node: Any, values: dict[Hashable, Any]) -> None:
        before = {key: nnx.get_attribute(node, key) for key in values}
        self._undos.append(functools.partial(nnx.set_attributes, node, before))
        nnx.set_attributes(node, values)

    def _set_variable(self, variable: Any, value: Any) -> None:
        before = flax_versions.raw_value(variable)
        self._undos.append(functools.partial(flax_versions.set_raw_value, variable, before))
        flax_versions.set_raw_value(variable, value)

    def _set_ref(self, ref: Any, value: Any) -> None:
        value = value if isinstance(value, jax.Array | np.ndarray) else np.asarray(value, ref.dtype)
        if value.dtype != ref.dtype:
            raise MismatchError(
                f"{self.label} has {value.dtype} values for a jax.Ref of {ref.dtype}, which cannot "
                'change its dtype. Pass dtypes="cast".'
            )
        self._undos.append(functools.partial(ref.__setitem__, ..., ref[...]))
        ref[...] = value


def _is_live(node: Branch) -> bool:
    return isinstance(node.identity, Identity) and node.identity.scope is None
