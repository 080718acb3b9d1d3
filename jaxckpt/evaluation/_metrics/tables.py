"""Reads any kind of table in pieces: a reader, a dict, a DataFrame, Arrow, or a Parquet file."""

import abc
import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np

from jaxckpt._errors import CheckpointError, MismatchError, NotFoundError, choices
from jaxckpt._formats.arrow import Rows
from jaxckpt._formats.parsing import parsing
from jaxckpt._run.opening import existing
from jaxckpt._storage.location import PathLike
from jaxckpt._tree.dtypes import HostArray
from jaxckpt._tree.shards import Shape
from jaxckpt.evaluation._store.reader import PredictionReader


class _ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Predictions: TypeAlias = PredictionReader | Mapping[str, Any] | _ArrowStream | PathLike
"""A reader, a dict of columns, a DataFrame, an Arrow table, or the path of a Parquet file."""

Piece: TypeAlias = tuple[int, Callable[[], Rows]]
"""The number of a piece's first row, and a function that reads it. Any thread may call that."""

_ROWS_OF_SCALARS = 1 << 17
_ROWS_TO_LOOK_AT = 1024
_VALUES_TO_LOOK_AT = 1 << 22


class InputTable(abc.ABC):
    """Named columns that are read on request.

    Attributes:
        subject: What error messages call the table, as a plural.
    """

    def __init__(self, subject: str, names: Sequence[str]) -> None:
        self.subject, self.names = subject, list(names)
        self.metadata: Mapping[str, Any] = {}

    @abc.abstractmethod
    def length(self, name: str) -> int | None:
        """Returns the number of rows of a column, or None if the entry is a single value."""

    @abc.abstractmethod
    def pieces(self, names: Sequence[str], size: int) -> Iterator[Piece]:
        """Yields consecutive pieces of about `size` rows. The columns must be equally long."""

    def checked_name(self, name: object, purpose: str) -> str:
        if not isinstance(name, str) or name not in self.names:
            raise NotFoundError(
                f"{self.subject} have no column {name!r} for {purpose}. {choices(name, self.names)}"
            )
        return name

    def row_shape(self, name: str) -> Shape:
        """Returns the shape of a column's rows, or of an early row if they are sequences."""
        shapes = (np.shape(read()[name][0]) for _, read in self.pieces([name], 1))
        first = next((shape for shape in shapes if 0 not in shape), (0,))
        if first[:1] != (1,):
            return first
        # A sequence of one item would pass for an axis of length 1, so a longer one is preferred.
        rows = self.first_rows(
            name, min(_ROWS_TO_LOOK_AT, 1 + _VALUES_TO_LOOK_AT // math.prod(first))
        )
        return next((np.shape(row) for row in rows if np.shape(row)[:1] > (1,)), first)

    def is_ragged(self, name: str) -> bool:
        """Whether the first rows of a column are sequences of different lengths."""
        return bool(self.first_rows(name, _ROWS_TO_LOOK_AT).dtype == object)

    def first_rows(self, name: str, size: int) -> HostArray:
        return next(self.pieces([name], size))[1]()[name]

    def scalars(self, name: str, rows: int, purpose: str) -> HostArray:
        """Reads a whole column that has a single value in each of its `rows`."""
        length = self.length(self.checked_name(name, purpose))
        if length != rows or self.row_shape(name) not in ((), (1,)):
            raise MismatchError(
                f"{self.subject} need one value in each of their {rows:,} rows for {purpose}, and "
                f"the column {name!r} does not have that."
            )
        pieces = self.pieces([name], _ROWS_OF_SCALARS)
        return np.concatenate([read()[name].reshape(-1) for _, read in pieces])


def open_table(predictions: Predictions, subject: str) -> InputTable:
    """Opens what a user passed to an analysis function, without reading its rows."""
    given: Any = predictions
    if isinstance(given, PredictionReader):
        return _ReaderInput(f"{subject} in {given.path}", given)
    if isinstance(given, str | os.PathLike):
        return _ParquetInput(subject, given)
    if isinstance(given, Mapping):
        return _ColumnsInput(subject, given)
    if hasattr(given, "iloc") and hasattr(given, "columns"):
        indexes = {name: given.index.get_level_values(name) for name in given.index.names if name}
        return _ColumnsInput(subject, indexes | dict(given.items()))
    if hasattr(given, "__arrow_c_stream__"):
        import pyarrow as pa

        with contextlib.suppress(pa.ArrowInvalid):
            table = pa.RecordBatchReader.from_stream(given).read_all()
            return _ColumnsInput(subject, dict(zip(table.column_names, table.columns, strict=True)))
    raise CheckpointError(
        f"{subject} must be a PredictionReader, a dict, a DataFrame, an Arrow table or the path of "
        f"a Parquet file, not a {type(given).__name__}."
    )


class _ReaderInput(InputTable):
    def __init__(self, subject: str, reader: PredictionReader) -> None:
        super().__init__(subject, reader.columns)
        self._reader, self.metadata = reader, reader.metadata

    def length(self, name: str) -> int:
        return len(self._reader)

    def pieces(self, names: Sequence[str], size: int) -> Iterator[Piece]:
        ends, start = np.array(self._reader._record_batch_ends()), 0
        while start < len(self._reader):
            # A piece that ends with a record batch leaves nothing that the next must read again.
            near = ends[np.searchsorted(ends, start + (size + 1) // 2) :][:1]
            stop = int(near[0]) if len(near) and near[0] <= start + 2 * size else start + size
            yield start, functools.partial(self._read, names, start, stop)
            start = stop

    def _read(self, names: Sequence[str], start: int, stop: int) -> Rows:
        rows = self._reader[start:stop].read(names)
        return {name: _stacked(values) for name, values in rows.items()}


class _ColumnsInput(InputTable):
    """Columns in memory, or objects that are sliced like arrays, such as memory maps."""

    def __init__(self, subject: str, columns: Mapping[Any, Any]) -> None:
        super().__init__(subject, [name for name in columns if isinstance(name, str)])
        self._column = functools.cache(lambda name: _sliceable(columns[name]))

    def length(self, name: str) -> int | None:
        column = self._column(name)
        return None if getattr(column, "shape", None) == () else len(column)

    def pieces(self, names: Sequence[str], size: int) -> Iterator[Piece]:
        columns = {name: self._column(name) for name in names}
        for start in range(0, len(columns[names[0]]), size):
            yield start, functools.partial(_read_columns, columns, slice(start, start + size))


class _ParquetInput(InputTable):
    def __init__(self, subject: str, path: PathLike) -> None:
        self._file = existing(path)
        if not self._file.is_file():
            raise CheckpointError(
                f"{self._file} is a folder, not a Parquet file. To analyse the predictions of a "
                "run, pass jaxckpt.PredictionReader(run, name)."
            )
        with self._opened() as file:
            super().__init__(f"{subject} in {self._file}", file.schema_arrow.names)
            self._rows: int = file.metadata.num_rows

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        import pyarrow.parquet

        # The reader closes its stream when it is collected, so it needs a name.
        reader = self._file.open()
        with reader.stream as stream, parsing(self._file, "Parquet file", OSError):
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)

    def length(self, name: str) -> int:
        return self._rows

    def pieces(self, names: Sequence[str], size: int) -> Iterator[Piece]:
        start = 0
        with self._opened() as file:
            for batch in file.iter_batches(size, columns=list(names), use_threads=False):
                columns = {name: batch[name] for name in names}
                yield start, functools.partial(_read_columns, columns, slice(None))
                start += len(batch)


def _sliceable(values: Any) -> Any:
    """Returns a column as something whose slices are rows by position."""
    if hasattr(values, "hasnans"):
        # pandas has several markers for a missing value. Among objects, they all become None.
        is_plain = not values.hasnans or values.dtype.kind == "f"
        return values.to_numpy() if is_plain else np.where(values.isna(), None, values.astype("O"))
    if isinstance(values, np.ma.MaskedArray):
        raise CheckpointError(
            "A column is a masked array. Pass its data, and a column `mask` that is true where a "
            "value counts."
        )
    if isinstance(values, jax.Array):
        return np.asarray(values)
    if hasattr(values, "shape") or _is_arrow(values):
        return values
    with contextlib.suppress(ValueError):
        array = np.asarray(values)
        # NumPy would turn the numbers in a list of text into text as well.
        return np.asarray(values, object) if array.dtype.kind in "SU" else array
    return _object_array([np.asarray(row) for row in values])


def _read_columns(columns: Mapping[str, Any], rows: slice) -> Rows:
    pieces = {name: column[rows] for name, column in columns.items()}
    return {
        name: _from_arrow(piece) if _is_arrow(piece) else _stacked(piece)
        for name, piece in pieces.items()
    }


def _is_arrow(values: object) -> bool:
    return type(values).__module__.startswith("pyarrow")


def _from_arrow(array: Any) -> HostArray:
    import pyarrow as pa

    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if isinstance(array.type, pa.FixedShapeTensorType) and array.type.permutation:
        return np.asarray(array.to_numpy_ndarray())
    if isinstance(array.type, pa.FixedShapeTensorType):
        return _from_arrow(array.storage).reshape(len(array), *array.type.shape)
    if isinstance(array, pa.DictionaryArray):
        # Arrow cannot decode a dictionary of string views, which is what polars exports.
        values = _from_arrow(array.dictionary)
        if not array.null_count:
            return np.asarray(values[array.indices.to_numpy()])
        indices = array.indices.cast("int64").fill_null(-1).to_numpy()
        return np.asarray(np.append(values.astype(object), np.array([None]))[indices])
    if not isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return np.asarray(array.to_numpy(zero_copy_only=False))
    items, lengths = _from_arrow(array.flatten()), array.value_lengths().fill_null(0).to_numpy()
    if (lengths == lengths[:1]).all():
        return items.reshape(len(array), lengths[0] if len(array) else 0, *items.shape[1:])
    return _object_array(np.split(items, np.cumsum(lengths)[:-1]))


def _stacked(values: Any) -> HostArray:
    """Turns a column with a sequence in each cell into one array, if their shapes are equal."""
    array = np.asarray(values)
    if array.dtype != object or array.ndim != 1 or not np.ndim(array[0]):
        return array
    rows = [_stacked(row) if np.size(row) else np.asarray(row) for row in array]
    return np.stack(rows) if len({row.shape for row in rows}) == 1 else _object_array(rows)


def _object_array(rows: Sequence[HostArray]) -> HostArray:
    return np.fromiter(rows, object, len(rows))
