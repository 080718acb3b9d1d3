"""Every call into Orbax, with what it takes to make those calls safe and quiet."""

import concurrent.futures
import contextlib
import errno
import logging
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxckpt._storage.location import Location

_T = TypeVar("_T")

# Orbax finds its own files with an unescaped glob, and TensorStore reads a backslash as a slash.
# With either in the path, a save reports success and cannot be restored.
_MISREAD_IN_PATHS = re.compile(r"[\[\]*?\\\ud800-\udfff]")
_SETTLE_SECONDS = 0.25
# Each file is synced as it is finished, so with several the disk works while the next is filled.
_FILE_SIZE = 64 << 20


def import_orbax() -> Any:
    import orbax.checkpoint

    return orbax.checkpoint


def save_tree(folder: Location, tree: dict[str, Any]) -> None:
    """Writes `tree` into `folder`, which exists. Syncs nothing."""
    ocp = import_orbax()

    def save(handler: Any, path: Any) -> None:
        handler.save(path, args=ocp.args.PyTreeSave(tree, ocdbt_target_data_file_size=_FILE_SIZE))
        handler.finalize(path)

    _call(folder, _revocable_path, save)


def restore_tree(folder: Location, wanted: dict[str, Any]) -> Any:
    """Returns, as NumPy arrays, the leaves that are True in `wanted`, a part of the tree."""
    ocp = import_orbax()
    like = jax.tree.map(lambda read: 0 if read else ocp.PLACEHOLDER, wanted)
    as_numpy = jax.tree.map(lambda read: ocp.RestoreArgs(np.ndarray if read else None), wanted)
    args = ocp.args.PyTreeRestore(like, restore_args=as_numpy, partial_restore=True)
    return _call(folder, plain_path, lambda handler, path: handler.restore(path, args=args))


def _call(
    folder: Location,
    reach: Callable[[Location], contextlib.AbstractContextManager[str]],
    action: Callable[[Any, Any], _T],
) -> _T:
    from etils import epath

    def run() -> _T:
        with reach(folder) as path, _quiet():
            # A handler, unlike a checkpointer, neither renames a folder nor commits it.
            handler = import_orbax().PyTreeCheckpointHandler(use_compression=False)
            with contextlib.closing(handler):
                return action(handler, epath.Path(path))

    # Orbax replaces the event loop of the thread that calls it, so it gets a thread of its own.
    # Leaving the pool waits for that thread, so that no write outlives a Ctrl-C.
    with concurrent.futures.ThreadPoolExecutor(1, "jaxckpt-orbax") as pool:
        try:
            return pool.submit(run).result()
        except (ValueError, RuntimeError) as error:
            if failure := os_error(error, folder):
                raise failure from error
            raise
        except OSError as error:
            if error.errno is not None and error.filename is None:
                error.filename = folder.path
            raise


def os_error(error: Exception, folder: Location) -> OSError | None:
    """TensorStore reports a failure of the disk as a `ValueError`, with the code in its text."""
    match = re.search(r"os_error_code='(\d+)'|OS error (\d+)", str(error))
    denied = errno.EACCES if str(error).startswith("PERMISSION_DENIED") else None
    code = int(match[1] or match[2]) if match else denied
    return OSError(code, os.strerror(code), folder.path) if code and code != errno.ENOENT else None


@contextlib.contextmanager
def _revocable_path(folder: Location) -> Iterator[str]:
    """Yields a path to a new save's folder, which leads nowhere once the save has failed.

    Orbax raises at the first failed write, and cannot be made to wait for the others. Those would
    recreate the folder after it has been cleared away.
    """
    if not os.path.isdir("/proc/self/fd"):
        with plain_path(folder) as path, _settling_on_failure(folder):
            yield path
        return
    parent = os.open(folder.parent.path, os.O_RDONLY)
    with _settling_on_failure(folder):
        try:
            yield f"/proc/self/fd/{parent}/{folder.name}"
        except BaseException:
            # The number stays taken, or the late writes would follow it into the next save.
            with open(os.devnull) as nowhere:
                os.dup2(nowhere.fileno(), parent, inheritable=False)
            raise
    os.close(parent)


@contextlib.contextmanager
def _settling_on_failure(folder: Location) -> Iterator[None]:
    try:
        yield
    except BaseException:
        before = None
        while (now := list(folder.walk())) != before:
            before = now
            time.sleep(_SETTLE_SECONDS)
        raise


@contextlib.contextmanager
def plain_path(folder: Location) -> Iterator[str]:
    """Yields a path to `folder` that neither Orbax nor TensorStore misreads."""
    path = folder.resolved().path
    if not _MISREAD_IN_PATHS.search(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="jaxckpt-") as scratch:
        os.symlink(path, alias := os.path.join(scratch, "save"))
        yield alias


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
