"""Processes and signals, which differ between Linux, macOS and Windows."""

import contextlib
import ctypes
import os
import signal
import socket
from typing import Any

import psutil

# More than any system's `struct sigaction`, which is only copied here and never looked into.
_ACTION_BYTES = 512
_POSIX_SIGNALS = ("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGXCPU")
"""Those that schedulers send as a warning. Windows has none of them."""


def pid_namespace() -> str:
    """Names the space in which process ids mean the same: one host, one boot, one container."""
    parts = [socket.gethostname()]
    try:
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
            parts.append(file.read())
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        # Two readings of this time can differ by a second.
        return f"{parts[0]}\n{psutil.boot_time() // 60}"
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        parts.append(os.readlink("/proc/self/ns/pid"))
    return "\n".join(parts)


def is_running(pid: int) -> bool:
    if not hasattr(os, "killpg"):  # On Windows, `os.kill(pid, 0)` would send a Ctrl-C.
        return bool(psutil.pid_exists(pid))
    # psutil goes by /proc, which a shared machine may set up to hide other users' processes.
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def kill_this_process() -> None:
    psutil.Process().kill()


def kill_session(pid: int) -> None:
    """Kills a process that was started with `start_new_session`, and all that it has started."""
    with contextlib.suppress(ProcessLookupError, PermissionError, psutil.Error):
        if hasattr(os, "killpg"):
            os.killpg(pid, signal.SIGKILL)
            return
        leader = psutil.Process(pid)
        for process in [leader, *leader.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def is_signal_of_other_systems(name: str) -> bool:
    """Whether this is a real signal, such as SIGUSR1, which can never arrive on this system."""
    return name in _POSIX_SIGNALS and not hasattr(signal, name)


def _c_library() -> Any:
    try:
        return ctypes.CDLL(None)
    except (TypeError, OSError):  # Windows has no handle for all of a program's symbols.
        return None


def c_signal_handler(number: int) -> Any:
    """Returns a signal's handler as C has it, for `set_c_signal_handler`. On Windows, None."""
    action, library = ctypes.create_string_buffer(_ACTION_BYTES), _c_library()
    return action if library and library.sigaction(number, None, action) == 0 else None


def set_c_signal_handler(number: int, action: Any) -> None:
    if action is not None:
        _c_library().sigaction(number, action, None)


def fail_after_exit_hooks() -> None:
    """Makes the exit status 1, from within an exit hook. On Windows it does nothing.

    Python ignores what an exit hook raises, and `os._exit` there would skip the program's own
    hooks and unflushed files. The C library's exit hooks run after all of those.
    """
    if library := _c_library():
        with contextlib.suppress(AttributeError):
            library["__cxa_atexit"](library["_exit"], ctypes.c_void_p(1), None)
