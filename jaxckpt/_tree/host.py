"""Brings a tree's arrays to the host, and looks at their values there."""

import cmath
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxckpt._errors import CheckpointError
from jaxckpt._tree.dtypes import HostArray
from jaxckpt._tree.nodes import Array, Node, leaves, path_name, type_name
from jaxckpt._tree.shards import Parts, Shards, Shares, is_spread

_CHUNK = 1 << 20


def snapshot(live: Mapping[Array, Any], *, copy_numpy: bool) -> Parts:
    """Returns the values of `live` as NumPy arrays; of a sharded one, this process's share.

    On the CPU a JAX array gives a view, at no cost. JAX does not reuse a buffer that has a view,
    so the view outlives donation. A NumPy leaf outlives changes only with `copy_numpy`.
    """
    data: dict[Array, HostArray | Shards] = {}
    whole, spread = {}, {}
    shares, is_alone = Shares(), jax.process_count() == 1
    for node, value in live.items():
        if node.kind not in ("jax", "key"):
            data[node] = np.array(value, order="C") if copy_numpy else np.asarray(value)
        elif not node.nbytes:
            data[node] = np.empty(node.stored_shape, node.stored_dtype)
        else:
            array = jax.random.key_data(value) if node.kind == "key" else value
            # Among several processes, each has its own copy of an array that it alone holds.
            if is_spread(array) and (is_alone or not array.is_fully_addressable):
                spread[node] = array.sharding.shard_shape(array.shape), shares.take(array)
            else:
                whole[node] = array
    if jax.default_backend() != "cpu":
        for array in [*whole.values(), *(a for _, own in spread.values() for a in own.values())]:
            array.copy_to_host_async()
    data.update((node, np.asarray(array)) for node, array in whole.items())
    for node, (tile, own) in spread.items():
        parts = {box: np.asarray(array) for box, array in own.items()}
        data[node] = Shards(node.stored_shape, node.stored_dtype, tile, parts)
    return data


def whole_values(live: Mapping[Array, Any], where: str) -> dict[Array, HostArray]:
    """Returns the values of `live` as NumPy arrays, each in one piece."""
    values = {}
    for node, value in live.items():
        if isinstance(value, jax.Array) and not (
            value.is_fully_addressable or value.is_fully_replicated
        ):
            raise CheckpointError(
                f"{where} needs whole arrays, and {type_name(node)} is sharded over several "
                "processes. Save it with Orbax, and go on from there in one process."
            )
        values[node] = np.asarray(jax.random.key_data(value) if node.kind == "key" else value)
    return values


def non_finite(root: Node, data: Parts) -> list[tuple[str, str]]:
    """Returns the name of each leaf that holds NaN or infinity, and how much of it does."""
    found = []
    for path, leaf in leaves(root):
        if not isinstance(leaf, Array):
            if isinstance(leaf.value, float | complex) and not cmath.isfinite(leaf.value):
                found.append((path_name(path), f"is {leaf.value}"))
        elif leaf.is_inexact:
            parts = [part.reshape(-1) for part in Shards.of(data[leaf]).parts.values()]
            size = sum(part.size for part in parts)
            finite = sum(
                np.count_nonzero(np.isfinite(part[start : start + _CHUNK]))
                for part in parts
                for start in range(0, part.size, _CHUNK)
            )
            if finite < size:
                found.append((path_name(path), f"{size - finite:,} of {size:,} values"))
    return found
