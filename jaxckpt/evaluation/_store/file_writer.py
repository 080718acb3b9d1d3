"""Writes one Arrow file of a table, with a checksum for each record batch and each column in it."""

import contextlib
import secrets
from typing import Any

import numpy as np

from jaxckpt._formats import arrow
from jaxckpt._formats.arrow import Rows
from jaxckpt._storage.checksums import SummingWriter, digest
from jaxckpt._storage.location import Buffer
from jaxckpt._tree.dtypes import HostArray, aligned_empty
from jaxckpt.evaluation._store.columns import row_count
from jaxckpt.evaluation._store.layout import ColumnChunk, RecordBatchInfo
from jaxckpt.evaluation._store.table import ArrowTable


class ArrowFileWriter:
    """Writes the next file of a table. `finish` adds the file and its rows to the table."""

    # pyarrow writes to this object as to a file, which takes `closed` and `write`.
    closed = False

    def __init__(self, table: ArrowTable) -> None:
        import pyarrow as pa

        self._table = table
        # The random suffix keeps a writer whose draft was taken over from using the same name.
        self._name = f"part-{len(table.files):05d}-{secrets.token_hex(3)}.arrow"
        self._record_batches: list[RecordBatchInfo] = []
        self._pieces: list[HostArray] = []
        self._writer = pa.ipc.new_file(self, table.schema)
        self._stack = contextlib.ExitStack()
        self._file = SummingWriter(self._stack.enter_context((table.folder / self._name).create()))
        self.end_row = len(table)

    @property
    def nbytes(self) -> int:
        return self._file.size

    def write(self, data: Buffer) -> None:
        self._pieces.append(np.frombuffer(data, np.uint8))

    def _take_written(self) -> HostArray:
        """Returns, as one array, the bytes that pyarrow has written since the last call."""
        pieces, self._pieces = self._pieces, []
        data = aligned_empty((sum(map(len, pieces)),), np.dtype(np.uint8))
        return np.concatenate(pieces, out=data)

    def add(self, rows: Rows) -> None:
        """Writes one record batch."""
        schema, offset = self._table.schema, self.nbytes
        self._writer.write_batch(arrow.to_batch(self._table.types, schema, rows))
        data = self._take_written()
        # Parsing the bytes finds each column's place, and proves that a reader can parse them too.
        chunks = [_chunk(column, data, offset) for column in arrow.read_batch(data, schema).columns]
        self._file.write(data)
        self.end_row += row_count(rows)
        self._record_batches.append(
            RecordBatchInfo(self._name, offset, len(data), digest(data), self.end_row, chunks)
        )

    def finish(self) -> None:
        with self._stack:
            self._writer.close()
            self._file.write(self._take_written())
        self._table.files[self._name] = self._file.sums()
        self._table.record_batches += self._record_batches

    def abandon(self) -> None:
        """Removes the unfinished file."""
        with contextlib.suppress(OSError):
            self._stack.close()
        with contextlib.suppress(OSError):
            (self._table.folder / self._name).remove()


def _chunk(column: Any, data: HostArray, offset: int) -> ColumnChunk:
    """Locates an Arrow column whose buffers are views of `data`, which is at `offset` in a file."""
    base = data.ctypes.data
    spans = [
        (buffer.address - base, buffer.size) if buffer is not None else (0, 0)
        for buffer in column.buffers()
    ]
    start = min(at for at, size in spans if size)
    end = max(at + size for at, size in spans if size)
    assert 0 <= start < end <= len(data)
    buffers = [[at - start if size else 0, size] for at, size in spans]
    return ColumnChunk(offset + start, end - start, digest(data[start:end]), buffers)
