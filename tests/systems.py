"""Makes this process act like one on macOS or Windows, as Python's docs describe them.

Call one of the two functions in a child process, before jaxckpt is imported.
"""

import errno
import fcntl
import importlib
import os
import re
import shutil
import signal
import sys

import psutil

F_FULLFSYNC = 51
_real_stat, _real_fsync, _real_fcntl = os.stat, os.fsync, fcntl.fcntl


def become_macos(refuse_full_sync_with=None):
    """Returns a list that gets `(call, path)` for each `fsync` and each `F_FULLFSYNC`."""
    _remove(os, "O_DIRECT posix_fadvise posix_fallocate fdatasync sched_getaffinity")
    _patch_stat()
    syncs = []

    def fsync(descriptor, call="fsync"):
        syncs.append((call, os.readlink(f"/proc/self/fd/{descriptor}")))
        _real_fsync(descriptor)

    def control(descriptor, command, *arguments):
        if command != F_FULLFSYNC:
            return _real_fcntl(descriptor, command, *arguments)
        if refuse_full_sync_with:
            raise OSError(refuse_full_sync_with, os.strerror(refuse_full_sync_with))
        return fsync(descriptor, "F_FULLFSYNC")

    os.fsync, fcntl.fcntl, fcntl.F_FULLFSYNC = fsync, control, F_FULLFSYNC
    sys.addaudithook(_hide_proc)
    return syncs


def become_windows():
    # These two choose their own code by `sys.platform`, which stays as it is.
    importlib.import_module("flax.nnx")
    importlib.import_module("pyarrow")
    sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "grp"]))
    sys.getwindowsversion = lambda: (10, 0)
    _remove(os, "O_DIRECT O_DIRECTORY O_NOFOLLOW posix_fadvise posix_fallocate fdatasync major")
    _remove(os, "pread preadv pwrite pwritev readv writev killpg getuid sched_getaffinity statvfs")
    _remove(signal, "SIGUSR1 SIGUSR2 SIGHUP SIGQUIT SIGALRM SIGSTOP SIGXCPU")
    # psutil keeps the real module, since its code for Linux needs SIGKILL.
    sys.modules["signal"] = without_sigkill = type(signal)("signal")
    vars(without_sigkill).update({k: v for k, v in vars(signal).items() if k != "SIGKILL"})
    # So that `rmtree` goes by paths, and opens no folder.
    os.supports_dir_fd = set()
    importlib.reload(shutil)
    _patch_stat()
    os.fsync = _fsync_if_writable
    sys.addaudithook(_hide_proc)
    sys.addaudithook(_refuse_as_windows)


def _remove(module, names):
    for name in names.split():
        delattr(module, name)
    if not hasattr(os, "sched_getaffinity"):
        os.process_cpu_count = os.cpu_count


def _is_called_by_jaxckpt():
    return sys._getframe(2).f_globals["__name__"].startswith("jaxckpt")


def _patch_stat():
    """Makes `os.stat` ignore case, as both systems do, and see no `/proc/self/fd`."""

    def stat(path, **options):
        if path == "/proc/self/fd":
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)
        try:
            return _real_stat(path, **options)
        except FileNotFoundError:
            if not isinstance(path, str) or not os.path.isabs(path):
                raise
            return _real_stat(_as_stored(path), **options)

    os.stat = stat


def _as_stored(path):
    folder, name = os.path.split(path)
    if not name:
        return path
    folder = _as_stored(folder)
    listed = os.listdir(folder) if os.access(folder, os.R_OK) else []
    return os.path.join(folder, next((n for n in listed if n.lower() == name.lower()), name))


def _hide_proc(event, arguments):
    if event == "open" and str(arguments[0]).startswith("/proc") and _is_called_by_jaxckpt():
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", arguments[0])


def _fsync_if_writable(descriptor):
    if _real_fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Bad file descriptor")
    _real_fsync(descriptor)


def _refuse_as_windows(event, arguments):
    if event in ("open", "os.mkdir") and isinstance(path := arguments[0], str):
        if re.search(r'[<>:"|?*]', path) and _is_called_by_jaxckpt():
            raise OSError(errno.EINVAL, "Invalid argument", path)
        if event == "open" and os.path.isdir(path):
            raise PermissionError(errno.EACCES, "Permission denied", path)
    elif event in ("os.rename", "os.remove"):
        paths = {os.path.realpath(path) for path in arguments if isinstance(path, str)}
        if paths & {file.path for file in psutil.Process().open_files()}:
            error = PermissionError(errno.EACCES, "The file is in use", arguments[0])
            error.winerror = 32
            raise error
    elif event == "ctypes.dlopen" and arguments[0] is None:
        raise TypeError("argument of type 'NoneType' is not iterable")
    elif event == "os.kill" and arguments[1] == 0 and _is_called_by_jaxckpt():
        raise AssertionError("On Windows, signal 0 is Ctrl-C.")
