"""Writes a new commit. Every save and every set of predictions is committed through a `Draft`.

A draft is a folder with a marker and no manifest yet (see `commit`). The marker says who owns the
draft. The writer of a resumable draft may list the files that are durable so far in progress
records: `progress.json`, then `progress-00001.json` and so on, each with only the files that it
adds. A later process can then take the draft over, and the first writer must stop.
"""

import contextlib
import dataclasses
import re
from typing import Any

from jaxckpt._errors import CheckpointError
from jaxckpt._storage import commit, manifest
from jaxckpt._storage.checksums import check_sizes
from jaxckpt._storage.commit import Commit, Marker
from jaxckpt._storage.location import Location

PROGRESS = "progress.json"
_LATER_PROGRESS = re.compile(r"progress-\d+\.json", re.ASCII)


@dataclasses.dataclass
class Draft:
    """A folder that this process is writing.

    Attributes:
        resumable: Whether another writer may take it over. If not, it stays this writer's even if
            something such as a sync client removes its marker.
    """

    commit: Commit
    marker: Marker
    resumable: bool = True
    _is_committed: bool = False
    _progress_records: int = 0

    @staticmethod
    def begin(root: Location, unit: str, number: int, *, resumable: bool = True) -> "Draft":
        root.make_folder()
        named = commit.next_commit(root, unit, number)
        draft = Draft(named, commit.mark(named.folder), resumable)
        try:
            named.folder.make_folder()
        except BaseException:
            draft.discard()
            raise
        return draft

    @staticmethod
    def take_over(unfinished: Commit) -> "Draft":
        others = _markers_of(unfinished)
        if busy := [marker for marker in others if marker.is_running_elsewhere()]:
            raise CheckpointError(f"{unfinished.folder} is being written by process {busy[0].pid}.")
        draft = Draft(unfinished, commit.mark(unfinished.folder))
        for marker in others:
            marker.remove()
        draft._progress_records = len(progress_names(unfinished.folder))
        return draft

    def _is_owned(self) -> bool:
        return not self.resumable or self.marker.is_held()

    def check(self) -> None:
        if not self._is_owned():
            raise CheckpointError(f"Another writer has taken over {self.commit.folder}.")

    def record(self, summary: dict[str, Any], contents: manifest.Contents, *, final: bool) -> None:
        """Adds the listed files to the durable progress. With `final`, commits just these files."""
        self.check()
        folder = self.commit.folder
        # A process on another machine may have taken this one for dead, and removed its files.
        check_sizes(folder, contents.files)
        folder.sync()
        name = manifest.NAME if final else _progress_name(self._progress_records)
        # Tidying lists the folder, which would make each record slower than the one before.
        with (folder / name).replace(tidy=final) as write:
            write(manifest.encode({**summary, "order": self.commit.order}, contents))
        if not final:
            self._progress_records += 1
            return
        self._is_committed = True
        with contextlib.suppress(OSError):
            for index in range(self._progress_records):
                (folder / _progress_name(index)).remove()
            self.marker.remove()
        self.abandon()

    def release(self) -> None:
        """Leaves the draft for any process to resume, or removes it if it has no progress."""
        with contextlib.suppress(OSError):
            if self.marker.is_held():
                commit.mark(folder := self.commit.folder, ownerless=True)
                self.marker.remove()
                commit.sweep(folder.parent, [] if (folder / PROGRESS).exists() else [folder])
        self.abandon()

    def discard(self) -> None:
        """Removes the draft, unless it is committed. What cannot be removed keeps its marker."""
        with contextlib.suppress(OSError):
            if self._is_owned():
                if not self._is_committed:
                    commit.erase(self.commit.folder)
                self.marker.remove_unless_needed()
        self.abandon()

    def abandon(self) -> None:
        """Leaves the draft as it is, for the next sweep to remove."""
        self.marker.disown()


def _progress_name(index: int) -> str:
    return f"progress-{index:05d}.json" if index else PROGRESS


def progress_names(folder: Location) -> list[str]:
    """Returns the names that a draft's progress records must have, in order."""
    later = [name for name in folder.names() if _LATER_PROGRESS.fullmatch(name)]
    return [_progress_name(index) for index in range(1 + len(later))]


def _markers_of(unfinished: Commit) -> list[Marker]:
    folder = unfinished.folder
    return [marker for marker in commit.markers(folder.parent) if marker.folder == folder]


def unfinished(root: Location) -> list[Commit]:
    """Returns the drafts in `root`, oldest first."""
    folders = {marker.folder for marker in commit.markers(root)}
    found = [Commit.at(f) for f in folders if not (f / manifest.NAME).exists()]
    return sorted(filter(None, found), key=lambda draft: draft.order)
