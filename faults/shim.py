"""Watches, fails or stops the file operations of this process, in whichever library they are.

Start the process with `environment()`, and in it use `watching`. It needs Linux and a C compiler.
"""

import contextlib
import ctypes
import os
import subprocess
import threading
import traceback
from pathlib import Path

_HOOK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p)
# A thread may still be on its way into a hook that has been taken off.
_hooks = []


def environment(scratch):
    """Builds the library in `scratch`, and returns the environment that loads it."""
    library, source = Path(scratch, "shim.so"), Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", library, source, "-ldl"], check=True)
    return {**os.environ, "LD_PRELOAD": str(library)}


@contextlib.contextmanager
def watching(folder, hook):
    """Calls `hook(operation, path)` before each change under `folder`, one at a time.

    The operations are create, write, truncate, sync, rename, remove, mkdir, link, lock and direct.
    If the hook returns an errno, the operation fails with it.
    """
    lock = threading.Lock()

    def call(operation, path):
        try:
            with lock:
                return hook(operation.decode(), Path(os.fsdecode(path))) or 0
        except BaseException:
            # ctypes would only print it, and a broken hook would pass for a sound run.
            traceback.print_exc()
            os._exit(70)

    _hooks.append(_HOOK(call))
    watch = ctypes.CDLL(None).shim_watch
    watch(os.fsencode(os.path.realpath(folder)), _hooks[-1])
    try:
        yield
    finally:
        watch(b"", None)
