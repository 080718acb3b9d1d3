"""The rules for file names that differ between Linux, macOS and Windows."""

import re
import sys

_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[\d¹²³]) *(\..*)?", re.I)


def _is_windows() -> bool:
    return hasattr(sys, "getwindowsversion")


def is_system_file(name: str) -> bool:
    """Whether macOS or Windows makes files of this name, unasked, beside a user's own.

    Where a drive or an archive cannot hold extended attributes, macOS puts `._x` beside each `x`.
    """
    # jaxckpt's own temporary name for a file `_x` is `._x.<random>.partial`.
    is_sidecar = name.startswith("._") and not name.endswith(".partial")
    return is_sidecar or name in (".DS_Store", "Thumbs.db", "desktop.ini")


def with_slashes(path: str) -> str:
    """Returns the same path with `/` as its only separator. Windows also has the backslash."""
    return path.replace("\\", "/") if _is_windows() else path


def from_file_url(url: str) -> str:
    """Returns what follows `file://`. On Windows, `file:///C:/runs` gives `C:/runs`."""
    path = url.removeprefix("file://")
    return path[1:] if _is_windows() and re.match(r"/[A-Za-z]:", path) else path


def stays_inside(name: str) -> bool:
    """Whether a relative path, joined to a folder, names something within that folder."""
    # On Windows, a colon names another drive, or a hidden stream of a file.
    has_drive = _is_windows() and ":" in name
    return not has_drive and not {"", ".."} & set(with_slashes(name).split("/"))


def why_reserved(name: str) -> str | None:
    """Says why this system cannot store a file under this relative path, or returns None."""
    if not _is_windows():
        return None
    if character := re.search(r'[<>:"|?*\x00-\x1f]', name):
        return f"Windows does not allow {character[0]!r} in a file name"
    for part in with_slashes(name).split("/"):
        if _DEVICE_NAME.fullmatch(part):
            return f"Windows takes {part!r} for a device"
        if part != "." and part.endswith((".", " ")):
            return f"Windows drops the dot or space at the end of {part!r}"
    return None
