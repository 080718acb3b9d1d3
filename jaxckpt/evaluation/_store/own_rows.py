"""Of a batch that is sharded over several processes, the rows that are this one's to write."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxckpt._errors import MismatchError
from jaxckpt._tree.dtypes import HostArray
from jaxckpt._tree.shards import box_of, boxes_by_process, view, whole_box


def own_rows(columns: Any, mask: Any, where: str) -> tuple[Any, Any]:
    """Returns the columns and the mask without the rows of other processes.

    Each row of a global array goes to the first process that holds it. Beside such an array, a
    column on the host may have all of the batch's rows, or those that this process holds.
    """
    if not isinstance(columns, Mapping):
        return columns, mask
    given = {**columns, **({} if mask is None else {"mask=": mask})}
    spread = [values for values in given.values() if _is_global(values) and values.ndim]
    if not spread:
        return columns, mask
    model = next((values for values in spread if not values.is_fully_replicated), spread[0])
    holders = _holders(model)
    held = np.flatnonzero(holders[jax.process_index()])
    earlier = [rows for process, rows in holders.items() if process < jax.process_index()]
    own = held[~np.any([rows[held] for rows in earlier], axis=0)] if earlier else held

    def pick(name: str, values: Any) -> Any:
        size = len(values) if _is_list(values) or np.ndim(values) else None
        if size not in (len(model), None if _is_global(values) else len(held)) or size is None:
            raise MismatchError(
                f"{name} has {size} rows, in a batch of {len(model):,} for {where} of which this "
                f"process holds {len(held):,}."
            )
        if _is_global(values):
            return _local_rows(values, own, f"{name}, in a batch for {where},")
        rows = own if size == len(model) else np.searchsorted(held, own)
        return [values[row] for row in rows] if _is_list(values) else np.asarray(values)[rows]

    picked = {name: pick(name, values) for name, values in given.items()}
    return {name: picked[name] for name in columns}, picked.get("mask=")


def _is_global(values: Any) -> bool:
    return isinstance(values, jax.Array) and not values.is_fully_addressable


def _is_list(values: Any) -> bool:
    return isinstance(values, list | tuple | range)


def _holders(array: jax.Array) -> dict[int, HostArray]:
    """Returns for each process whether it has any of each row."""
    holders: dict[int, HostArray] = collections.defaultdict(lambda: np.zeros(len(array), bool))
    for process, box in boxes_by_process(array):
        holders[process][slice(*box[0])] = True
    return holders


def _local_rows(array: jax.Array, rows: HostArray, what: str) -> HostArray:
    result = np.empty((len(rows), *array.shape[1:]), array.dtype)
    shards = {box_of(shard.index, array.shape): shard for shard in array.addressable_shards}
    filled = 0
    for box, shard in shards.items():
        first, last = np.searchsorted(rows, box[0])
        within = view(result, whole_box(result.shape), ((first, last), *box[1:]))
        within[...] = np.asarray(shard.data)[rows[first:last] - box[0][0]]
        filled += within.size
    if filled != result.size:
        raise MismatchError(
            f"{what} has rows that no one process holds together with the other columns. Shard "
            "every column by rows alone, and all alike: see out_shardings of jax.jit."
        )
    return result
