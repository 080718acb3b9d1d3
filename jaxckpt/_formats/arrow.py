"""Converts columns of NumPy values to Arrow arrays and back. pyarrow is imported on first use."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxckpt._tree.dtypes import EXTENDED, HostArray, dtype_from_name

_ARROW_TIMES = (
    "datetime64[D]",
    *(
        f"{kind}64[{unit}]"
        for kind in ("datetime", "timedelta")
        for unit in ("s", "ms", "us", "ns")
    ),
)

TEXT = ("str", "bytes")
Rows = dict[str, HostArray]
"""Columns of equal length, by name. A column of text or of sequences is an object array."""


@dataclasses.dataclass(frozen=True)
class ColumnType:
    """The type of the values in one column.

    Attributes:
        dtype: A name from `dtype_name`, or "str" or "bytes".
        shape: The shape of one value.
        ragged: Whether each row holds a variable-length sequence of values, rather than one value.
        is_guess: Whether the rows so far hold only empty sequences or None, so that later rows may
            still settle the type.
    """

    dtype: str
    shape: tuple[int, ...] = ()
    ragged: bool = False
    is_guess: bool = dataclasses.field(default=False, compare=False)

    def __str__(self) -> str:
        sizes = ["any"] * self.ragged + [*map(str, self.shape)]
        return self.dtype + (f"[{','.join(sizes)}]" if sizes else "")

    @property
    def item_dtype(self) -> np.dtype[Any]:
        return np.dtype(object) if self.dtype in TEXT else dtype_from_name(self.dtype)

    @property
    def is_stored_as_is(self) -> bool:
        """Whether the column's one Arrow buffer has the same bytes as its NumPy array."""
        return not self.ragged and self.dtype not in (*TEXT, "bool") and self.dtype not in EXTENDED

    def empty(self, rows: int) -> HostArray:
        """Returns an uninitialised column of this type."""
        if self.ragged:
            return np.empty(rows, object)
        return np.empty((rows, *self.shape), self.item_dtype)


def _stored_type(kind: ColumnType) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """Returns the dtype and shape that a value has in the Arrow file.

    A dtype that Arrow lacks, such as bfloat16, is widened instead of being stored as raw bits, so
    that other Arrow readers see the right numbers.
    """
    dtype = kind.item_dtype
    if kind.dtype in EXTENDED:
        return np.dtype("float32" if jnp.issubdtype(dtype, jnp.floating) else "int8"), kind.shape
    if dtype.kind == "c":
        return np.empty(0, dtype).real.dtype, (*kind.shape, 2)
    return np.dtype("int64") if dtype.kind in "Mm" else dtype, kind.shape


def schema_of(types: Mapping[str, ColumnType]) -> Any:
    """Returns the `pyarrow.Schema` for columns of these types."""
    import pyarrow as pa

    return pa.schema([(name, _encode(kind, kind.empty(0)).type) for name, kind in types.items()])


def to_batch(types: Mapping[str, ColumnType], schema: Any, rows: Rows) -> Any:
    """Returns `rows` as a `pyarrow.RecordBatch`. `schema` is the result of `schema_of(types)`."""
    import pyarrow as pa

    return pa.record_batch(
        [_encode(kind, rows[name]) for name, kind in types.items()], schema=schema
    )


def stream(types: Mapping[str, ColumnType], pieces: Iterable[Rows]) -> Any:
    """Returns a `pyarrow.RecordBatchReader` of the pieces, in types that other tools can use."""
    import pyarrow as pa

    # DuckDB has no float16.
    widened = {
        name: dataclasses.replace(kind, dtype="float32") if kind.dtype == "float16" else kind
        for name, kind in types.items()
    }

    def column(name: str, values: HostArray) -> Any:
        kind = widened[name]
        if kind.ragged:
            return _encode(kind, values)
        if values.ndim == 1 and values.dtype.name in _ARROW_TIMES:
            return pa.array(values)
        return _encode(kind, values.astype(kind.item_dtype, copy=False))

    schema = pa.schema([(name, column(name, kind.empty(0)).type) for name, kind in types.items()])
    batches = (
        pa.record_batch([column(name, rows[name]) for name in types], schema=schema)
        for rows in pieces
    )
    return pa.RecordBatchReader.from_batches(schema, batches)


def _encode(kind: ColumnType, values: HostArray, *, in_sequence: bool = False) -> Any:
    """Returns one column as an Arrow array."""
    import pyarrow as pa

    if kind.ragged:
        item = dataclasses.replace(kind, ragged=False)
        offsets = np.cumsum([0, *map(len, values)], dtype=np.int64)
        items = _encode(item, np.concatenate([item.empty(0), *values]), in_sequence=True)
        return pa.LargeListArray.from_arrays(offsets, items)
    dtype, shape = _stored_type(kind)
    flat = np.ascontiguousarray(values).reshape(-1)
    if kind.dtype in TEXT:
        array = pa.array(flat, pa.large_string() if kind.dtype == "str" else pa.large_binary())
    else:
        array = pa.array(flat.astype(dtype) if kind.dtype in EXTENDED else flat.view(dtype))
    if not shape:
        return array
    lists = pa.FixedSizeListArray.from_arrays(array, math.prod(shape))
    if in_sequence or kind.dtype in TEXT:
        return lists
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(array.type, shape), lists)


def read_batch(data: HostArray, schema: Any) -> Any:
    """Parses one `pyarrow.RecordBatch` from the bytes that writing it appended to an IPC file."""
    import pyarrow as pa

    # The bytes of a file's first batch start with the file's signature and a schema message.
    start = 8 if data[:6].tobytes() == b"ARROW1" else 0
    *_, message = pa.ipc.MessageReader.open_stream(pa.py_buffer(data[start:]))
    batch = pa.ipc.read_record_batch(message, schema)
    batch.validate(full=True)
    return batch


def from_buffers(arrow_type: Any, length: int, buffers: Iterator[HostArray]) -> Any:
    """Rebuilds an Arrow column from the bytes of its `buffers()`, without copying them."""
    import pyarrow as pa

    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    validity, children = next(buffers), None
    own = [pa.py_buffer(validity) if validity.size else None]
    if pa.types.is_fixed_size_list(arrow_type):
        children = [from_buffers(arrow_type.value_type, length * arrow_type.list_size, buffers)]
    elif pa.types.is_large_list(arrow_type):
        offsets = next(buffers)
        own.append(pa.py_buffer(offsets))
        items = int(offsets.view(np.int64)[length])
        children = [from_buffers(arrow_type.value_type, items, buffers)]
    else:
        own += [pa.py_buffer(next(buffers)) for _ in range(arrow_type.num_buffers - 1)]
    array = pa.Array.from_buffers(arrow_type, length, own, children=children)
    array.validate(full=True)
    return array


def decode_rows(kind: ColumnType, array: Any, rows: range | HostArray) -> HostArray:
    """Like `decode`, for some rows in ascending order. It builds no object for the other rows."""
    first, last = int(rows[0]), int(rows[-1])
    span = getattr(array, "storage", array).slice(first, last + 1 - first)
    if len(span) == len(rows):
        return decode(kind, span)
    within = np.asarray(rows) - first
    if kind.ragged or kind.dtype in TEXT:
        return decode(kind, span.take(within))
    return np.asarray(decode(kind, span)[within])


def decode(kind: ColumnType, array: Any) -> HostArray:
    """Returns an Arrow column as a NumPy array, which may share memory with the column."""
    if kind.ragged:
        offsets, result = array.offsets.to_numpy(), kind.empty(len(array))
        stored = array.values.slice(offsets[0], offsets[-1] - offsets[0])
        items = decode(dataclasses.replace(kind, ragged=False), stored)
        bounds = (offsets - offsets[0]).tolist()
        for row in range(len(array)):
            result[row] = items[bounds[row] : bounds[row + 1]].copy()
        return result
    rows = len(array)
    if _stored_type(kind)[1]:
        size = array.type.list_size
        array = array.values.slice(array.offset * size, rows * size)
    flat: HostArray = array.to_numpy(zero_copy_only=False)
    if kind.dtype not in TEXT:
        flat = (
            flat.astype(kind.item_dtype) if kind.dtype in EXTENDED else flat.view(kind.item_dtype)
        )
    return flat.reshape(rows, *kind.shape)
