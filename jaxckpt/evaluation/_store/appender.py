"""The table that one process is writing: buffering, flushing, resuming and dropping repeats."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxckpt._errors import CheckpointError, MismatchError, columns, some
from jaxckpt._formats.arrow import Rows
from jaxckpt._storage import commit, drafts
from jaxckpt._storage.checksums import read_file
from jaxckpt._storage.commit import Commit
from jaxckpt._storage.manifest import NAME, Manifest
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._store.columns import (
    Batch,
    ColumnTypes,
    checked_batch,
    concatenate_rows,
    row_count,
    rows_nbytes,
    rows_that_differ,
    take_rows,
)
from jaxckpt.evaluation._store.directory import PredictionStore, WriterTag
from jaxckpt.evaluation._store.file_writer import ArrowFileWriter
from jaxckpt.evaluation._store.ids import IdIndex
from jaxckpt.evaluation._store.table import ArrowTable

# Rows are written in record batches of about this size. A read fetches whole record batches.
_RECORD_BATCH_BYTES = 2 << 20
# The rows are flushed automatically once either of these has passed since the last flush.
_FLUSH_BYTES = 256 << 20
_FLUSH_SECONDS = 60


class TableAppender:
    """Appends rows to a draft, which is a table that readers cannot see yet.

    A row is first buffered in memory, then written to the open Arrow file. A flush finishes that
    file and adds it to `table`, and only then is the row durable.

    Args:
        tag: Identifies the draft in a job of several processes. None in a job of one.

    Attributes:
        table: The rows that have been flushed.
        rows: The number of rows kept, flushed or not.
        has_stopped: Whether a failure or `stop` has made it unusable.
    """

    def __init__(
        self, store: PredictionStore, metadata: dict[str, Any], tag: WriterTag | None = None
    ) -> None:
        self._store, self._metadata, self._tag = store, metadata, tag
        self._draft: drafts.Draft | None = None
        self.table = ArrowTable(store.root)
        self._file: ArrowFileWriter | None = None
        self._buffer: list[Rows] = []
        self._buffer_bytes = self.rows = 0
        self._ids = IdIndex()
        self._flushed_at = time.monotonic()
        self.has_stopped = False

    def resume(self, unfinished: Commit | None) -> None:
        """Takes over an earlier writer's draft, if there is one, as of its last flush."""
        if unfinished is None:
            return
        folder = unfinished.folder
        before, now = Manifest(folder, drafts.PROGRESS).summary["metadata"], self._metadata
        changes = [
            (key, f"was {before.get(key)!r}, is {now.get(key)!r}")
            for key in before | now
            if before.get(key) != now.get(key)
        ]
        if changes:
            raise MismatchError(
                f"Cannot resume {self._store}, because its metadata has changed:\n"
                f"{columns(changes)}\nPass the same metadata, or start again with resume=False."
            )
        self._draft = drafts.Draft.take_over(unfinished)
        with self._stop_on_failure():
            self.table = table = ArrowTable.of_draft(folder)
            # Verify the flushed files, and remove whatever was written after the last flush.
            for name in folder.names():
                if name in table.files:
                    read_file(folder / name, table.files[name])
                elif name != drafts.PROGRESS:
                    (folder / name).remove()
            self.rows = len(table)
            if "ids" in table.types:
                self._ids.add(table.read(["ids"], range(len(table)))["ids"], 0)

    def checked(self, batch: Batch, mask: Any) -> tuple[ColumnTypes, Rows]:
        """Validates a batch against the earlier ones, and returns the arguments for `append`."""
        return checked_batch(batch, mask, self.table.types if self.rows else None, str(self._store))

    def append(self, types: ColumnTypes, rows: Rows) -> None:
        if "ids" in rows:
            rows = self._without_repeats(types, rows)
        with self._stop_on_failure():
            self.table.types = types
            if "ids" in rows:
                self._ids.add(rows["ids"], self.rows)
            self.rows += row_count(rows)
            self._buffer_bytes += rows_nbytes(rows)
            if self._buffer_bytes < _RECORD_BATCH_BYTES:
                # The caller may reuse its arrays as soon as this returns.
                self._buffer.append({name: values.copy() for name, values in rows.items()})
            else:
                self._buffer.append(rows)
                self._write_buffer()
        is_large = self._file is not None and self._file.nbytes >= _FLUSH_BYTES
        if is_large or time.monotonic() - self._flushed_at >= _FLUSH_SECONDS:
            self.flush()

    def read(self, index: HostArray) -> Rows:
        """Returns rows that were appended earlier, given their numbers in ascending order."""
        if self._file and ((index >= len(self.table)) & (index < self._file.end_row)).any():
            # The open file cannot be read until it is finished.
            self.flush()
        is_flushed = index < len(self.table)
        pieces = [self.table.read(list(self.table.types), index[is_flushed])]
        if not is_flushed.all():
            buffered = concatenate_rows(self._buffer)
            self._buffer = [buffered]
            first_buffered = self.rows - row_count(buffered)
            pieces.append(take_rows(buffered, index[~is_flushed] - first_buffered))
        return concatenate_rows(pieces)

    def flush(self) -> None:
        self._write_manifest(final=False)

    def commit(self) -> None:
        """Publishes the rows, and then deletes the earlier result of the same name and step."""
        if not self.rows and self._store.results():
            raise CheckpointError(f"{self._store} got no rows, so its earlier result is kept.")
        self._write_manifest(final=True)
        with contextlib.suppress(OSError):
            for earlier in self._store.results()[:-1]:
                if (earlier.folder / NAME).exists():
                    commit.delete(earlier)

    def stop(self) -> None:
        """Drops the rows since the last flush, and leaves the draft for a later resume."""
        self.has_stopped, self._buffer = True, []
        if self._file is not None:
            self._file.abandon()
            self._file = None
        if self._draft is not None:
            self._draft.release()

    def discard(self) -> None:
        """Stops, and removes the flushed rows too."""
        draft, self._draft = self._draft, None
        self.stop()
        if draft is not None:
            draft.discard()

    @contextlib.contextmanager
    def _stop_on_failure(self) -> Iterator[None]:
        """After a full disk or a Ctrl-C in this block, only the flushed rows can be trusted."""
        try:
            yield
        except BaseException:
            self.stop()
            raise

    def _owned_draft(self) -> drafts.Draft:
        """Returns the draft, begun on first use. Raises if another writer has taken it over."""
        if self._draft is None:
            unit = "save" if self._store.step is None else "step"
            self._draft = drafts.Draft.begin(self._store.root, unit, self._store.step or 0)
            self.table.folder = self._draft.commit.folder
        self._draft.check()
        return self._draft

    def _write_buffer(self) -> None:
        rows = concatenate_rows(self._buffer) if self._buffer else {}
        total = row_count(rows)
        if total:
            if self._file is None:
                self._owned_draft()
                self._file = ArrowFileWriter(self.table)
            record_batches = max(1, self._buffer_bytes // _RECORD_BATCH_BYTES)
            size = math.ceil(total / record_batches)
            for start in range(0, total, size):
                self._file.add(take_rows(rows, slice(start, start + size)))
        self._buffer, self._buffer_bytes = [], 0

    def _write_manifest(self, *, final: bool) -> None:
        """Makes all rows durable, as the draft's progress or, with `final`, as a result."""
        with self._stop_on_failure():
            draft = self._owned_draft()
            self._write_buffer()
            if self._file is not None:
                self._file.finish()
                self._file = None
            summary = {"rows": self.rows, "metadata": self._metadata, "time": time.time()}
            if self._tag is not None and not final:
                summary["share"] = self._tag
            draft.record(summary, self.table.contents(), final=final)
        self._flushed_at = time.monotonic()
        # Abandoned drafts are removed only now that something durable replaces them. With several
        # processes that must wait for the commit, as the others may have flushed nothing yet.
        if final or self._tag is None:
            commit.sweep(self._store.root, {found.folder for found in self._store.drafts()})

    def _without_repeats(self, types: ColumnTypes, rows: Rows) -> Rows:
        """Drops each row whose id came before, after checking that its values are the same."""
        ids = rows["ids"]
        if types["ids"].shape or types["ids"].ragged or (ids != ids).any():
            raise MismatchError(
                f"The ids of {self._store} must be one number or string per row, and not NaN."
            )
        _, first_rows, inverse = np.unique(ids, return_index=True, return_inverse=True)
        first_in_batch = first_rows[inverse]
        is_first = first_in_batch == np.arange(len(ids))
        if not is_first.all():
            self._check_same(take_rows(rows, ~is_first), take_rows(rows, first_in_batch[~is_first]))
        stored_at = self._ids.find(ids)
        repeats = np.flatnonzero(stored_at >= 0)
        if len(repeats):
            repeats = repeats[np.argsort(stored_at[repeats])]
            self._check_same(take_rows(rows, repeats), self.read(stored_at[repeats]))
        is_new = is_first & (stored_at < 0)
        return rows if is_new.all() else take_rows(rows, is_new)

    def _check_same(self, repeats: Rows, originals: Rows) -> None:
        problems = []
        for name, values in repeats.items():
            ids = repeats["ids"][rows_that_differ(originals[name], values)].tolist()
            if ids:
                problems.append((name, f"for the ids {some([*map(repr, ids)])}"))
        if problems:
            raise MismatchError(
                f"{self._store} got the same id twice, with different values in:\n"
                f"{columns(problems)}\nIf those rows are padding, pass mask=."
            )
