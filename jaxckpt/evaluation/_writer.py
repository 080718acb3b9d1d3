"""Streams predictions to disk."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from types import TracebackType
from typing import Any, Self

import numpy as np

from jaxckpt._checkpoint.info import is_mapping, to_record
from jaxckpt._checkpoint.state import whole_number
from jaxckpt._errors import CheckpointError, MismatchError, columns, some
from jaxckpt._formats.arrow import Rows
from jaxckpt._storage import commit, drafts
from jaxckpt._storage.checksums import read_file
from jaxckpt._storage.location import PathLike
from jaxckpt._storage.manifest import NAME, Manifest
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._columns import (
    Types,
    checked_batch,
    differing,
    joined,
    length,
    nbytes,
    taken,
)
from jaxckpt.evaluation._ids import IdIndex
from jaxckpt.evaluation._store import Store
from jaxckpt.evaluation._table import PartWriter, Table

# A record batch is what a read costs at least. A flush comes by itself after this much work.
_BATCH_BYTES, _FLUSH_BYTES, _FLUSH_SECONDS = 2 << 20, 256 << 20, 60


class PredictionWriter:
    """Writes a table of predictions batch by batch. Readers see it only after a clean `close`.

    As a context manager it closes on leaving. After an exception it leaves the earlier result in
    place, and keeps what was flushed for a resume.

    Args:
        path: The run's folder.
        name: What to call the predictions, such as `"eval_test"`.
        step: Keeps them apart from those of other steps.
        metadata: A dict to store with them, as JSON.
        expected_rows: Makes `close` refuse any other number of rows.
        resume: Whether to go on from the last flush of an unfinished attempt, if there is one.
    """

    def __init__(
        self,
        path: PathLike,
        name: str,
        *,
        step: int | None = None,
        metadata: Mapping[str, Any] | None = None,
        expected_rows: int | None = None,
        resume: bool = False,
    ) -> None:
        self._store = Store.of(path, name, step)
        if metadata is not None and not is_mapping(metadata):
            raise CheckpointError(f"metadata must be a dict, not {metadata!r}.")
        self._expected = None if expected_rows is None else whole_number(expected_rows)
        if expected_rows is not None and (self._expected is None or self._expected < 0):
            raise CheckpointError(f"expected_rows must be a whole number, not {expected_rows!r}.")
        self._metadata = to_record({} if metadata is None else metadata)
        self._draft: drafts.Draft | None = None
        self._table = Table(self._store.root)
        self._part: PartWriter | None = None
        self._pending: list[Rows] = []
        self._pending_bytes = self._rows = 0
        self._ids = IdIndex()
        self._flushed_at = time.monotonic()
        self._is_closed = self._has_failed = self._is_entered = False
        if resume:
            self._resume()
        self._resumed_rows = self._rows

    def __repr__(self) -> str:
        return f"<PredictionWriter for {self._store}, {self._rows:,} rows>"

    def __enter__(self) -> Self:
        self._is_entered = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        try:
            if kind is None:
                self.close()
        finally:
            if not self._is_closed:
                self._stop()

    @property
    def rows(self) -> int:
        """How many rows it has kept, those of a resumed attempt included."""
        return self._rows

    def append(self, columns: Mapping[str, Any], mask: Any = None) -> None:
        """Adds a batch. The arrays may be changed or donated as soon as it returns.

        Args:
            columns: Arrays with a row for each example, or lists of strings or of sequences. With
                one named `ids`, an example that is stored already is dropped.
            mask: False for each row that is padding.

        Raises:
            MismatchError: If it does not fit the first batch, or repeats an id with other values.
                None of it is kept, and the writer can go on.
        """
        self._check_open()
        known = self._table.types if self._rows else None
        types, rows = checked_batch(columns, mask, known, str(self._store))
        if "ids" in rows:
            rows = self._unseen(types, rows)
        with self._writing():
            self._table.types = types
            if "ids" in rows:
                self._ids.add(rows["ids"], self._rows)
            self._rows += length(rows)
            self._pending_bytes += nbytes(rows)
            if self._pending_bytes < _BATCH_BYTES:
                self._pending.append({name: values.copy() for name, values in rows.items()})
            else:
                self._pending.append(rows)
                self._write_pending()
        is_large = self._part is not None and self._part.nbytes >= _FLUSH_BYTES
        if is_large or time.monotonic() - self._flushed_at >= _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Makes the rows so far durable, so that `resume=True` goes on from here."""
        self._check_open()
        self._record(final=False)

    def close(self) -> None:
        """Commits the predictions durably, in place of any of the same name and step.

        Raises:
            MismatchError: If there are not `expected_rows`. They are flushed, and it stays open.
        """
        if self._is_closed:
            return
        self._check_open()
        if self._expected not in (None, self._rows):
            self.flush()
            raise MismatchError(
                f"{self._store} has {self._rows:,} rows, and {self._expected:,} were expected. "
                "They are kept: open it with resume=True to go on."
            )
        if not self._rows and self._store.results():
            raise CheckpointError(f"{self._store} got no rows, so its earlier result stays.")
        self._record(final=True)
        self._is_closed = True
        with contextlib.suppress(OSError):
            for earlier in self._store.results()[:-1]:
                if (earlier.folder / NAME).exists():
                    commit.delete(earlier)

    def _check_open(self) -> None:
        if self._is_closed:
            raise CheckpointError(f"The writer for {self._store} is closed.")
        if self._has_failed:
            raise CheckpointError(
                f"The writer for {self._store} has stopped. Open another with resume=True."
            )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """After a full disk or a Ctrl-C in here, only what was flushed can be trusted."""
        try:
            yield
        except BaseException:
            self._stop()
            raise

    def _stop(self) -> None:
        self._has_failed, self._pending = True, []
        if self._part is not None:
            self._part.abandon()
            self._part = None
        if self._draft is not None:
            self._draft.release()

    def _begun(self) -> drafts.Draft:
        if self._draft is None:
            unit = "save" if self._store.step is None else "step"
            self._draft = drafts.Draft.begin(self._store.root, unit, self._store.step or 0)
            self._table.folder = self._draft.commit.folder
        return self._draft

    def _write_pending(self) -> None:
        if self._pending and (total := length(rows := joined(self._pending))):
            if self._part is None:
                self._begun().check()
                self._part = PartWriter(self._table)
            size = -(-total // max(1, self._pending_bytes // _BATCH_BYTES))
            for start in range(0, total, size):
                self._part.add(taken(rows, slice(start, start + size)))
        self._pending, self._pending_bytes = [], 0

    def _record(self, *, final: bool) -> None:
        with self._writing():
            draft = self._begun()
            draft.check()
            self._write_pending()
            if self._part is not None:
                self._part.finish()
                self._part = None
            summary = {"rows": self._rows, "metadata": self._metadata, "time": time.time()}
            draft.record(summary, self._table.contents(), final=final)
        self._flushed_at = time.monotonic()
        # Only now is there something to take the place of the earlier attempts.
        commit.sweep(self._store.root, {found.folder for found in self._store.drafts()})

    def _resume(self) -> None:
        done = max((result.order for result in self._store.results()), default=0)
        found = [d for d in self._store.drafts() if (d.folder / drafts.PROGRESS).exists()]
        if not found or found[-1].order < done:
            return
        folder = found[-1].folder
        progress = Manifest(folder, drafts.PROGRESS)
        before, now = progress.summary["metadata"], self._metadata
        if changed := [key for key in before | now if before.get(key) != now.get(key)]:
            rows = [(key, f"was {before.get(key)!r}, is {now.get(key)!r}") for key in changed]
            raise MismatchError(
                f"{self._store} was begun with other metadata:\n{columns(rows)}\n"
                "Pass the same, or start afresh with resume=False."
            )
        self._draft = drafts.Draft.take_over(found[-1])
        with self._writing():
            self._table = table = Table.of(folder, Manifest(folder, drafts.PROGRESS))
            for name in folder.names():
                if name in table.files:
                    read_file(folder / name, table.files[name])
                elif name != drafts.PROGRESS:
                    (folder / name).remove()
            self._rows = len(table)
            if "ids" in table.types:
                self._ids.add(table.read(["ids"], range(len(table)))["ids"], 0)

    def _unseen(self, types: Types, rows: Rows) -> Rows:
        """Returns the rows of new ids, after comparing the others with their first."""
        ids = rows["ids"]
        if types["ids"].shape or types["ids"].ragged or (ids != ids).any():
            raise MismatchError(f"ids must be one number or string a row, in {self._store}.")
        _, firsts, groups = np.unique(ids, return_index=True, return_inverse=True)
        stored, is_first = self._ids.find(ids), firsts[groups] == np.arange(len(ids))
        if not is_first.all():
            self._compare(taken(rows, ~is_first), taken(rows, firsts[groups][~is_first]))
        if len(known := np.flatnonzero(stored >= 0)):
            known = known[np.argsort(stored[known])]
            self._compare(taken(rows, known), self._stored(stored[known]))
        return rows if (is_new := is_first & (stored < 0)).all() else taken(rows, is_new)

    def _stored(self, index: HostArray) -> Rows:
        """Returns rows that it has kept, given in ascending order."""
        if self._part and ((index >= len(self._table)) & (index < self._part.end_row)).any():
            self.flush()
        in_files = index < len(self._table)
        pieces = [self._table.read(list(self._table.types), index[in_files])]
        if not in_files.all():
            self._pending = [pending := joined(self._pending)]
            pieces.append(taken(pending, index[~in_files] - (self._rows - length(pending))))
        return joined(pieces)

    def _compare(self, repeats: Rows, originals: Rows) -> None:
        wrong = {name: differing(originals[name], values) for name, values in repeats.items()}
        rows = [
            (name, f"for the ids {some([*map(repr, repeats['ids'][found].tolist())])}")
            for name, found in wrong.items()
            if found.any()
        ]
        if rows:
            raise MismatchError(
                f"{self._store} got the same id twice, with other values in:\n{columns(rows)}\n"
                "If those rows are padding, pass mask=."
            )
