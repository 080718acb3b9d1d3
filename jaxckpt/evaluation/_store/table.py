"""A folder of Arrow files as one table. Each record batch is checksummed, and read on its own."""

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
from jaxckpt._storage import drafts
from jaxckpt._storage.checksums import FileSum, SummingWriter, check_sizes, digest
from jaxckpt._storage.location import ABSENT, Buffer, Location, Reader
from jaxckpt._storage.manifest import Contents, Manifest
from jaxckpt._tree.dtypes import HostArray, aligned_empty, checked_shape
from jaxckpt.evaluation._store.columns import ColumnTypes, row_count

_MAX_OPEN_FILES = 64


class RecordBatchInfo(NamedTuple):
    """Where one record batch is stored. The manifest holds these fields as a list, in this order.

    Attributes:
        end_row: The number of rows in the table up to the end of this batch.
    """

    file: str
    offset: int
    size: int
    checksum: str
    end_row: int


@dataclasses.dataclass
class ArrowTable:
    """The Arrow files of one result or draft, as its manifest lists them."""

    folder: Location
    types: ColumnTypes = dataclasses.field(default_factory=dict)
    files: dict[str, FileSum] = dataclasses.field(default_factory=dict)
    record_batches: list[RecordBatchInfo] = dataclasses.field(default_factory=list)
    _readers: dict[str, Reader] = dataclasses.field(default_factory=dict)
    _last_read: tuple[RecordBatchInfo, Any] | None = None

    @staticmethod
    def of(folder: Location, manifest: Manifest) -> "ArrowTable":
        contents = manifest.contents()
        with manifest.parsing():
            types = {
                name: ColumnType(dtype, checked_shape(shape), ragged is True)
                for name, dtype, shape, ragged in contents.layout["columns"]
            }
            record_batches = [RecordBatchInfo(*entry) for entry in contents.layout["batches"]]
            _check_layout(types, record_batches, contents.files)
        check_sizes(folder, contents.files)
        return ArrowTable(folder, types, contents.files, record_batches)

    @staticmethod
    def of_draft(folder: Location) -> "ArrowTable":
        """Returns the rows that an unfinished writer has flushed."""
        return ArrowTable.of(folder, Manifest(folder, drafts.PROGRESS))

    def contents(self) -> Contents:
        """Returns what the manifest must hold for `of` to open this table."""
        types = [[name, kind.dtype, kind.shape, kind.ragged] for name, kind in self.types.items()]
        return Contents({}, self.files, {"columns": types, "batches": self.record_batches})

    def __len__(self) -> int:
        return self.record_batches[-1].end_row if self.record_batches else 0

    def record_batch_ends(self) -> list[int]:
        return [info.end_row for info in self.record_batches]

    @functools.cached_property
    def schema(self) -> Any:
        return arrow.schema_of(self.types)

    def hold_open(self) -> None:
        """Opens the first files now, so that they stay readable if a writer replaces the result."""
        self._readers = {name: self._open(name) for name in list(self.files)[:_MAX_OPEN_FILES]}

    def _open(self, name: str) -> Reader:
        try:
            return self._readers.get(name) or (self.folder / name).open()
        except ABSENT:
            raise CorruptError(f"{self.folder / name} is missing, or has been replaced.") from None

    def _parsing(self, info: RecordBatchInfo) -> contextlib.AbstractContextManager[None]:
        # pyarrow only reads from memory here, so an `OSError` from it means bad data.
        return parsing(self.folder / info.file, "Arrow file", OSError, NotImplementedError)

    def _read_record_batch(self, info: RecordBatchInfo) -> Any:
        """Returns a verified `pyarrow.RecordBatch`. The last one is cached, for small reads."""
        last = self._last_read
        if last is None or last[0] != info:
            data = aligned_empty((info.size,), np.dtype("u1"))
            is_whole = self._open(info.file).read_into(info.offset, [data.data])
            if not is_whole or digest(data) != info.checksum:
                raise CorruptError(
                    f"{self.folder / info.file} fails its checksum in bytes {info.offset:,} to "
                    f"{info.offset + info.size:,}."
                )
            with self._parsing(info):
                self._last_read = last = info, arrow.read_batch(data, self.schema)
        return last[1]

    def batches(self) -> Iterator[Rows]:
        """Yields all rows, a record batch at a time."""
        for start, end in itertools.pairwise([0, *(info.end_row for info in self.record_batches)]):
            yield self.read(list(self.types), range(start, end))

    def read(self, names: Sequence[str], rows: range | HostArray) -> Rows:
        """Returns some columns as new arrays. `rows` are row numbers, in ascending order."""
        result = {name: self.types[name].empty(len(rows)) for name in names}
        done = 0
        while done < len(rows):
            index = bisect.bisect_right(
                self.record_batches, rows[done], key=lambda info: info.end_row
            )
            first = self.record_batches[index - 1].end_row if index else 0
            info = self.record_batches[index]
            batch = self._read_record_batch(info)
            end = bisect.bisect_left(rows, info.end_row, done)
            wanted = rows[done:end]
            if isinstance(wanted, range):
                within: Any = slice(wanted.start - first, wanted.stop - first, wanted.step)
            else:
                within = wanted - first
            with self._parsing(info):
                if len(batch) != info.end_row - first:
                    raise ValueError("a batch does not have the number of rows in the manifest")
                for name in names:
                    values = arrow.decode(self.types[name], batch.column(name))
                    result[name][done:end] = values[within]
            done = end
        return result


def _check_layout(
    types: ColumnTypes, record_batches: list[RecordBatchInfo], files: dict[str, FileSum]
) -> None:
    """Rejects a manifest whose record batches cannot be those of its files."""
    if not all(isinstance(name, str) for name in types):
        raise ValueError("a column has no name")
    # A value takes at least one bit of the file. Checking that limits what a read can allocate.
    values = sum(math.prod(kind.empty(0).shape[1:]) for kind in types.values())
    first = 0
    for info in record_batches:
        if not all(type(n) is int and n >= 0 for n in (info.offset, info.size, info.end_row)):
            raise ValueError("a batch has bad bounds")
        if info.offset + info.size > files[info.file].size:
            raise ValueError("a batch lies outside its file")
        if not 0 < (info.end_row - first) * max(1, values) <= 8 * info.size:
            raise ValueError("a batch has more rows than its bytes can hold")
        first = info.end_row


class ArrowFileWriter:
    """Writes the next file of a table. `finish` adds the file and its rows to the table."""

    # pyarrow writes to this object as to a file, which takes `closed` and `write`.
    closed = False

    def __init__(self, table: ArrowTable) -> None:
        import pyarrow as pa

        self._table, self._hasher = table, xxhash.xxh3_64()
        # The random suffix keeps a writer whose draft was taken over from using the same name.
        self._name = f"part-{len(table.files):05d}-{secrets.token_hex(3)}.arrow"
        self._record_batches: list[RecordBatchInfo] = []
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
        """Writes one record batch."""
        self._writer.write_batch(arrow.to_batch(self._table.types, self._table.schema, rows))
        start = (
            self._record_batches[-1].offset + self._record_batches[-1].size
            if self._record_batches
            else 0
        )
        self.end_row += row_count(rows)
        checksum = self._hasher.hexdigest()
        self._record_batches.append(
            RecordBatchInfo(self._name, start, self.nbytes - start, checksum, self.end_row)
        )
        self._hasher.reset()

    def finish(self) -> None:
        with self._stack:
            self._writer.close()
        self._table.files[self._name] = self._file.sums()
        self._table.record_batches += self._record_batches

    def abandon(self) -> None:
        """Removes the unfinished file."""
        with contextlib.suppress(OSError):
            self._stack.close()
        with contextlib.suppress(OSError):
            (self._table.folder / self._name).remove()
