"""Reads a table of predictions, from Arrow files or from a pickle."""

import copy
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import DTypeLike

from jaxckpt._display import analysis_library, html_table
from jaxckpt._errors import CheckpointError, CorruptError, MismatchError, NotFoundError, choices
from jaxckpt._formats.arrow import ColumnType, Rows
from jaxckpt._formats.own_save import source_within_save
from jaxckpt._formats.pickles import pickle_source
from jaxckpt._plain_data import from_record, whole_number
from jaxckpt._storage.location import Location, PathLike
from jaxckpt._storage.manifest import Manifest
from jaxckpt._tree.dtypes import EXTENDED, HostArray
from jaxckpt._typing import PyTree
from jaxckpt.evaluation._store.columns import checked_batch, row_count
from jaxckpt.evaluation._store.directory import PredictionStore, step_of
from jaxckpt.evaluation._store.selection import Selection
from jaxckpt.evaluation._store.table import ArrowTable

if TYPE_CHECKING:
    import pandas  # type: ignore[import-not-found, import-untyped, unused-ignore]


def read_pickled(file: Location, trusted: bool) -> PyTree:
    return (source_within_save(file) or pickle_source(file.open(), trusted=trusted)).load()


class PickledTable:
    """A pickled dict, with the reading interface of `ArrowTable`.

    Its arrays and lists with one entry per row are the columns. The other entries are metadata.
    """

    def __init__(self, file: Location, trusted: bool) -> None:
        found = read_pickled(file, trusted)
        if not isinstance(found, Mapping):
            raise MismatchError(f"{file} holds a {type(found).__name__}, not a dict of columns.")
        arrays = {name: v for name, v in found.items() if np.ndim(v) if hasattr(v, "shape")}
        size = len(arrays.get("logits", next(iter(arrays.values()), ())))
        lists = {name: v for name, v in found.items() if isinstance(v, list)}
        # Labels of the wrong length stay a column, so that the mismatch is reported.
        columns = {
            name: values
            for name, values in found.items()
            if name in arrays or name in lists
            if len(values) == size or not arrays or name == "labels"
        }
        self.types, self._rows = checked_batch(columns, None, None, f"the table in {file}")
        self.metadata = {name: value for name, value in found.items() if name not in columns}

    def __len__(self) -> int:
        return row_count(self._rows)

    def read(self, names: Sequence[str], rows: range | HostArray) -> Rows:
        return {name: self._rows[name][np.asarray(rows, np.int64)] for name in names}

    def record_batch_ends(self) -> list[int]:
        return [len(self)]


class PredictionReader:
    """A stored table of predictions. Rows are read on request, and verified against checksums.

    `len(reader)` is the number of rows, and `reader[name]` is a `PredictionColumn`. Like a dict,
    a reader iterates over its column names.

    Args:
        path: The run's folder, or its URL.
        name: The name that was given to the writer.
        step: The step that was given to the writer. By default, the table that has no step, or
            else the one written last. If `<path>/<name>.pkl` is newer than that default, or is all
            there is, the pickle is read instead.
        trusted: Whether such a pickle may run code.

    Attributes:
        step: The step of the table that was opened, or None if it has none.
        metadata: The metadata that was given to the writer.
        path: The folder of the Arrow files, or the pickle.

    Example:
        >>> with jaxckpt.PredictionWriter("runs/a", "eval_test", step=100) as writer:
        ...     writer.append({"logits": np.eye(3), "labels": [0, 1, 1]})
        >>> reader = jaxckpt.PredictionReader("runs/a", "eval_test")
        >>> len(reader), reader.columns, reader.step
        (3, ['logits', 'labels'], 100)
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
                # If a writer has just replaced this result, open the new one.
                if store.newest() == found:
                    raise
                continue
            with record.parsing():
                self.metadata: dict[str, Any] = dict(from_record(record.summary["metadata"]))
            self.path, self.step = found.folder.path, step_of(found)
            self._rows = Selection(self._table, range(len(self._table)))
            return
        self._table = PickledTable(store.pickle, trusted)
        self.path, self.metadata = store.pickle.path, self._table.metadata
        self._rows = Selection(self._table, range(len(self._table)))

    def __len__(self) -> int:
        return len(self._rows)

    def _record_batch_ends(self) -> list[int]:
        """Returns the rows at which it is cheapest to cut reads. The last is `len(self)`."""
        return self._rows.record_batch_ends()

    def __repr__(self) -> str:
        types = ", ".join(f"{name}: {kind}" for name, kind in self._table.types.items())
        return f"<{len(self):,} predictions in {self._store}; {types}>"

    def _repr_html_(self) -> str:
        notes = [f"{key}: {value}" for key, value in self.metadata.items()]
        caption = f"{len(self):,} predictions in {self._store}"
        return html_table(caption, ["column", "each row"], self._table.types.items(), notes)

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return list(self._table.types)

    def __contains__(self, name: object) -> bool:
        return name in self._table.types

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    @overload
    def __getitem__(self, index: str) -> "PredictionColumn": ...
    @overload
    def __getitem__(
        self, index: "slice | list[int] | HostArray | PredictionColumn"
    ) -> "PredictionReader": ...
    def __getitem__(self, index: Any) -> "PredictionColumn | PredictionReader":
        if isinstance(index, str):
            return PredictionColumn(self._rows, *self._checked_names([index]))
        selected = copy.copy(self)
        selected._rows = self._rows.select(index)
        return selected

    def _checked_names(self, columns: str | Sequence[str] | None) -> list[str]:
        if columns is None:
            return self.columns
        names = [columns] if isinstance(columns, str) else list(columns)
        for name in names:
            if name not in self:
                raise NotFoundError(f"{self._store} has no column {name!r}. {choices(name, self)}")
        return names

    def read(self, columns: str | Sequence[str] | None = None) -> dict[str, HostArray]:
        """Reads whole columns into memory.

        Args:
            columns: The name of a column, or several names. By default, all columns.

        Returns:
            A dict of NumPy arrays. Strings and variable-length sequences have `dtype=object`.

        Example:
            >>> with jaxckpt.PredictionWriter("runs/a", "eval_test") as writer:
            ...     writer.append({"ids": ["a", "b", "c"], "labels": [0, 1, 1]})
            >>> reader = jaxckpt.PredictionReader("runs/a", "eval_test")
            >>> reader.read()
            {'ids': array(['a', 'b', 'c'], dtype=object), 'labels': array([0, 1, 1])}
        """
        return self._rows.read(self._checked_names(columns))

    def batches(
        self, size: int, columns: str | Sequence[str] | None = None
    ) -> Iterator[dict[str, HostArray]]:
        """Reads the table one batch at a time.

        Args:
            size: The number of rows in a batch. The last batch may have fewer.
            columns: The name of a column, or several names. By default, all columns.

        Returns:
            An iterator over dicts of NumPy arrays.

        Example:
            >>> with jaxckpt.PredictionWriter("runs/a", "eval_test") as writer:
            ...     writer.append({"ids": ["a", "b", "c"], "labels": [0, 1, 1]})
            >>> reader = jaxckpt.PredictionReader("runs/a", "eval_test")
            >>> list(reader.batches(2, "labels"))
            [{'labels': array([0, 1])}, {'labels': array([1])}]
        """
        if (whole_number(size) or 0) < 1:
            raise CheckpointError(f"The batch size must be a positive integer, not {size!r}.")
        names = self._checked_names(columns)
        return (self[start : start + size].read(names) for start in range(0, len(self), size))

    def to_pandas(self, columns: str | Sequence[str] | None = None) -> "pandas.DataFrame":
        """Reads whole columns into a DataFrame. It needs pandas, from the `analysis` extra.

        Args:
            columns: The name of a column, or several names. By default, all columns.

        Returns:
            A DataFrame with a row for each example. A column with more than one axis has an array
            in each cell. A column of scalars in a dtype that pandas lacks, such as bfloat16,
            becomes float32.

        Example:
            >>> with jaxckpt.PredictionWriter("runs/a", "eval_test") as writer:
            ...     writer.append({"ids": ["a", "b", "c"], "labels": [0, 1, 1]})
            >>> reader = jaxckpt.PredictionReader("runs/a", "eval_test")
            >>> reader.to_pandas().query("labels == 1")["ids"].tolist()
            ['b', 'c']
        """
        data_frame = analysis_library("pandas", "to_pandas").DataFrame
        return data_frame(
            {name: _for_pandas(values) for name, values in self.read(columns).items()}
        )


def _for_pandas(values: HostArray) -> HostArray | list[HostArray]:
    if values.ndim > 1:
        return list(values)
    return values.astype(np.float32) if values.dtype.name in EXTENDED else values


class PredictionColumn:
    """One column of a `PredictionReader`, which `reader[name]` returns.

    Index it like a NumPy array, with integers, slices, lists or masks, to read only those rows.
    `np.asarray(column)` reads all of it.

    Attributes:
        shape: The shape of the whole column, with the rows first.
        dtype: The dtype of the arrays that it returns.

    Example:
        >>> with jaxckpt.PredictionWriter("runs/a", "eval_test") as writer:
        ...     writer.append({"logits": np.eye(3)})
        >>> logits = jaxckpt.PredictionReader("runs/a", "eval_test")["logits"]
        >>> logits.shape, logits[1]
        ((3, 3), array([0., 1., 0.]))
    """

    def __init__(self, rows: Selection, name: str) -> None:
        self._rows, self._name = rows, name
        self._type: ColumnType = rows.table.types[name]
        empty = self._type.empty(0)
        self.shape, self.dtype = (len(rows), *empty.shape[1:]), empty.dtype

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<column {self._name}: {len(self):,} rows of {self._type}>"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return np.asarray(self[:], dtype)

    @overload
    def __getitem__(self, index: slice | list[int] | HostArray) -> HostArray: ...
    @overload
    def __getitem__(self, index: object) -> HostArray | np.generic | str | bytes: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            first, rest = index[0] if index else ..., index[1:]
            if not isinstance(first, slice | int):
                return self[:][index]
            selected: Any = self[first]
            return selected[(slice(None), *rest) if isinstance(first, slice) else rest]
        if isinstance(index, slice):
            rows = range(len(self))[index]
            return self._read(rows) if rows.step > 0 else self._read(rows[::-1])[::-1]
        if index is not ... and np.ndim(index) == 0:
            row = range(len(self))[operator.index(index)]
            return self._read(range(row, row + 1))[0]
        # The table reads rows in ascending order, so the order asked for is restored afterwards.
        wanted = np.arange(len(self))[index]
        distinct, order = np.unique(wanted, return_inverse=True)
        return self._read(distinct)[order.reshape(wanted.shape)]

    def _read(self, rows: range | HostArray) -> HostArray:
        index = slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
        return self._rows.select(index).read([self._name])[self._name]
