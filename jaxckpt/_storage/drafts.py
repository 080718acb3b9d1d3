"""Commits that are written over a long time, and that a later process can take over.

A draft is an unfinished folder, as `commit` has them, with a manifest under another name for the
files that are durable so far. Its marker says whose it is: a writer whose marker is gone must stop.
"""

import contextlib
import dataclasses
from typing import Any

from jaxckpt._errors import CheckpointError
from jaxckpt._storage import commit, manifest
from jaxckpt._storage.commit import Commit, Marker
from jaxckpt._storage.location import Location

PROGRESS = "progress.json"


@dataclasses.dataclass(frozen=True)
class Draft:
    """A folder that this process is writing."""

    commit: Commit
    marker: Marker

    @staticmethod
    def begin(root: Location, unit: str, number: int) -> "Draft":
        root.make_folder()
        named = commit.next_commit(root, unit, number)
        draft = Draft(named, commit.mark(named.folder))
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
        return draft

    def check(self) -> None:
        if not self.marker.is_held():
            raise CheckpointError(f"Another writer has taken over {self.commit.folder}.")

    def record(self, summary: dict[str, Any], contents: manifest.Contents, *, final: bool) -> None:
        """Makes the listed files the draft's progress, or with `final` commits them."""
        self.check()
        commit.write_manifest(self.commit, manifest.NAME if final else PROGRESS, summary, contents)
        if final:
            with contextlib.suppress(OSError):
                (self.commit.folder / PROGRESS).remove()
                self.marker.remove()
            self.abandon()

    def release(self) -> None:
        """Leaves the draft for anyone to resume, or clears it away if it has no progress."""
        with contextlib.suppress(OSError):
            if self.marker.is_held():
                commit.mark(folder := self.commit.folder, ownerless=True)
                self.marker.remove()
                commit.sweep(folder.parent, [] if (folder / PROGRESS).exists() else [folder])
        self.abandon()

    def discard(self) -> None:
        """Removes the draft. What cannot be removed keeps its marker, for a later sweep."""
        with contextlib.suppress(OSError):
            if self.marker.is_held():
                commit.erase(self.commit.folder)
                self.marker.remove_if_settled()
        self.abandon()

    def abandon(self) -> None:
        """Leaves the draft as it is, for the next sweep to remove."""
        self.marker.let_go()


def _markers_of(unfinished: Commit) -> list[Marker]:
    folder = unfinished.folder
    return [marker for marker in commit.markers(folder.parent) if marker.folder == folder]


def unfinished(root: Location) -> list[Commit]:
    """Returns the drafts in `root`, oldest first."""
    folders = {marker.folder for marker in commit.markers(root)}
    found = [Commit.at(f) for f in folders if not (f / manifest.NAME).exists()]
    return sorted(filter(None, found), key=lambda draft: draft.order)
