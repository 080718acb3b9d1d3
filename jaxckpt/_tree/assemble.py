"""Turns nodes and their data into a live tree."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format

from jaxckpt._errors import columns, count, warn
from jaxckpt._tree import containers
from jaxckpt._tree.dtypes import HostArray, converted
from jaxckpt._tree.nodes import Array, Constant, Node, arrays, leaves, path_name
from jaxckpt._tree.placing import Placing, is_divided
from jaxckpt._tree.shards import Shards, box_of, view, whole_box
from jaxckpt._tree.transfer import put_on_devices

_Owned = dict[Array, HostArray | Shards]


Placed: TypeAlias = Mapping[Array, Any]
"""The finished value of each array."""


def build(node: Node, placed: Placed) -> Any:
    """Returns new containers around the arrays."""
    if isinstance(node, Array):
        return placed[node]
    if isinstance(node, Constant):
        return node.value
    children = {key: build(child, placed) for key, child in node.children.items()}
    return containers.build(node, children)


def assemble(
    root: Node,
    data: _Owned,
    placing: Placing | None = None,
    build: Callable[[Node, Placed], Any] = build,
) -> Any:
    """Returns the tree that `root` describes.

    Args:
        root: Stored nodes, or the result of fitting them to a template.
        data: The values of its arrays, or of `placing.boxes()`. They move into the result.
        placing: By default, each array is of its own kind, and goes where its `origin` is.
        build: Puts the tree together, once the arrays are in their places.
    """
    placing = placing or Placing.of(root, {})
    _cast(root, data, placing.targets)
    # The caller asked for these transfers, so a guard against accidental ones does not apply.
    with jax.transfer_guard("allow"):
        return build(root, _place(arrays(root), data, placing))


def _cast(root: Node, data: _Owned, targets: Mapping[Array, Array]) -> None:
    lost: collections.Counter[Node] = collections.Counter()

    def cast(node: Array, values: HostArray) -> HostArray:
        result, changed = converted(values, targets[node].stored_dtype)
        lost[node] += changed
        return result

    for node, target in targets.items():
        if node in data and node.kind != "key" and target.dtype != node.dtype:
            value, change = data[node], functools.partial(cast, node)
            data[node] = value.map(change) if isinstance(value, Shards) else change(value)
    if lost.total():
        rows = [
            (path_name(path), f"{count(lost[node], 'value')}, as {targets[node].dtype}")
            for path, node in leaves(root)
            if isinstance(node, Array) and lost[node]
        ]
        warn(f"The template's dtypes cannot hold all the stored values:\n{columns(rows)}")


def _place(nodes: list[Array], data: _Owned, placing: Placing) -> dict[Array, Any]:
    placed: dict[Array, Any] = {}
    single: dict[Array, Any] = {}
    for node in nodes:
        target, value = placing.targets.get(node, node), data[node]
        if is_divided(place := placing.places.get(node)):
            placed[node] = _divided(node, target, value, place)
            continue
        assert not isinstance(value, Shards)
        if node in placing.places:
            placed[node], single[node] = _typed(node, target, value), place
        else:
            placed[node] = value[()] if target.kind == "scalar" else value
    # So that a value that has been copied is freed at once.
    data.clear()
    put_on_devices(placed, single)
    for node, layout in placing.layouts.items():
        if placed[node].format.layout != layout:
            placed[node] = jax.device_put(placed[node], Format(layout, placed[node].sharding))
    return placed


def _divided(node: Array, target: Array, value: HostArray | Shards, sharding: Any) -> Any:
    """Unlike `jax.device_put`, this does not gather the value from every process to compare it."""
    whole = whole_box(node.stored_shape)

    def part(index: Any) -> HostArray:
        box = box_of(index, node.stored_shape)
        return value.parts[box] if isinstance(value, Shards) else view(value, whole, box)

    dtype = node.stored_dtype if node.kind == "key" else target.stored_dtype
    array = jax.make_array_from_callback(node.stored_shape, sharding, part, dtype)
    if (typed := _typed(node, target, array)) is array:
        return array
    return typed if typed.sharding == sharding else jax.device_put(typed, sharding)


def _typed(node: Array, target: Array, value: Any) -> Any:
    """Gives the value what only JAX's types can say: that it is a key, or weak."""
    if node.kind == "key":
        return jax.random.wrap_key_data(value, impl=node.impl)
    return _weakly_typed(value) if node.weak and target.dtype == node.dtype else value


def _weakly_typed(value: HostArray) -> Any:
    # JAX has no public cast to a weak type, but `full_like` takes the weakness of its model.
    zero = np.zeros((), value.dtype).item()
    if jnp.result_type(zero) != value.dtype:
        return value
    return jnp.vectorize(lambda element: jax.lax.full_like(zero, element))(value)
