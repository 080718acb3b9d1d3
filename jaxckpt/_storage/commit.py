"""The commit protocol: how a folder of files appears, and goes away, all or nothing.

A folder counts from the moment its manifest exists. While it is being written or deleted, an empty
marker file stands beside it, named for the folder and for the process at work. So:

    manifest              committed
    no manifest, marker   unfinished: ignored, and removed once its writer is dead
    neither               damaged or half copied: reported, and never removed

None of this needs a folder rename, a link or a lock.
"""

import contextlib
import dataclasses
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterator

from jaxckpt._storage import manifest
from jaxckpt._storage.checksums import check_size, digest
from jaxckpt._storage.location import ABANDONED_AFTER_SECONDS, ABSENT, Location

_NAME = r"(step|epoch|save|tree)_(-?\d{1,30})\.(\d{1,30})\.[0-9a-f]{6}"
_FOLDER = re.compile(_NAME, re.ASCII)
_MARKER = re.compile(
    rf"(?P<folder>{_NAME})\.unfinished-(?P<machine>[0-9a-f]{{16}})-(?P<pid>\d{{1,9}})", re.ASCII
)

_markers_in_use: set[str] = set()


@dataclasses.dataclass(frozen=True)
class Commit:
    """A folder that jaxckpt named. The name outlives a damaged manifest.

    Attributes:
        unit: What `number` counts: `step`, `epoch`, `save` for neither, `tree` outside a run.
        order: Its place among the commits of its parent folder.
    """

    folder: Location
    unit: str
    number: int
    order: int

    @staticmethod
    def at(folder: Location) -> "Commit | None":
        match = _FOLDER.fullmatch(folder.name)
        return match and Commit(folder, match[1], int(match[2]), int(match[3]))


def is_ours(name: str) -> bool:
    """Whether a name is that of a commit or of a marker."""
    return bool(_FOLDER.fullmatch(name) or _MARKER.fullmatch(name))


def commits(root: Location) -> list[Commit]:
    """Returns the committed and the damaged folders in `root`, oldest first."""
    names = root.names()
    unfinished = {match["folder"] for match in map(_MARKER.fullmatch, names) if match}
    found = [
        commit
        for name in names
        if (commit := Commit.at(root / name))
        and (name not in unfinished or (commit.folder / manifest.NAME).exists())
    ]
    return sorted(found, key=lambda commit: commit.order)


def publish(
    root: Location,
    unit: str,
    number: int,
    write: Callable[[Location], tuple[dict[str, object], manifest.Contents]],
) -> Commit:
    """Commits a new folder in `root`, durably, or leaves no trace.

    Args:
        write: Fills the folder with synced files, and returns the manifest's summary and contents.
    """
    root.make_folder()
    sweep(root)
    taken = [commit.order for name in root.names() if (commit := Commit.at(root / name))]
    order = max(taken, default=0) + 1
    folder = root / f"{unit}_{number:08d}.{order}.{secrets.token_hex(3)}"
    with _marked(folder):
        try:
            folder.make_folder()
            summary, contents = write(folder)
            # A process on another machine may have given this one up for dead.
            for name, expected in contents.files.items():
                check_size(folder / name, expected)
            folder.sync()
            with (folder / manifest.NAME).replace() as append:
                append(manifest.encode({**summary, "order": order}, contents))
        except BaseException:
            with contextlib.suppress(OSError):
                _erase(folder)
            raise
    return Commit(folder, unit, number, order)


def delete(commit: Commit) -> None:
    """Removes a committed folder. A link to one kept elsewhere is the user's, and stays."""
    if not commit.folder.is_link():
        with _marked(commit.folder):
            _erase(commit.folder)


def _erase(folder: Location) -> None:
    if (folder / manifest.NAME).exists():
        (folder / manifest.NAME).remove()
        folder.sync()
    folder.remove()
    folder.parent.sync()


@contextlib.contextmanager
def _marked(folder: Location) -> Iterator[None]:
    marker = folder.parent / f"{folder.name}.unfinished-{_machine()}-{os.getpid()}"
    _markers_in_use.add(marker.name)
    try:
        marker.touch()
        folder.parent.sync()
        yield
    finally:
        # If remains could not be erased, their marker has to stay, for `sweep` to find.
        with contextlib.suppress(OSError):
            if (folder / manifest.NAME).exists() or not folder.exists():
                marker.remove()
        _markers_in_use.discard(marker.name)


def sweep(root: Location) -> None:
    """Removes what dead writers left in `root`. What cannot be removed stays, and does no harm."""
    for match in filter(None, map(_MARKER.fullmatch, root.names())):
        marker, folder = root / match[0], root / match["folder"]
        with contextlib.suppress(OSError):
            if not _is_dead(marker, folder, match["machine"], int(match["pid"])):
                continue
            if not (folder / manifest.NAME).exists():
                _erase(folder)
            marker.remove()


def _is_dead(marker: Location, folder: Location, machine: str, pid: int) -> bool:
    if machine != _machine():
        places = [marker, *(folder / name for name, _ in folder.walk())]
        return time.time() - max(place.modified() for place in places) > ABANDONED_AFTER_SECONDS
    if pid == os.getpid():
        return marker.name not in _markers_in_use
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


def _machine() -> str:
    """Names the space in which process ids mean the same: one host, one boot, one container."""
    parts = [socket.gethostname()]
    with contextlib.suppress(*ABSENT, PermissionError):
        parts.append(Location("/proc/sys/kernel/random/boot_id").read_bytes().decode())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return digest("\n".join(parts).encode())
