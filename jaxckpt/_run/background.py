"""Background saves, which Python finishes before it exits."""

# Imported first so that its exit hook, which stops all thread pools, runs after ours.
import concurrent.futures.thread  # noqa: F401
import contextlib
import functools
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable

from jaxckpt._compat import processes
from jaxckpt._storage.location import Location

_LOG = logging.getLogger("jaxckpt")

_unsettled: list["BackgroundSave"] = []
"""The jobs that are running, or that failed without anyone having been told."""
_exiting = threading.Event()


class BackgroundSave:
    """Runs one save in a thread.

    The first thread to take the lock does the work, and waiting for the save means taking that
    lock. So even if a Ctrl-C stops the background thread from starting, a waiter does not hang: it
    does the work itself.
    """

    def __init__(self, root: Location, work: Callable[[], None]) -> None:
        self._root = root.resolved()
        self._pid = os.getpid()
        self._work: Callable[[], None] | None = work
        self._lock = threading.Lock()
        self._error: Exception | None = None

    def start(self) -> None:
        _finish_at_exit()
        _unsettled.append(self)
        try:
            # A daemon, since Python's own wait at exit would hang after a Ctrl-C during `start`.
            threading.Thread(target=self.join, name="jaxckpt-save", daemon=True).start()
        except RuntimeError:  # The system has no thread to give.
            self.join()

    def join(self) -> None:
        # A forked child has the object, but not the thread.
        if self._pid != os.getpid():
            return
        with self._lock:
            if self._work is not None:
                self._run(self._work)
            if self._error is None:
                self._settle()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            error.add_note(f"Raised by a background save to {self._root}, which was not stored.")
            self._error = error
            _LOG.error("The background save to %s failed: %s", self._root, error)
        # A Ctrl-C skips this line, so the next thread to take the lock does the work again.
        self._work = None

    def _settle(self) -> None:
        with contextlib.suppress(ValueError):
            _unsettled.remove(self)

    def finish(self) -> None:
        """Waits, and raises the save's failure if there is one that has not been raised."""
        self.join()
        error, self._error = self._error, None
        if error is not None and self._pid == os.getpid():
            self._settle()
            raise error


def can_start() -> bool:
    """Whether a background save that started now would be finished before Python exits."""
    return not _exiting.is_set() and threading.main_thread().is_alive()


def join_saves_at(place: Location) -> None:
    """Waits for this process's saves at or under `place`, so that reading sees them."""
    for job in list(_unsettled):
        if job._root.is_within(place):
            job.join()


@functools.cache
def _finish_at_exit() -> None:
    # `atexit` is too late: by then the thread pools that Orbax needs take no more work.
    with contextlib.suppress(RuntimeError):
        threading._register_atexit(_finish_all)  # type: ignore[attr-defined]


def _finish_all() -> None:
    _exiting.set()
    for job in list(_unsettled):
        try:
            job.finish()
        except Exception as error:
            traceback.print_exception(error)
            print(f"jaxckpt: THE LAST SAVE TO {job._root} FAILED: {error}", file=sys.stderr)
            # So that a scheduler does not take the job for a success.
            processes.fail_after_exit_hooks()
