"""A save between the call that asks for it and its commit, from one process or from several."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from jaxckpt._backends import backend_named, orbax_backend
from jaxckpt._checkpoint.agreement import check_same_state
from jaxckpt._checkpoint.keep import Keep
from jaxckpt._checkpoint.team import Team
from jaxckpt._errors import CheckpointError, CorruptError
from jaxckpt._storage import commit, manifest
from jaxckpt._storage.drafts import Draft
from jaxckpt._storage.location import Location
from jaxckpt._storage.manifest import Contents, Manifest
from jaxckpt._tree.nodes import Node
from jaxckpt._tree.shards import Parts

_LOG = logging.getLogger("jaxckpt")


@dataclasses.dataclass(frozen=True)
class PendingSave:
    """All that goes into a save. It refers to nothing that the caller can still change."""

    root: Location
    backend: str
    items: Mapping[str, Node]
    data: Parts
    unit: str = "tree"
    number: int = 0
    epoch: Any = None
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    config: Any = None
    keep: Keep | None = None
    protected: tuple[str, ...] = ()

    def begin(self, team: Team, prune: Callable[[], None]) -> Callable[[], Location]:
        """Does what must be done in the caller's thread, and returns the rest of the work.

        That gives the new folder.

        Args:
            prune: Called in the first process, once the save is durable.
        """
        if team.size > 1:
            check_same_state(team, self.root, self.items, self.data)
            return _JointSave.begin(self, team, prune).run

        def write(folder: Location) -> tuple[dict[str, object], Contents]:
            contents = backend_named(self.backend).write(folder, self.items, self.data)
            return self.summary(), contents

        def run() -> Location:
            started = time.monotonic()
            folder = commit.publish(self.root, self.unit, self.number, write).folder
            self.log(folder, started)
            prune()
            return folder

        return run

    @property
    def nbytes(self) -> int:
        return sum(node.nbytes for node in self.data)

    def summary(self) -> dict[str, object]:
        return {
            "backend": self.backend,
            "unit": self.unit,
            "number": self.number,
            "epoch": self.epoch,
            "time": time.time(),
            "nbytes": self.nbytes,
            "metrics": self.metrics,
            "config": self.config,
            "keep": self.keep and dataclasses.asdict(self.keep),
            "protected": self.protected,
        }

    def log(self, folder: Location, started: float) -> None:
        seconds = time.monotonic() - started
        _LOG.info("Saved %.1f MiB to %s in %.2f s", self.nbytes / 2**20, folder, seconds)


@dataclasses.dataclass(frozen=True)
class _JointSave:
    """Each process writes its shards and a report of them, and the first commits them all.

    JAX's collectives cannot be used beside the training's own, so from here on there are only
    barriers. A missing report says that its process failed, and the manifest that none did.

    Attributes:
        draft: Only the first process has it.
    """

    save: PendingSave
    team: Team
    folder: Location
    draft: Draft | None
    prune: Callable[[], None]

    @staticmethod
    def begin(save: PendingSave, team: Team, prune: Callable[[], None]) -> "_JointSave":
        drafts = []

        def open_draft() -> str:
            commit.sweep(save.root)
            drafts.append(Draft.begin(save.root, save.unit, save.number))
            return drafts[0].commit.folder.name

        folder = save.root / team.lead("naming a save", open_draft)
        return _JointSave(save, team, folder, drafts[0] if drafts else None, prune)

    def run(self) -> Location:
        started, failure = time.monotonic(), None
        try:
            self._write_share()
        except Exception as error:
            failure = error
        try:
            self.team.meet(f"{self.folder.name}/written")
        except BaseException:
            # A late process may still write there, so the folder is left to a later sweep.
            if self.draft is not None:
                self.draft.abandon()
            raise
        if self.draft is not None:
            try:
                if failure is None:
                    self._commit(self.draft, started)
            except Exception as error:
                failure = error
            if failure is not None:
                self.draft.discard()
        self.team.meet(f"{self.folder.name}/committed")
        if failure is not None:
            raise failure
        if self.draft is None and not (self.folder / manifest.NAME).exists():
            raise CheckpointError(
                f"{self.folder} was not committed: another process failed, and reports why."
            )
        return self.folder

    def _report(self, process: int) -> Location:
        return self.folder / f"process_{process}.json"

    def _write_share(self) -> None:
        if self.folder.is_local and not self.folder.exists():
            raise CheckpointError(
                f"Process {self.team.index} cannot see {self.folder}, which process 0 has made. "
                "A run must be on a file system that all processes share."
            )
        save, report = self.save, self._report(self.team.index)
        try:
            share = orbax_backend.write_share(self.folder, save.items, save.data, self.team.index)
        except Exception as error:
            with contextlib.suppress(OSError), report.create() as write:
                write(manifest.encode({"error": str(error)}, Contents({}, {}, {})))
            raise
        with report.create() as write:
            write(manifest.encode({}, share))

    def _commit(self, draft: Draft, started: float) -> None:
        shares = [self._share_of(process) for process in range(self.team.size)]
        for process in range(self.team.size):
            self._report(process).remove()
        contents = orbax_backend.join(self.folder, self.save.items, shares)
        draft.record(self.save.summary(), contents, final=True)
        self.save.log(self.folder, started)
        self.prune()

    def _share_of(self, process: int) -> Contents:
        try:
            report = Manifest(self.folder, self._report(process).name)
            if (cause := report.summary.get("error")) is None:
                return report.contents()
        except CorruptError:
            cause = "it reports why itself, or does not share this file system"
        raise CheckpointError(
            f"Process {process} did not write its part of {self.folder}: {cause}. "
            "The earlier saves are unchanged."
        )
