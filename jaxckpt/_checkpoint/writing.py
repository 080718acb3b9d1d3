"""A save between the call that asks for it and its commit, from one process or from several."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from jaxckpt._backends import backend_named, orbax_backend
from jaxckpt._errors import CheckpointError, CorruptError
from jaxckpt._processes.agreement import check_same_state
from jaxckpt._processes.group import ProcessGroup
from jaxckpt._run.keep import Keep
from jaxckpt._run.lineage import Lineage
from jaxckpt._storage import commit, manifest
from jaxckpt._storage.commit import Commit
from jaxckpt._storage.drafts import Draft
from jaxckpt._storage.location import Location
from jaxckpt._storage.manifest import Contents, Manifest
from jaxckpt._tree import finite
from jaxckpt._tree.nodes import Node
from jaxckpt._tree.shards import HostValues

_LOG = logging.getLogger("jaxckpt")


@dataclasses.dataclass(frozen=True)
class PendingSave:
    """All that goes into a save. It refers to nothing that the caller can still change.

    Attributes:
        known: The folder names of the saves that were there when `lineage` was worked out.
    """

    root: Location
    backend: str
    items: Mapping[str, Node]
    data: HostValues
    unit: str = "tree"
    number: int = 0
    epoch: Any = None
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    config: Any = None
    keep: Keep | None = None
    lineage: Lineage = dataclasses.field(default_factory=Lineage)
    known: frozenset[str] = frozenset()

    def begin(
        self, group: ProcessGroup, prune: Callable[[Location], None]
    ) -> Callable[[], Location]:
        """Does what must be done in the caller's thread, and returns the rest of the work.

        That gives the new folder.

        Args:
            prune: Called in the first process with the new folder, once the save is durable.
        """
        if group.size > 1:
            check_same_state(group, self.root, self.items, self.data)
            return _JointSave.begin(self, group, prune).run

        def write(folder: Location) -> tuple[dict[str, object], Contents]:
            backend = backend_named(self.backend)
            contents = backend.write(folder, *backend.arrange(self.items, self.data))
            return self.summary(folder, [self.has_finite_params()]), contents

        def run() -> Location:
            started = time.monotonic()
            folder = commit.publish(self.root, self.unit, self.number, write).folder
            self.log(folder, started)
            prune(folder)
            return folder

        return run

    def has_finite_params(self) -> bool | None:
        """Whether this process's parts of `params` are finite. None for a single tree."""
        return finite.is_finite(self.items["params"], self.data) if "params" in self.items else None

    @property
    def nbytes(self) -> int:
        return sum(node.nbytes for node in self.data)

    def summary(self, folder: Location, is_finite: list[bool | None]) -> dict[str, object]:
        """Returns the manifest's summary, given each process's `has_finite_params`."""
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
            "processes": len(is_finite),
            "finite": None if None in is_finite else all(is_finite),
            **self._lineage_now(folder).to_record(),
        }

    def _lineage_now(self, folder: Location) -> Lineage:
        """Adds the saves that other jobs have begun meanwhile, or they would seem copied in."""
        if self.lineage.bypassed is None:
            return self.lineage
        unknown = [name for name in self.root.names() if name not in self.known]
        begun = [name for name in unknown if name != folder.name and Commit.at(self.root / name)]
        return dataclasses.replace(self.lineage, bypassed=(*self.lineage.bypassed, *begun))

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
    group: ProcessGroup
    folder: Location
    draft: Draft | None
    prune: Callable[[Location], None]

    @staticmethod
    def begin(
        save: PendingSave, group: ProcessGroup, prune: Callable[[Location], None]
    ) -> "_JointSave":
        drafts = []

        def open_draft() -> str:
            commit.sweep(save.root)
            drafts.append(Draft.begin(save.root, save.unit, save.number))
            return drafts[0].commit.folder.name

        folder = save.root / group.broadcast("naming a save", open_draft)
        return _JointSave(save, group, folder, drafts[0] if drafts else None, prune)

    def run(self) -> Location:
        started, failure = time.monotonic(), None
        try:
            self._write_share()
        except Exception as error:
            failure = error
        try:
            self.group.barrier(f"{self.folder.name}/written")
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
        self.group.barrier(f"{self.folder.name}/committed")
        if failure is not None:
            raise failure
        if self.draft is None and not (self.folder / manifest.NAME).exists():
            raise CheckpointError(
                f"{self.folder} was not committed: another process failed, and reports why."
            )
        return self.folder

    @functools.cached_property
    def _arranged(self) -> tuple[Mapping[str, Node], HostValues]:
        return orbax_backend.arrange(self.save.items, self.save.data)

    def _report(self, process: int) -> Location:
        return self.folder / f"process_{process}.json"

    def _write_share(self) -> None:
        if self.folder.is_local and not self.folder.exists():
            raise CheckpointError(
                f"Process {self.group.index} cannot see {self.folder}, which process 0 has made. "
                "A run must be on a file system that all processes share."
            )
        save, report = self.save, self._report(self.group.index)
        try:
            share = orbax_backend.write_share(self.folder, *self._arranged, self.group.index)
        except Exception as error:
            with contextlib.suppress(OSError), report.create() as write:
                write(manifest.encode({"error": str(error)}, Contents({}, {}, {})))
            raise
        with report.create() as write:
            write(manifest.encode({"finite": save.has_finite_params()}, share))

    def _commit(self, draft: Draft, started: float) -> None:
        reports = [self._share_of(process) for process in range(self.group.size)]
        for process in range(self.group.size):
            self._report(process).remove()
        contents = orbax_backend.join(
            self.folder, self._arranged[0], [share for share, _ in reports]
        )
        summary = self.save.summary(self.folder, [is_finite for _, is_finite in reports])
        draft.record(summary, contents, final=True)
        self.save.log(self.folder, started)
        self.prune(self.folder)

    def _share_of(self, process: int) -> tuple[Contents, bool | None]:
        try:
            report = Manifest(self.folder, self._report(process).name)
            if (cause := report.summary.get("error")) is None:
                return report.contents(), report.summary["finite"]
        except CorruptError:
            cause = "it reports why itself, or does not share this file system"
        raise CheckpointError(
            f"Process {process} did not write its part of {self.folder}: {cause}. "
            "The earlier saves are unchanged."
        )
