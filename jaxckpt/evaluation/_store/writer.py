"""Streams predictions to disk, from one process or from several."""

import time
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

import jax

from jaxckpt._errors import CheckpointError, MismatchError, warn
from jaxckpt._formats.arrow import Rows
from jaxckpt._plain_data import is_mapping, to_record, whole_number
from jaxckpt._processes.group import DEFAULT_TIMEOUT, SINGLE_PROCESS, ProcessGroup, check_timeout
from jaxckpt._storage import drafts
from jaxckpt._storage.commit import Commit
from jaxckpt._storage.location import PathLike
from jaxckpt._storage.manifest import Manifest
from jaxckpt.evaluation._store.appender import TableAppender
from jaxckpt.evaluation._store.columns import ColumnTypes
from jaxckpt.evaluation._store.directory import PredictionStore
from jaxckpt.evaluation._store.own_rows import own_rows
from jaxckpt.evaluation._store.table import ArrowTable


class PredictionWriter:
    """Writes a table of predictions batch by batch. Readers see it only after a clean `close`.

    As a context manager it closes on leaving. After an exception it leaves the earlier result in
    place, and keeps what was flushed for a resume.

    In a job of several processes each opens it, appends its own rows and closes it. Closing waits
    for all of them, and makes one table.

    Args:
        path: The run's folder, or its URL.
        name: What to call the predictions, such as `"eval_test"`.
        step: Keeps them apart from those of other steps.
        metadata: A dict to store with them, as JSON.
        expected_rows: Makes `close` refuse any other number of rows, over all processes.
        resume: Whether to go on from the last flush of an unfinished attempt, if there is one.
        alone: Whether this process writes the whole table, though the job has others.
        timeout: How many seconds it waits for the other processes, on opening and on closing.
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
        alone: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self._store = PredictionStore.of(path, name, step)
        self._store.check_writable()
        if metadata is not None and not is_mapping(metadata):
            raise CheckpointError(f"metadata must be a dict, not {metadata!r}.")
        self._expected = None if expected_rows is None else whole_number(expected_rows)
        if expected_rows is not None and (self._expected is None or self._expected < 0):
            raise CheckpointError(f"expected_rows must be a whole number, not {expected_rows!r}.")
        check_timeout(timeout)
        self._metadata = to_record({} if metadata is None else metadata)
        self._group = SINGLE_PROCESS
        if not alone and jax.distributed.is_initialized():
            task = f"writing {self._store} (for one process to write it all, pass alone=True)"
            self._group = ProcessGroup.of_all(task, timeout)
        self._is_closed = self._is_entered = False
        unfinished, share = self._attempt(resume)
        self._appender = TableAppender(self._store, self._metadata, share)
        self._group.run_on_all("resuming", lambda: self._appender.resume(unfinished))
        self._resumed_rows = self.rows

    def _attempt(self, resume: bool) -> tuple[Commit | None, Any]:
        """Returns the draft to go on with, if any, and what tells it from those of the others."""
        group, found = self._group, {}
        place = None if group.size == 1 else [group.index, group.size]

        def newest() -> int:
            for draft, share in self._store.resumable() if resume else ():
                if (share and share[:2]) == place:
                    found[attempt := share[2] if share else 0] = draft
                    return int(attempt)
            return 0

        # A process that died before its first flush must not fall back on an older attempt.
        attempt = max(
            group.all_gather(f"opening {self._store.name} at step {self._store.step}", newest)
        )
        if place is None:
            return found.get(0), None
        return found.get(attempt), [*place, attempt or group.broadcast("opening", time.time_ns)]

    def __repr__(self) -> str:
        return f"<PredictionWriter for {self._store}, {self.rows:,} rows>"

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
                self._appender.stop()

    @property
    def rows(self) -> int:
        """How many rows this process has kept, those of a resumed attempt included."""
        return self._appender.rows

    def append(self, columns: Mapping[str, Any], mask: Any = None) -> None:
        """Adds a batch. The arrays may be changed or donated as soon as it returns.

        Args:
            columns: Arrays with a row for each example, or lists of strings or of sequences. With
                one named `ids`, an example that is stored already is dropped. Of arrays that are
                sharded over several processes, each takes its own rows.
            mask: False for each row that is padding.

        Raises:
            MismatchError: If it does not fit the first batch, or repeats an id with other values.
                None of it is kept, and the writer can go on.
        """
        self._check_open()
        self._appender.append(*self._checked(columns, mask))

    def _checked(self, columns: Mapping[str, Any], mask: Any) -> tuple[ColumnTypes, Rows]:
        if self._group.size > 1:
            columns, mask = own_rows(columns, mask, str(self._store))
        return self._appender.checked(columns, mask)

    def flush(self) -> None:
        """Makes the rows so far durable, so that `resume=True` goes on from here."""
        self._check_open()
        self._appender.flush()

    def close(self) -> None:
        """Commits the predictions durably, in place of any of the same name and step.

        Raises:
            MismatchError: If there are not `expected_rows`. They are flushed, and it stays open.
        """
        if self._is_closed:
            return
        if self._group.size == 1:
            self._check_open()
            if self._expected not in (None, self.rows):
                self.flush()
            self._commit(self._appender)
        else:
            names = self._group.all_gather("closing", self._flushed_folder)
            self._group.broadcast("joining", lambda: self._join(names))
            self._group.run_on_all("closing", self._appender.discard)
        self._is_closed = True

    def _flushed_folder(self) -> str:
        self.flush()
        return self._appender.table.folder.name

    def _join(self, names: list[str]) -> None:
        """Copies the processes' rows into one table, with each id once."""
        folders = [self._store.root / name for name in names]
        tables = [ArrowTable.of(folder, Manifest(folder, drafts.PROGRESS)) for folder in folders]
        whole = TableAppender(self._store, self._metadata, ["all"])
        try:
            for table in tables:
                if len(table) and whole.rows and table.types != whole.table.types:
                    raise MismatchError(
                        f"The processes wrote other columns to {self._store}: "
                        f"{_listed(whole.table.types)}, and {_listed(table.types)}."
                    )
                for rows in table.batches():
                    whole.append(whole.table.types if whole.rows else table.types, rows)
            whole.table.types = whole.table.types or tables[0].types
            self._commit(whole)
        except BaseException:
            whole.discard()
            raise
        sums = [[chunk.checksum for chunk in table.chunks] for table in tables]
        if "ids" not in whole.table.types and whole.rows and all(s == sums[0] for s in sums):
            warn(
                f"Every process wrote the very same rows to {self._store}, and with no ids column "
                f"each is there {len(tables)} times. Add ids, or write from one, with alone=True."
            )

    def _commit(self, appender: TableAppender) -> None:
        if self._expected not in (None, appender.rows):
            raise MismatchError(
                f"{self._store} has {appender.rows:,} rows, and {self._expected:,} were expected. "
                "They are kept: open it with resume=True to go on."
            )
        appender.commit()

    def _check_open(self) -> None:
        if self._is_closed:
            raise CheckpointError(f"The writer for {self._store} is closed.")
        if self._appender.has_stopped:
            raise CheckpointError(
                f"The writer for {self._store} has stopped. Open another with resume=True."
            )


def _listed(types: ColumnTypes) -> str:
    return " ".join(f"{name}:{kind}" for name, kind in types.items())
