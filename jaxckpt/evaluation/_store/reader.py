"""Reads predictions, from the store or from a pickle."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxckpt._display import analysis_library, html_table
from jaxckpt._errors import CheckpointError, CorruptError, MismatchError, NotFoundError, choices
from jaxckpt._formats.arrow import ColumnType, Rows
from jaxckpt._formats.pickles import pickle_source
from jaxckpt._plain_data import from_record, whole_number
from jaxckpt._run.saves import source_within_save
from jaxckpt._storage.location import Location, PathLike
from jaxckpt._storage.manifest import Manifest
from jaxckpt._tree.dtypes import EXTENDED, HostArray
from jaxckpt.evaluation._store.columns import checked_batch, length
from jaxckpt.evaluation._store.directory import PredictionStore, step_of
from jaxckpt.evaluation._store.table import ArrowTable


def read_pickled(file: Location, trusted: bool) -> Any:
    return (source_within_save(file) or pickle_source(file.open(), trusted=trusted)).load()


class PickledTable:
    """A pickle's dict as a table. What has no value for each row is its metadata."""

    def __init__(self, file: Location, trusted: bool) -> None:
        found = read_pickled(file, trusted)
        if not isinstance(found, Mapping):
            raise MismatchError(f"{file} holds a {type(found).__name__}, not a dict of columns.")
        arrays = {name: v for name, v in found.items() if np.ndim(v) if hasattr(v, "shape")}
        size = len(arrays.get("logits", next(iter(arrays.values()), ())))
        lists = {name: v for name, v in found.items() if isinstance(v, list)}
        columns = {
            name: values
            for name, values in found.items()
            if name in arrays or name in lists
            if len(values) == size or not arrays or name == "labels"
        }
        self.types, self._rows = checked_batch(columns, None, None, f"a table, in {file}")
        self.metadata = {name: value for name, value in found.items() if name not in columns}

    def __len__(self) -> int:
        return length(self._rows)

    def read(self, names: Sequence[str], rows: range | HostArray) -> Rows:
        return {name: self._rows[name][np.asarray(rows, np.int64)] for name in names}


class PredictionReader:
    """A stored table of predictions. Rows are read on request, under checksums.

    Args:
        step: By default, the result that has no step, else the one written last. If
            `<path>/<name>.pkl` is newer than that, it is read instead.
        trusted: Whether such a pickle may run code.

    Attributes:
        step: That of the result which was opened.
        metadata: What was given to the writer.
        path: The folder of its Arrow files, or the pickle.
    """

    def __init__(
        self, path: PathLike, name: str, *, step: int | None = None, trusted: bool = False
    ) -> None:
        self._store = store = PredictionStore.of(path, name, step)
        self._table: ArrowTable | PickledTable
        self.step: int | None = None
        while (found := store.newest()) is not None:
            try:
                record = Manifest(found.folder)
                self._table = ArrowTable.of(found.folder, record)
                self._table.hold_open()
            except CorruptError:
                # A writer may have replaced it just now, which is no damage.
                if store.newest() == found:
                    raise
                continue
            with record.parsing():
                self.metadata: dict[str, Any] = dict(from_record(record.summary["metadata"]))
            self.path, self.step = found.folder.path, step_of(found)
            return
        self._table = PickledTable(store.pickle, trusted)
        self.path, self.metadata = store.pickle.path, self._table.metadata

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        types = ", ".join(f"{name}: {kind}" for name, kind in self._table.types.items())
        return f"<{len(self):,} predictions in {self._store}; {types}>"

    def _repr_html_(self) -> str:
        notes = [f"{key}: {value}" for key, value in self.metadata.items()]
        caption = f"{len(self):,} predictions in {self._store}"
        return html_table(caption, ["column", "each row"], self._table.types.items(), notes)

    @property
    def columns(self) -> list[str]:
        return list(self._table.types)

    def __contains__(self, name: object) -> bool:
        return name in self._table.types

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __getitem__(self, name: str) -> "PredictionColumn":
        return PredictionColumn(self._table, *self._names([name]))

    def _names(self, columns: str | Sequence[str] | None) -> list[str]:
        names = (
            self.columns if columns is None else [columns] if isinstance(columns, str) else columns
        )
        for name in names:
            if name not in self:
                raise NotFoundError(f"{self._store} has no column {name!r}. {choices(name, self)}")
        return list(names)

    def read(self, columns: str | Sequence[str] | None = None) -> Rows:
        """Returns whole columns. Strings and sequences are arrays of objects."""
        return self._table.read(self._names(columns), range(len(self)))

    def batches(self, size: int, columns: str | Sequence[str] | None = None) -> Iterator[Rows]:
        """Yields `size` rows at a time, and at the end those that are left."""
        if (whole_number(size) or 0) < 1:
            raise CheckpointError(f"A batch's size must be a positive integer, not {size!r}.")
        names, rows = self._names(columns), range(len(self))
        return (self._table.read(names, rows[start : start + size]) for start in rows[::size])

    def to_pandas(self, columns: str | Sequence[str] | None = None) -> Any:
        """Returns a DataFrame, with an array in each cell of a column that has more axes."""
        pandas = analysis_library("pandas", "to_pandas")
        return pandas.DataFrame(
            {name: _cells(values) for name, values in self.read(columns).items()}
        )


def _cells(values: HostArray) -> Any:
    if values.ndim > 1:
        return list(values)
    return values.astype(np.float32) if values.dtype.name in EXTENDED else values


class PredictionColumn:
    """One column, indexed like an array. Only the rows that are asked for are read."""

    def __init__(self, table: ArrowTable | PickledTable, name: str) -> None:
        self._table, self._name = table, name
        self._type: ColumnType = table.types[name]
        empty = self._type.empty(0)
        self.shape, self.dtype = (len(table), *empty.shape[1:]), empty.dtype

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return f"<column {self._name}: {len(self):,} rows of {self._type}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            first, rest = index[0] if index else ..., index[1:]
            if not isinstance(first, slice | int):
                return self[:][index]
            return self[first][(slice(None), *rest) if isinstance(first, slice) else rest]
        if isinstance(index, slice):
            rows = range(len(self))[index]
            values = self._read(rows if rows.step > 0 else rows[::-1])
            return values if rows.step > 0 else values[::-1]
        if index is not ... and np.ndim(index) == 0:
            row = range(len(self))[operator.index(index)]
            return self._read(range(row, row + 1))[0]
        wanted = np.arange(len(self))[index]
        distinct, order = np.unique(wanted, return_inverse=True)
        return self._read(distinct)[order.reshape(wanted.shape)]

    def _read(self, rows: range | HostArray) -> HostArray:
        return self._table.read([self._name], rows)[self._name]
