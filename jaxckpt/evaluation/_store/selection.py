"""Some rows of a table, in any order, chosen without reading them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from jaxckpt._errors import CheckpointError
from jaxckpt._formats.arrow import Rows
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._store.columns import ColumnTypes, take_rows

RowNumbers: TypeAlias = range | HostArray


class Table(Protocol):
    """Stored rows. Several threads may read them at once."""

    types: ColumnTypes

    def __len__(self) -> int: ...

    def read(self, names: Sequence[str], rows: RowNumbers) -> Rows:
        """Returns some columns as new arrays. `rows` must not descend."""

    def record_batch_ends(self) -> list[int]:
        """Returns the row after the last of each piece that is read and verified as a whole."""


class RowIndexError(CheckpointError, IndexError):
    """An index that selects no valid rows. As with an array, it is an `IndexError`."""


@dataclasses.dataclass(frozen=True, eq=False)
class SelectedRows:
    """Rows of a table, by their numbers. They may come in any order, and more than once."""

    table: Table
    rows: RowNumbers

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, index: Any) -> "SelectedRows":
        """Returns the rows that a slice, a mask or a list of positions picks from these."""
        if isinstance(index, slice):
            return SelectedRows(self.table, self.rows[index])
        positions = _positions(index, len(self))
        if isinstance(self.rows, range):
            return SelectedRows(self.table, self.rows.start + self.rows.step * positions)
        return SelectedRows(self.table, self.rows[positions])

    def read(self, names: Sequence[str]) -> Rows:
        rows = self.rows
        if self._ascends():
            return self.table.read(names, rows)
        if isinstance(rows, range):
            return take_rows(self.table.read(names, rows[::-1]), slice(None, None, -1))
        distinct, order = np.unique(rows, return_inverse=True)
        return take_rows(self.table.read(names, distinct), order)

    def record_batch_ends(self) -> list[int]:
        """Returns the positions at which a read can be cut without fetching a piece twice."""
        if not len(self) or not self._ascends():
            return [len(self)]
        rows, stored_ends = self.rows, np.array(self.table.record_batch_ends(), np.int64)
        if isinstance(rows, range):
            ends = np.clip(-((rows.start - stored_ends) // rows.step), 0, len(rows))
        else:
            ends = np.searchsorted(rows, stored_ends)
        return [int(end) for end in np.unique(ends) if end]

    def _ascends(self) -> bool:
        if isinstance(self.rows, range):
            return self.rows.step > 0
        return bool((self.rows[1:] > self.rows[:-1]).all())


def _positions(index: Any, size: int) -> HostArray:
    """Returns the positions, from 0 to `size`, that a mask or a list of integers stands for."""
    array = np.asarray(index)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise RowIndexError(
            "Rows are selected with a slice, a list of row numbers, or a mask with one boolean for "
            f"each row, not with {array.dtype}{list(array.shape)}."
        )
    if array.dtype == bool:
        if len(array) != size:
            raise RowIndexError(f"The mask has {len(array):,} values, but there are {size:,} rows.")
        return np.flatnonzero(array)
    outside = array[(array < -size) | (array >= size)] if array.size else array
    if outside.size:
        raise RowIndexError(f"There is no row {outside[0]:,} among {size:,} rows.")
    positions = array.astype(np.int64)
    return np.where(positions < 0, positions + size, positions)
