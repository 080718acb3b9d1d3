"""Brings a tree's arrays to the host."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import jaxlib
import numpy as np

from jaxckpt._errors import CheckpointError
from jaxckpt._tree.dtypes import HostArray
from jaxckpt._tree.nodes import Array, type_name
from jaxckpt._tree.shards import HostValues, ShardAssigner, Shards, is_spread

_JAX = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (jax, jaxlib))
_RUN_PROGRAMS = ("ExecuteReplicated.__call__", "apply_primitive")


def snapshot(live: Mapping[Array, Any], *, copy: bool) -> HostValues:
    """Returns the values of `live` as NumPy arrays; of a sharded one, this process's share.

    Args:
        copy: Whether the result must outlive changes to the arrays, and their donation. Otherwise
            an array that is in host memory gives a view.
    """
    data: dict[Array, HostArray | Shards] = {}
    whole, spread, copied = {}, {}, set()
    shares, is_alone = ShardAssigner(), jax.process_count() == 1
    is_cpu = jax.default_backend() == "cpu"
    for node, value in live.items():
        if node.kind not in ("jax", "key"):
            data[node] = np.array(value, order="C") if copy else np.asarray(value)
        elif not node.nbytes:
            data[node] = np.empty(node.stored_shape, node.stored_dtype)
        else:
            array = jax.random.key_data(value) if node.kind == "key" else value
            if copy and not _is_safe_to_view(value, is_cpu):
                copied.add(node)
            # Among several processes, each has its own copy of an array that it alone holds.
            if is_spread(array) and (is_alone or not array.is_fully_addressable):
                own = {box: _disposable(part, is_cpu) for box, part in shares.take(array).items()}
                spread[node] = array.sharding.shard_shape(array.shape), own
            else:
                whole[node] = _disposable(array, is_cpu)
    if not is_cpu:
        for array in [*whole.values(), *(a for _, own in spread.values() for a in own.values())]:
            array.copy_to_host_async()

    def to_host(node: Array, array: Any) -> HostArray:
        return np.array(array, order="C") if node in copied else np.asarray(array)

    data.update((node, to_host(node, array)) for node, array in whole.items())
    for node, (tile, own) in spread.items():
        parts = {box: to_host(node, array) for box, array in own.items()}
        data[node] = Shards(node.stored_shape, node.stored_dtype, tile, parts)
    return data


def _is_safe_to_view(array: Any, is_cpu: bool) -> bool:
    """Whether what `np.asarray` gives can neither change later nor hinder the array's donation."""
    if array.committed and array.sharding.memory_kind in ("pinned_host", "unpinned_host"):
        return False
    if not is_cpu and next(iter(array.sharding.device_set)).platform != "cpu":
        return True
    # JAX does not reuse a buffer that has a view. But `device_put` and DLPack may adopt the memory
    # of a NumPy array, which its owner can go on to change.
    return _was_computed(array)


def _was_computed(array: Any) -> bool:
    """Whether XLA made the array's buffer. Only the place where it was made can tell.

    A jitted function is called from the user's own code, or from one of two functions of JAX's.
    If JAX renames those, or keeps no traceback, arrays are copied needlessly, and no harm is done.
    """
    frames = array.traceback.raw_frames()[0] if getattr(array, "traceback", None) else None
    if not frames:
        return False
    return not frames[0].co_filename.startswith(_JAX) or frames[0].co_qualname in _RUN_PROGRAMS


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
