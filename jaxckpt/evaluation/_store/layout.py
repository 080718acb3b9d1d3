"""Where a table's record batches, and the columns within them, lie in its Arrow files."""

import math
from typing import Any, NamedTuple

from jaxckpt._formats.arrow import ColumnType
from jaxckpt._storage.manifest import Contents
from jaxckpt._tree.dtypes import checked_shape
from jaxckpt.evaluation._store.columns import ColumnTypes


class ColumnChunk(NamedTuple):
    """The bytes of one column in one record batch. The manifest holds these fields as a list.

    Attributes:
        offset: The position in the file.
        buffers: The offset within the chunk, and the size, of each of the column's Arrow buffers.
    """

    offset: int
    size: int
    checksum: str
    buffers: list[list[int]]


class RecordBatchInfo(NamedTuple):
    """Where one record batch is stored. The manifest holds all but `chunks` as a list.

    Attributes:
        end_row: The number of rows in the table up to the end of this batch.
        chunks: The fields of a `ColumnChunk` for each column. None if the writer did not record
            them, so that the batch can only be verified as a whole.
    """

    file: str
    offset: int
    size: int
    checksum: str
    end_row: int
    chunks: list[Any] | None

    def chunk(self, column: int) -> ColumnChunk:
        """Returns a column's chunk. Raises `ValueError` if the manifest's entry is impossible."""
        assert self.chunks is not None
        chunk = ColumnChunk(*self.chunks[column])
        _check_within(chunk.offset - self.offset, chunk.size, self.size)
        for offset, size in chunk.buffers:
            _check_within(offset, size, chunk.size)
        return chunk


def encode_layout(types: ColumnTypes, batches: list[RecordBatchInfo]) -> dict[str, list[Any]]:
    return {
        "columns": [[name, kind.dtype, kind.shape, kind.ragged] for name, kind in types.items()],
        "batches": [info[:-1] for info in batches],
        "chunks": [info.chunks for info in batches],
        "guessed": [name for name, kind in types.items() if kind.is_guess],
    }


def decode_layout(contents: Contents, first_row: int) -> tuple[ColumnTypes, list[RecordBatchInfo]]:
    """Reads a manifest's layout, and rejects record batches that cannot be those of its files.

    Args:
        first_row: The number of rows that come before these record batches.
    """
    layout = contents.layout
    guessed = layout.get("guessed", [])
    types = {
        name: ColumnType(dtype, checked_shape(shape), ragged is True, name in guessed)
        for name, dtype, shape, ragged in layout["columns"]
    }
    if not all(isinstance(name, str) for name in types):
        raise ValueError("a column has no name")
    chunks = layout.get("chunks", [None] * len(layout["batches"]))
    batches = [
        RecordBatchInfo._make([*entry, own])
        for entry, own in zip(layout["batches"], chunks, strict=True)
    ]
    # A value takes at least one bit of the file. Checking that limits what a read can allocate.
    values = sum(math.prod(kind.empty(0).shape[1:]) for kind in types.values())
    for info in batches:
        _check_within(info.offset, info.size, contents.files[info.file].size)
        rows = info.end_row - first_row
        if type(rows) is not int or not 0 < rows * max(1, values) <= 8 * info.size:
            raise ValueError("a batch has more rows than its bytes can hold")
        first_row = info.end_row
    return types, batches


def _check_within(offset: int, size: int, limit: int) -> None:
    if (
        type(offset) is not int
        or type(size) is not int
        or not 0 <= offset <= offset + size <= limit
    ):
        raise ValueError("a batch or a column lies outside the bytes that hold it")
