"""Turns a live tree into nodes."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxckpt._compat import jax_versions
from jaxckpt._errors import CheckpointError, columns, count
from jaxckpt._tree import containers
from jaxckpt._tree.constants import is_encodable
from jaxckpt._tree.dtypes import dtype_name
from jaxckpt._tree.nodes import (
    MAX_DEPTH,
    Array,
    ArrayKind,
    Branch,
    BranchKind,
    Constant,
    Node,
    Path,
    child_path,
    path_name,
)

SCALARS = (bool, int, float, complex, str, bytes)


def flatten(tree: Any, where: str) -> Node:
    """Returns the nodes of a plain pytree, such as a file's content, each with its `origin`.

    Nothing is refused: a leaf of an unknown type becomes a `Constant`, and a leaf that is an
    `Array` node already, not yet read, stays one.
    """
    return Flattener(where, saving=False).visit(tree, (), 0)


class _UnstorableError(Exception):
    """Says why a leaf cannot be stored."""


@dataclasses.dataclass
class Flattener:
    """One pass over a tree. A subclass adds kinds of objects through `container` and `other`.

    Attributes:
        where: The path or the template that errors name.
        saving: Whether the nodes are to be stored. They then hold no reference to the tree.
        live: When saving, the array that each node stands for.
        refused: The path of each leaf that cannot be stored, and why.
    """

    where: str
    saving: bool
    live: dict[Array, Any] = dataclasses.field(default_factory=dict)
    refused: list[tuple[str, str]] = dataclasses.field(default_factory=list)

    def visit(self, value: Any, path: Path, depth: int) -> Node:
        try:
            array = _array_node(value, self.saving)
        except _UnstorableError as error:
            return self.other(value, path, depth, str(error))
        if array is not None:
            if self.saving:
                self.live[array] = value
            return array
        if isinstance(value, SCALARS):
            return Constant(value)
        if depth >= MAX_DEPTH:
            raise CheckpointError(
                f"{self.where}: the tree is nested over {MAX_DEPTH} deep, or contains itself, "
                f"under {path_name(path[:4])}."
            )
        kind = containers.container_kind(value)
        if kind is None:
            return self.other(value, path, depth, _why_not(value))
        return self.container(value, kind, path, depth)

    def container(self, value: Any, kind: BranchKind, path: Path, depth: int) -> Node:
        children = self.children(containers.children_of(value, kind), kind, path, depth)
        details = containers.details_of(value, kind)
        return Branch(kind, children, details, None if self.saving else value)

    def children(
        self, items: Iterable[tuple[Hashable, Any]], kind: BranchKind, path: Path, depth: int
    ) -> dict[Hashable, Node]:
        children: dict[Hashable, Node] = {}
        for key, child in items:
            if key in children:
                raise CheckpointError(
                    f"{self.where}: {path_name(path)} has two children named {key!r}."
                )
            if self.saving and type(key) is not str and not is_encodable(key):
                self.refused.append((path_name((*path, key)), f"its key is {_a(key)}"))
            children[key] = self.visit(child, child_path(path, kind, key), depth + 1)
        return children

    def other(self, value: Any, path: Path, depth: int, reason: str) -> Node:
        """Returns the node for what is neither a container nor a leaf that can be stored."""
        self.refused.append((path_name(path), reason))
        return Constant(value)

    def check_storable(self) -> None:
        """Raises a `CheckpointError` that names the leaves which cannot be stored, if any."""
        if self.refused:
            raise CheckpointError(
                f"Cannot save to {self.where}: {count(len(self.refused), 'value')} cannot be "
                f"stored:\n{columns(self.refused)}\n"
                "A save holds arrays, PRNG keys, numbers, strings and bytes, in pytree containers, "
                "and objects that have get_state and set_state, or state_dict and load_state_dict."
            )


def _array_node(value: Any, saving: bool) -> Array | None:
    origin = None if saving else value
    if isinstance(value, np.ndarray | np.generic):
        if isinstance(value, np.ma.MaskedArray):
            raise _UnstorableError("a masked array; store its data and its mask apart")
        if isinstance(value, str | bytes) and not value:
            return None  # NumPy has no arrays of zero-width strings.
        kind: ArrayKind = "numpy" if isinstance(value, np.ndarray) else "scalar"
        return Array(value.shape, _storable_name(value.dtype), kind, origin=origin)
    if isinstance(value, Array) and not saving:
        return dataclasses.replace(value)
    if not isinstance(value, jax.Array | jax.ShapeDtypeStruct) or jax_versions.is_traced_ref(value):
        return None
    if saving:
        _check_holds_data(value)
    if isinstance(value.dtype, np.dtype):
        weak = bool(getattr(value, "weak_type", False))
        return Array(value.shape, _storable_name(value.dtype), "jax", weak, origin=origin)
    if not jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
        raise _UnstorableError(f"an array of dtype {value.dtype}")
    if isinstance(value, jax.ShapeDtypeStruct):
        return Array(value.shape, str(value.dtype), "key", origin=origin)
    impl = jax.random.key_impl(value)
    if not isinstance(impl, str):
        raise _UnstorableError("a key of a custom generator; store jax.random.key_data(key)")
    words = jax.eval_shape(jax.random.key_data, value).shape[-1]
    return Array(value.shape, str(value.dtype), "key", impl=impl, words=words, origin=origin)


def _storable_name(dtype: np.dtype[Any]) -> str:
    if (name := dtype_name(dtype)) is None:
        raise _UnstorableError(f"an array of dtype {dtype}")
    return name


def _check_holds_data(value: Any) -> None:
    if isinstance(value, jax.ShapeDtypeStruct):
        raise _UnstorableError("a ShapeDtypeStruct, which has no values")
    if isinstance(value, jax.core.Tracer):
        raise _UnstorableError("a tracer; save outside jit, grad and vmap")
    if value.is_deleted():
        raise _UnstorableError("an array that was donated or deleted; save the step's result")


def _why_not(value: Any) -> str:
    if callable(value):
        return f"{_a(value)}, which is code; filter it out, or make it a static field"
    if isinstance(value, Iterator):
        return f"{_a(value)}, an iterator with no get_state; store its position as a number"
    if dataclasses.is_dataclass(value):
        return f"{_a(value)}; register it with jax.tree_util.register_dataclass"
    return _a(value)


def _a(value: Any) -> str:
    return f"of type {type(value).__name__}"
