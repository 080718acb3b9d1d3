"""Picks the rows that this process writes, from a batch that is sharded over several processes."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxckpt._errors import MismatchError
from jaxckpt._tree.dtypes import HostArray
from jaxckpt._tree.shards import box_of, boxes_by_process, view, whole_box
from jaxckpt.evaluation._store.columns import MASK, PYTHON_SEQUENCES, Batch


def rows_of_this_process(columns: Batch, mask: Any, where: str) -> tuple[Batch, Any]:
    """Returns the columns and the mask without the rows that other processes write.

    Each row of a global array is written by the lowest-numbered process that holds it. A host
    column in the same batch may have either all of the batch's rows, or only the rows that this
    process holds. A batch with no global array is returned as it is.
    """
    if not isinstance(columns, Mapping):
        return columns, mask
    given = {**columns, **({} if mask is None else {MASK: mask})}
    arrays = [values for values in given.values() if _is_global(values) and values.ndim]
    if not arrays:
        return columns, mask
    # One array's sharding decides which process writes each row, for all the columns.
    reference = next((array for array in arrays if not array.is_fully_replicated), arrays[0])
    holds = _rows_held_by_process(reference)
    held = np.flatnonzero(holds[jax.process_index()])
    earlier = [rows[held] for process, rows in holds.items() if process < jax.process_index()]
    written = held[~np.any(earlier, axis=0)] if earlier else held

    def pick(name: str, values: Any) -> Any:
        is_sequence = isinstance(values, PYTHON_SEQUENCES)
        size = len(values) if is_sequence or np.ndim(values) else None
        if size != len(reference) and (_is_global(values) or size != len(held)):
            raise MismatchError(
                f"{name} has {size} rows, but the batch for {where} has {len(reference):,}, of "
                f"which this process holds {len(held):,}."
            )
        if _is_global(values):
            return _read_local_rows(values, written, f"{name}, in a batch for {where},")
        rows = written if size == len(reference) else np.searchsorted(held, written)
        return [values[row] for row in rows] if is_sequence else np.asarray(values)[rows]

    picked = {name: pick(name, values) for name, values in given.items()}
    return {name: picked[name] for name in columns}, picked.get(MASK)


def _is_global(values: object) -> bool:
    return isinstance(values, jax.Array) and not values.is_fully_addressable


def _rows_held_by_process(array: jax.Array) -> dict[int, HostArray]:
    """Returns, for each process, a mask of the rows of which it holds at least a part."""
    holds: dict[int, HostArray] = collections.defaultdict(lambda: np.zeros(len(array), bool))
    for process, box in boxes_by_process(array):
        holds[process][slice(*box[0])] = True
    return holds


def _read_local_rows(array: jax.Array, rows: HostArray, subject: str) -> HostArray:
    """Copies rows of a global array, in ascending order, from this process's shards."""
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
            f"{subject} is sharded so that no single process holds all of an example's values. "
            "Shard every column by rows alone, and all in the same way: see out_shardings of "
            "jax.jit."
        )
    return result
