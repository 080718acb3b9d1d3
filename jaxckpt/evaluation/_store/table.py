"""A folder of Arrow files as one table. Each column of a record batch can be read on its own."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxckpt._formats import arrow
from jaxckpt._formats.arrow import ColumnType, Rows
from jaxckpt._formats.parsing import parsing
from jaxckpt._storage import drafts
from jaxckpt._storage.checksums import FileSum, check_sizes
from jaxckpt._storage.location import Location, Reader
from jaxckpt._storage.manifest import Contents, Manifest
from jaxckpt._storage.threads import in_threads
from jaxckpt._tree.dtypes import HostArray, aligned_empty, as_bytes
from jaxckpt.evaluation._store import open_files
from jaxckpt.evaluation._store.columns import ColumnTypes, take_rows
from jaxckpt.evaluation._store.layout import RecordBatchInfo, decode_layout, encode_layout
from jaxckpt.evaluation._store.open_files import ByteRange

# A local read of fewer bytes is over before threads would pay for themselves.
_LEAST_BYTES_FOR_THREADS = 32 << 20


@dataclasses.dataclass
class ArrowTable:
    """The Arrow files of one result or draft. Several threads may read them at once."""

    folder: Location
    types: ColumnTypes = dataclasses.field(default_factory=dict)
    files: dict[str, FileSum] = dataclasses.field(default_factory=dict)
    record_batches: list[RecordBatchInfo] = dataclasses.field(default_factory=list)
    _held: dict[str, Reader] = dataclasses.field(default_factory=dict)
    # For each column, the last record batch that was parsed, so that small reads can share it.
    _last_parsed: dict[str, tuple[int, Any]] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(folder: Location, *manifests: Manifest) -> "ArrowTable":
        """Opens the table that a manifest lists, or that several list one after another."""
        table = ArrowTable(folder)
        for manifest in manifests:
            contents = manifest.contents()
            with manifest.parsing():
                if manifest.summary.get("first_row", 0) != len(table):
                    raise ValueError("its rows do not follow those of the record before it")
                table.types, record_batches = decode_layout(contents, len(table))
            table.files.update(contents.files)
            table.record_batches += record_batches
        check_sizes(folder, table.files)
        return table

    @staticmethod
    def of_draft(folder: Location) -> "ArrowTable":
        """Returns the rows that an unfinished writer has flushed."""
        records = [Manifest(folder, name) for name in drafts.progress_names(folder)]
        return ArrowTable.of(folder, *records)

    def contents(self, first_batch: int = 0) -> Contents:
        """Returns what a manifest must hold to list the record batches from `first_batch` on."""
        batches = self.record_batches[first_batch:]
        files = {info.file: self.files[info.file] for info in batches}
        return Contents({}, files, encode_layout(self.types, batches))

    def __len__(self) -> int:
        return self.record_batches[-1].end_row if self.record_batches else 0

    def record_batch_ends(self) -> list[int]:
        return [info.end_row for info in self.record_batches]

    @functools.cached_property
    def schema(self) -> Any:
        return arrow.schema_of(self.types)

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.types)}

    def hold_open(self) -> None:
        """Opens files now, so that they stay readable if a writer replaces the result."""
        self._held = open_files.hold_open(self.folder, self.files)

    def batches(self) -> Iterator[Rows]:
        """Yields all rows, a record batch at a time."""
        for start, end in itertools.pairwise([0, *self.record_batch_ends()]):
            yield self.read(list(self.types), range(start, end))

    def read(self, names: Sequence[str], rows: range | HostArray) -> Rows:
        """Returns some columns as new arrays. `rows` are distinct, and in ascending order."""
        result = {name: _allocate(self.types[name], len(rows)) for name in names}
        jobs, done = [], 0
        while done < len(rows):
            index = bisect.bisect_right(
                self.record_batches, rows[done], key=lambda info: info.end_row
            )
            end = bisect.bisect_left(rows, self.record_batches[index].end_row, done)
            into = take_rows(result, slice(done, end))
            jobs.append(functools.partial(self._read_batch, index, rows[done:end], into))
            done = end
        nbytes = sum(values.nbytes for values in result.values())
        if nbytes >= _LEAST_BYTES_FOR_THREADS or not self.folder.is_local:
            in_threads(jobs)
        else:
            for job in jobs:
                job()
        return result

    def _read_batch(self, index: int, rows: range | HostArray, into: Rows) -> None:
        """Fills `into` with rows of the table that all lie in one record batch."""
        info = self.record_batches[index]
        first = self.record_batches[index - 1].end_row if index else 0
        length = info.end_row - first
        cached = {name: self._last_parsed.get(name, (None, None)) for name in into}
        arrays = {name: array for name, (at, array) in cached.items() if at == index}
        wanted = {name: values for name, values in into.items() if name not in arrays}
        if wanted:
            fetch = self._fetch_whole if info.chunks is None else self._fetch_chunks
            parsed = fetch(info, length, wanted)
            self._last_parsed.update({name: (index, array) for name, array in parsed.items()})
            arrays.update(parsed)
        within: range | HostArray
        if isinstance(rows, range):
            within = range(rows.start - first, rows.stop - first, rows.step)
        else:
            within = rows - first
        with self._parsing(info):
            for name in into.keys() & arrays.keys():
                into[name][...] = arrow.decode_rows(self.types[name], arrays[name], within)

    def _fetch_chunks(self, info: RecordBatchInfo, length: int, wanted: Rows) -> dict[str, Any]:
        """Returns the wanted columns as Arrow arrays, except those read straight into `wanted`."""
        with self._parsing(info):
            chunks = {name: info.chunk(self._positions[name]) for name in wanted}
        ranges, unparsed = [], {}
        for name, values in wanted.items():
            chunk = chunks[name]
            is_whole = len(values) == length and values.nbytes == chunk.size
            if is_whole and self.types[name].is_stored_as_is:
                data = as_bytes(values)
            else:
                unparsed[name] = data = aligned_empty((chunk.size,), np.dtype(np.uint8))
            ranges.append(ByteRange(chunk.offset, data, chunk.checksum))
        open_files.read_ranges(self.folder / info.file, self._held.get(info.file), ranges)
        arrays = {}
        with self._parsing(info):
            for name, data in unparsed.items():
                buffers = iter([data[at : at + size] for at, size in chunks[name].buffers])
                arrow_type = self.schema.field(self._positions[name]).type
                arrays[name] = arrow.from_buffers(arrow_type, length, buffers)
        return arrays

    def _fetch_whole(self, info: RecordBatchInfo, length: int, wanted: Rows) -> dict[str, Any]:
        """Returns every column as an Arrow array, for a record batch that has only one checksum."""
        data = aligned_empty((info.size,), np.dtype(np.uint8))
        whole = ByteRange(info.offset, data, info.checksum)
        open_files.read_ranges(self.folder / info.file, self._held.get(info.file), [whole])
        with self._parsing(info):
            batch = arrow.read_batch(data, self.schema)
            if len(batch) != length:
                raise ValueError("a batch does not have the number of rows in the manifest")
            return dict(zip(self.types, batch.columns, strict=True))

    def _parsing(self, info: RecordBatchInfo) -> contextlib.AbstractContextManager[None]:
        # pyarrow only reads from memory here, so an `OSError` from it means bad data.
        also = (OSError, NotImplementedError, StopIteration)
        return parsing(self.folder / info.file, "Arrow file", *also)


def _allocate(kind: ColumnType, rows: int) -> HostArray:
    """Returns an uninitialised column, which JAX on the CPU can use without copying it."""
    if kind.ragged or kind.dtype in arrow.TEXT:
        return kind.empty(rows)
    return aligned_empty((rows, *kind.shape), kind.item_dtype)
