"""One process's table while it is being written: its draft, its flushes, and its ids."""

import contextlib
import time
from collections.abc import Iterator, Mapping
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
    ColumnTypes,
    checked_batch,
    differing,
    joined,
    length,
    nbytes,
    taken,
)
from jaxckpt.evaluation._store.directory import PredictionStore
from jaxckpt.evaluation._store.ids import IdIndex
from jaxckpt.evaluation._store.table import ArrowFileWriter, ArrowTable

# A record batch is what a read costs at least. A flush comes by itself after this much work.
_BATCH_BYTES, _FLUSH_BYTES, _FLUSH_SECONDS = 2 << 20, 256 << 20, 60


class TableAppender:
    """Takes rows into a draft, each id once.

    Args:
        share: In a job of several processes, JSON data that says which part of the work this is.
    """

    def __init__(self, store: PredictionStore, metadata: dict[str, Any], share: Any = None) -> None:
        self._store, self._metadata, self._share = store, metadata, share
        self._draft: drafts.Draft | None = None
        self.table = ArrowTable(store.root)
        self._part: ArrowFileWriter | None = None
        self._pending: list[Rows] = []
        self._pending_bytes = self.rows = 0
        self._ids = IdIndex()
        self._flushed_at = time.monotonic()
        self.has_stopped = False

    def checked(self, batch: Mapping[str, Any], mask: Any) -> tuple[ColumnTypes, Rows]:
        return checked_batch(batch, mask, self.table.types if self.rows else None, str(self._store))

    def append(self, types: ColumnTypes, rows: Rows) -> None:
        if "ids" in rows:
            rows = self._unseen(types, rows)
        with self._writing():
            self.table.types = types
            if "ids" in rows:
                self._ids.add(rows["ids"], self.rows)
            self.rows += length(rows)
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
        self._record(final=False)

    def commit(self) -> None:
        """Makes the rows the result, in place of any of the same name and step."""
        if not self.rows and self._store.results():
            raise CheckpointError(f"{self._store} got no rows, so its earlier result stays.")
        self._record(final=True)
        with contextlib.suppress(OSError):
            for earlier in self._store.results()[:-1]:
                if (earlier.folder / NAME).exists():
                    commit.delete(earlier)

    def discard(self) -> None:
        """Stops, and removes even what was flushed."""
        draft, self._draft = self._draft, None
        self.stop()
        if draft is not None:
            draft.discard()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """After a full disk or a Ctrl-C in here, only what was flushed can be trusted."""
        try:
            yield
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self.has_stopped, self._pending = True, []
        if self._part is not None:
            self._part.abandon()
            self._part = None
        if self._draft is not None:
            self._draft.release()

    def _begun(self) -> drafts.Draft:
        if self._draft is None:
            unit = "save" if self._store.step is None else "step"
            self._draft = drafts.Draft.begin(self._store.root, unit, self._store.step or 0)
            self.table.folder = self._draft.commit.folder
        return self._draft

    def _write_pending(self) -> None:
        if self._pending and (total := length(rows := joined(self._pending))):
            if self._part is None:
                self._begun().check()
                self._part = ArrowFileWriter(self.table)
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
            summary = {"rows": self.rows, "metadata": self._metadata, "time": time.time()}
            if self._share is not None and not final:
                summary["share"] = self._share
            draft.record(summary, self.table.contents(), final=final)
        self._flushed_at = time.monotonic()
        # Only now is there something to take the place of the earlier attempts.
        if final or self._share is None:
            commit.sweep(self._store.root, {found.folder for found in self._store.drafts()})

    def resume(self, unfinished: Commit | None) -> None:
        if unfinished is None:
            return
        folder = unfinished.folder
        progress = Manifest(folder, drafts.PROGRESS)
        before, now = progress.summary["metadata"], self._metadata
        if changed := [key for key in before | now if before.get(key) != now.get(key)]:
            rows = [(key, f"was {before.get(key)!r}, is {now.get(key)!r}") for key in changed]
            raise MismatchError(
                f"{self._store} was begun with other metadata:\n{columns(rows)}\n"
                "Pass the same, or start afresh with resume=False."
            )
        self._draft = drafts.Draft.take_over(unfinished)
        with self._writing():
            self.table = table = ArrowTable.of(folder, Manifest(folder, drafts.PROGRESS))
            for name in folder.names():
                if name in table.files:
                    read_file(folder / name, table.files[name])
                elif name != drafts.PROGRESS:
                    (folder / name).remove()
            self.rows = len(table)
            if "ids" in table.types:
                self._ids.add(table.read(["ids"], range(len(table)))["ids"], 0)

    def _unseen(self, types: ColumnTypes, rows: Rows) -> Rows:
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
            self._compare(taken(rows, known), self.stored(stored[known]))
        return rows if (is_new := is_first & (stored < 0)).all() else taken(rows, is_new)

    def stored(self, index: HostArray) -> Rows:
        """Returns rows that it has kept, given in ascending order."""
        if self._part and ((index >= len(self.table)) & (index < self._part.end_row)).any():
            self.flush()
        in_files = index < len(self.table)
        pieces = [self.table.read(list(self.table.types), index[in_files])]
        if not in_files.all():
            self._pending = [pending := joined(self._pending)]
            pieces.append(taken(pending, index[~in_files] - (self.rows - length(pending))))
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
