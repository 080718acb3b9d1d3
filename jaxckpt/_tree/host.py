"""Brings a tree's arrays to the host."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxckpt._errors import CheckpointError
from jaxckpt._tree.dtypes import HostArray
from jaxckpt._tree.nodes import Array, type_name
from jaxckpt._tree.shards import Parts, Shards, Shares, is_spread


def snapshot(live: Mapping[Array, Any], *, copy: bool) -> Parts:
    """Returns the values of `live` as NumPy arrays; of a sharded one, this process's share.

    Args:
        copy: Whether the result must outlive changes to the arrays. Otherwise one that is in host
            memory gives a view. A JAX array there is copied too: it may share its memory with a
            NumPy array that the program goes on to change, and JAX does not say whether it does.
    """
    data: dict[Array, HostArray | Shards] = {}
    whole, spread = {}, {}
    shares, is_alone = Shares(), jax.process_count() == 1
    is_cpu = jax.default_backend() == "cpu"
    for node, value in live.items():
        if node.kind not in ("jax", "key"):
            data[node] = np.array(value, order="C") if copy else np.asarray(value)
        elif not node.nbytes:
            data[node] = np.empty(node.stored_shape, node.stored_dtype)
        else:
            array = jax.random.key_data(value) if node.kind == "key" else value
            # Among several processes, each has its own copy of an array that it alone holds.
            if is_spread(array) and (is_alone or not array.is_fully_addressable):
                own = {box: _disposable(part, is_cpu) for box, part in shares.take(array).items()}
                spread[node] = array.sharding.shard_shape(array.shape), own
            else:
                whole[node] = _disposable(array, is_cpu)
    if not is_cpu:
        for array in [*whole.values(), *(a for _, own in spread.values() for a in own.values())]:
            array.copy_to_host_async()
    to_host = functools.partial(_to_host, copy=copy, is_cpu=is_cpu)
    data.update((node, to_host(array)) for node, array in whole.items())
    for node, (tile, own) in spread.items():
        parts = {box: to_host(array) for box, array in own.items()}
        data[node] = Shards(node.stored_shape, node.stored_dtype, tile, parts)
    return data


def _disposable(array: Any, is_cpu: bool) -> Any:
    """Returns another array over the same buffer, for JAX to cache its host copy on.

    That copy would otherwise live for as long as the user's array. `array` is on one device, or
    replicated.
    """
    # JAX gives a view, and caches nothing, for the default layout of a whole-byte dtype on the CPU.
    if is_cpu and not array.committed and array.dtype.itemsize > 1:
        return array
    buffer = array.addressable_data(0)
    return jax.make_array_from_single_device_arrays(buffer.shape, buffer.sharding, [buffer])


def _to_host(array: Any, *, copy: bool, is_cpu: bool) -> HostArray:
    values = np.asarray(array)
    if copy and (is_cpu or array.device.platform == "cpu" or _is_in_host_memory(array)):
        return np.array(values, order="C")
    return values


def _is_in_host_memory(array: Any) -> bool:
    return array.sharding.memory_kind in ("pinned_host", "unpinned_host")


def whole_values(live: Mapping[Array, Any], where: str) -> dict[Array, HostArray]:
    """Returns the values of `live` as NumPy arrays, each in one piece."""
    for node, value in live.items():
        if isinstance(value, jax.Array) and not (
            value.is_fully_addressable or value.is_fully_replicated
        ):
            raise CheckpointError(
                f"{where} needs whole arrays, and {type_name(node)} is sharded over several "
                "processes. Save it with Orbax, and go on from there in one process."
            )
    with jax.transfer_guard("allow"):
        return {node: _whole(node, value) for node, value in live.items()}


def _whole(node: Array, value: Any) -> HostArray:
    if not isinstance(value, jax.Array):
        return np.asarray(value)
    array = jax.random.key_data(value) if node.kind == "key" else value
    is_cpu = jax.default_backend() == "cpu"
    if array.is_fully_replicated:
        return np.asarray(_disposable(array, is_cpu))
    result = np.empty(array.shape, array.dtype)
    for shard in array.addressable_shards:
        result[shard.index] = np.asarray(_disposable(shard.data, is_cpu))
    return result
