"""A folder of Arrow files as one table, read under checksums a record batch at a time."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import math
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from jaxckpt._errors import CorruptError
from jaxckpt._formats import arrow
from jaxckpt._formats.arrow import ColumnType, Rows
from jaxckpt._formats.parsing import parsing
from jaxckpt._storage.checksums import FileSum, SummingWriter, check_sizes, digest
from jaxckpt._storage.location import ABSENT, Buffer, Location, Reader
from jaxckpt._storage.manifest import Contents, Manifest
from jaxckpt._tree.dtypes import HostArray, aligned_empty, checked_shape
from jaxckpt.evaluation._store.columns import ColumnTypes, length

_MOST_OPEN_FILES = 64


class RecordBatchInfo(NamedTuple):
    """One record batch: its bytes within a file, their checksum, and the row after its last."""

    file: str
    offset: int
    size: int
    checksum: str
    end_row: int


@dataclasses.dataclass
class ArrowTable:
    folder: Location
    types: ColumnTypes = dataclasses.field(default_factory=dict)
    files: dict[str, FileSum] = dataclasses.field(default_factory=dict)
    chunks: list[RecordBatchInfo] = dataclasses.field(default_factory=list)
    _readers: dict[str, Reader] = dataclasses.field(default_factory=dict)
    _last: tuple[RecordBatchInfo, Any] | None = None

    @staticmethod
    def of(folder: Location, manifest: Manifest) -> "ArrowTable":
        contents = manifest.contents()
        with manifest.parsing():
            types = {
                name: ColumnType(dtype, checked_shape(shape), ragged is True)
                for name, dtype, shape, ragged in contents.layout["columns"]
            }
            chunks = [RecordBatchInfo(*entry) for entry in contents.layout["batches"]]
            _check_layout(types, chunks, contents.files)
        check_sizes(folder, contents.files)
        return ArrowTable(folder, types, contents.files, chunks)

    def contents(self) -> Contents:
        types = [[name, kind.dtype, kind.shape, kind.ragged] for name, kind in self.types.items()]
        return Contents({}, self.files, {"columns": types, "batches": self.chunks})

    def __len__(self) -> int:
        return self.chunks[-1].end_row if self.chunks else 0

    @functools.cached_property
    def schema(self) -> Any:
        return arrow.schema_of(self.types)

    def hold_open(self) -> None:
        """Keeps the files readable even if a new result replaces this one."""
        self._readers = {name: self._open(name) for name in list(self.files)[:_MOST_OPEN_FILES]}

    def _open(self, name: str) -> Reader:
        try:
            return self._readers.get(name) or (self.folder / name).open()
        except ABSENT:
            raise CorruptError(f"{self.folder / name} is missing, or has been replaced.") from None

    def _parsing(self, chunk: RecordBatchInfo) -> contextlib.AbstractContextManager[None]:
        # pyarrow raises `OSError` for bad data too, and here it reads only from memory.
        return parsing(self.folder / chunk.file, "Arrow file", OSError, NotImplementedError)

    def _batch(self, chunk: RecordBatchInfo) -> Any:
        if (last := self._last) is None or last[0] != chunk:
            file, data = self.folder / chunk.file, aligned_empty((chunk.size,), np.dtype("u1"))
            is_whole = self._open(chunk.file).read_into(chunk.offset, [data.data])
            if not is_whole or digest(data) != chunk.checksum:
                end = chunk.offset + chunk.size
                raise CorruptError(
                    f"{file} fails its checksum in bytes {chunk.offset:,} to {end:,}."
                )
            with self._parsing(chunk):
                self._last = last = chunk, arrow.read_batch(data, self.schema)
        return last[1]

    def batches(self) -> Iterator[Rows]:
        """Yields all rows, a record batch at a time."""
        for start, end in itertools.pairwise([0, *(chunk.end_row for chunk in self.chunks)]):
            yield self.read(list(self.types), range(start, end))

    def read(self, names: Sequence[str], rows: range | HostArray) -> Rows:
        """Returns new arrays with these rows, which are in ascending order."""
        result = {name: self.types[name].empty(len(rows)) for name in names}
        done = 0
        while done < len(rows):
            index = bisect.bisect_right(self.chunks, rows[done], key=lambda chunk: chunk.end_row)
            first = self.chunks[index - 1].end_row if index else 0
            batch = self._batch(chunk := self.chunks[index])
            end = bisect.bisect_left(rows, chunk.end_row, done)
            wanted = rows[done:end]
            if isinstance(wanted, range):
                within: Any = slice(wanted.start - first, wanted.stop - first, wanted.step)
            else:
                within = wanted - first
            with self._parsing(chunk):
                if len(batch) != chunk.end_row - first:
                    raise ValueError("a batch has another number of rows than the manifest says")
                for name in names:
                    values = arrow.decode(self.types[name], batch.column(name))
                    result[name][done:end] = values[within]
            done = end
        return result


def _check_layout(
    types: ColumnTypes, chunks: list[RecordBatchInfo], files: dict[str, FileSum]
) -> None:
    if not all(isinstance(name, str) for name in types):
        raise ValueError("a column has no name")
    # A value takes at least a bit in the file, which bounds what a read allocates.
    values = sum(math.prod(kind.empty(0).shape[1:]) for kind in types.values())
    first = 0
    for chunk in chunks:
        if not all(type(n) is int and n >= 0 for n in (chunk.offset, chunk.size, chunk.end_row)):
            raise ValueError("a batch has bad bounds")
        if chunk.offset + chunk.size > files[chunk.file].size:
            raise ValueError("a batch lies outside its file")
        if not 0 < (chunk.end_row - first) * max(1, values) <= 8 * chunk.size:
            raise ValueError("a batch has more rows than its bytes can hold")
        first = chunk.end_row


class ArrowFileWriter:
    """Writes one more file of a table. The table has its rows once it is finished."""

    # With `write`, this makes it a file to pyarrow.
    closed = False

    def __init__(self, table: ArrowTable) -> None:
        import pyarrow as pa

        self._table, self._hasher = table, xxhash.xxh3_64()
        # The random part keeps a writer that has been taken over from writing into ours.
        self._name = f"part-{len(table.files):05d}-{secrets.token_hex(3)}.arrow"
        self._chunks: list[RecordBatchInfo] = []
        self._stack = contextlib.ExitStack()
        self._file = SummingWriter(self._stack.enter_context((table.folder / self._name).create()))
        self._writer = pa.ipc.new_file(self, table.schema)
        self.end_row = len(table)

    @property
    def nbytes(self) -> int:
        return self._file.size

    def write(self, data: Buffer) -> None:
        self._hasher.update(data)
        self._file.write(data)

    def add(self, rows: Rows) -> None:
        self._writer.write_batch(arrow.to_batch(self._table.types, self._table.schema, rows))
        start = self._chunks[-1].offset + self._chunks[-1].size if self._chunks else 0
        self.end_row += length(rows)
        checksum = self._hasher.hexdigest()
        self._chunks.append(
            RecordBatchInfo(self._name, start, self.nbytes - start, checksum, self.end_row)
        )
        self._hasher.reset()

    def finish(self) -> None:
        with self._stack:
            self._writer.close()
        self._table.files[self._name] = self._file.sums()
        self._table.chunks += self._chunks

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self._stack.close()
        with contextlib.suppress(OSError):
            (self._table.folder / self._name).remove()
