"""Every call into Orbax, with what it takes to make those calls safe and quiet."""

import asyncio
import concurrent.futures
import contextlib
import errno
import logging
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxckpt._backends.orbax_chunks import Incoming, Outgoing
from jaxckpt._compat import files, paths
from jaxckpt._errors import CheckpointError
from jaxckpt._storage.location import Location

# Orbax finds its own files with an unescaped glob, and TensorStore reads a backslash as a slash.
# With either in the path, a save reports success and cannot be restored.
_MISREAD_IN_PATHS = re.compile(r"[\[\]*?\\\ud800-\udfff]")
_SETTLE_SECONDS = 0.25
# Each file is synced as it is finished, so with several the disk works while the next is filled.
_FILE_SIZE = 64 << 20

FINISHED = "commit_success.txt"
"""On gs://, Orbax renames nothing, and takes a folder without this file for an unfinished one."""


def import_orbax() -> Any:
    import orbax.checkpoint

    from jaxckpt._backends import orbax_handlers  # noqa: F401

    return orbax.checkpoint


def check_reachable(place: Location) -> None:
    if place.is_local:
        return
    if not place.path.startswith("gs://"):
        raise CheckpointError(
            f"Orbax cannot use {place}: it takes local or mounted paths and gs:// only. Mount the "
            'store, or use backend="pickle", which needs a job of one process.'
        )
    if found := re.search(rf"{_MISREAD_IN_PATHS.pattern}|#", place.path):
        raise CheckpointError(f"Orbax cannot use {place}, because of the {found[0]!r} in it.")


def save_part(folder: Location, tree: dict[str, Any], process: int) -> None:
    """Writes one process's part of `tree` into `folder`, which exists."""
    args = import_orbax().args.PyTreeSave(tree, ocdbt_target_data_file_size=_FILE_SIZE)

    def save(path: Any) -> None:
        with _handler(_context(folder), process) as handler:
            handler.save(path, args=args)

    _call(folder, _revocable_path, save)


def merge_parts(folder: Location) -> None:
    """Writes the index over what the processes wrote."""
    merge = import_orbax().type_handlers.merge_ocdbt_per_process_files
    _call(folder, _revocable_path, lambda path: asyncio.run(merge(path, _context(folder), False)))
    with (folder / FINISHED).create() as write:
        # It has no line ending, which git or a transfer in text mode could change.
        write(b"This file is for Orbax. The commit is manifest.json.")


def restore_into(folder: Location, wanted: dict[str, Any]) -> None:
    """Fills the leaves that are `Incoming` in `wanted`, a part of the tree."""
    from jaxckpt._backends.orbax_handlers import ReadInto

    ocp = import_orbax()
    like = jax.tree.map(lambda leaf: 0 if isinstance(leaf, Incoming) else ocp.PLACEHOLDER, wanted)
    into = jax.tree.map(
        lambda leaf: ReadInto(Outgoing, array=leaf) if isinstance(leaf, Incoming) else ReadInto(),
        wanted,
    )

    def restore(path: Any) -> None:
        with _handler(_context(None), 0) as handler:
            handler.restore(path, args=ocp.args.PyTreeRestore(like, into, partial_restore=True))

    _call(folder, plain_path, restore)


def _handler(context: Any, process: int) -> contextlib.AbstractContextManager[Any]:
    from jaxckpt._backends.orbax_handlers import registry

    # A handler, unlike a checkpointer, neither renames a folder nor commits it.
    handler = import_orbax().PyTreeCheckpointHandler(
        use_compression=False, type_handler_registry=registry(context, process)
    )
    return contextlib.closing(handler)


def _context(written: Location | None) -> Any:
    import tensorstore

    return tensorstore.Context(
        {
            "cache_pool#ocdbt": {"total_bytes_limit": 10**8},
            "file_io_concurrency": {"limit": 128},
            # No two processes write one file, and a mounted drive may have no locks.
            "file_io_locking": {"mode": "none"},
            # TensorStore fails if it cannot sync a folder. jaxckpt syncs every file again anyway.
            "file_io_sync": written is not None and written.sync(),
        }
    )


def _call(
    folder: Location,
    reach: Callable[[Location], contextlib.AbstractContextManager[str]],
    action: Callable[[Any], object],
) -> None:
    from etils import epath

    at_work, is_over = threading.Lock(), False

    def run() -> None:
        with at_work:
            if is_over:
                raise concurrent.futures.CancelledError
            with reach(folder) as path, _quiet():
                action(epath.Path(path))

    # Orbax replaces the event loop of the thread that calls it, so it gets a thread of its own.
    with concurrent.futures.ThreadPoolExecutor(1, "jaxckpt-orbax") as pool:
        try:
            pool.submit(run).result()
        except CheckpointError:
            raise
        except (ValueError, RuntimeError) as error:
            if failure := os_error(error, folder):
                raise failure from error
            raise
        except OSError as error:
            if error.errno is not None and error.filename is None:
                error.filename = folder.path
            raise
        finally:
            # No write may outlive a Ctrl-C. The pool would not wait for a thread that was starting.
            with at_work:
                is_over = True


def os_error(error: Exception, folder: Location) -> OSError | None:
    """TensorStore reports a failure of the disk as a `ValueError`, with the code in its text."""
    match = re.search(r"os_error_code='(\d+)'|OS error (\d+)", str(error))
    if match and (code := int(match[1] or match[2])):
        return None if code == errno.ENOENT else OSError(code, os.strerror(code), folder.path)
    status, cause = str(error).partition(":")[0], str(error).partition(" [")[0]
    if status in ("PERMISSION_DENIED", "UNAUTHENTICATED"):
        return OSError(errno.EACCES, cause, folder.path)
    if status in ("UNAVAILABLE", "ABORTED", "DEADLINE_EXCEEDED") and not folder.is_local:
        return OSError(errno.EIO, cause, folder.path)
    return None


def damage(error: Exception) -> str | None:
    """Returns TensorStore's complaint, if it is about data that is missing or makes no sense."""
    codes = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "FAILED_PRECONDITION", "INVALID_ARGUMENT")
    return str(error).partition(" [")[0] if str(error).startswith(codes) else None


@contextlib.contextmanager
def _revocable_path(folder: Location) -> Iterator[str]:
    """Yields a path to a new save's folder, and makes that path invalid if the save fails.

    Orbax raises at the first failed write, and cannot be made to wait for its other writes. Those
    would recreate the folder after jaxckpt has removed it.
    """
    is_revocable = folder.is_local and files.can_revoke_paths()
    alias = files.revocable_path(folder.path) if is_revocable else plain_path(folder)
    try:
        with alias as path:
            yield path
    except BaseException:
        # Wait until Orbax's remaining writes have stopped changing the folder.
        before = None
        while (now := list(folder.walk())) != before:
            before = now
            time.sleep(_SETTLE_SECONDS)
        raise


@contextlib.contextmanager
def plain_path(folder: Location) -> Iterator[str]:
    """Yields a path to `folder` that neither Orbax nor TensorStore misreads."""
    check_reachable(folder)
    path = paths.with_slashes(folder.resolved().path)
    if not _MISREAD_IN_PATHS.search(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="jaxckpt-") as scratch:
        os.symlink(path, alias := os.path.join(scratch, "save"))
        yield paths.with_slashes(alias)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Holds back Orbax's progress records. Its errors are raised, so only warnings pass."""
    source = os.path.dirname(import_orbax().__file__)

    def passes(record: logging.LogRecord) -> bool:
        return record.levelno == logging.WARNING or not record.pathname.startswith(source)

    logger = logging.getLogger("absl")
    logger.addFilter(passes)
    try:
        yield
    finally:
        logger.removeFilter(passes)
