"""Puts jaxckpt, plain pickle and stock Orbax through the same kills, damage and full disks.

The table counts what a restore gave after each fault:

    right      the last acknowledged save, or a newer one
    fell back  the save before, with a warning
    by hand    an error, but the save before opens if it is asked for
    lost       an error, and no save opens
    WRONG      other values, or an older save, with no error or warning

The exit status is 0 only if jaxckpt's outcome is always "right", or "fell back" after damage.
"""

import collections
import contextlib
import itertools
import logging
import os
import pickle
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from absl import app, flags
from forking import PROCESSES

import jaxckpt

KILLS = flags.DEFINE_integer("kills", 200, "How many SIGKILLs. A tenth as many are Ctrl-Cs.")
FLIPS = flags.DEFINE_integer("flips", 1000, "How many flipped bytes.")
ONLY = flags.DEFINE_string("only", "", "A regex for the tools to try.")
MOUNTS = flags.DEFINE_bool("mounts", False, "This process may mount file systems.")


def state(step):
    rng = np.random.default_rng(step)
    return {"step": np.array(step), **{f"w{n}": rng.random(4**n * 8, "f4") for n in range(8)}}


class Jaxckpt:
    def __init__(self, backend):
        self.backend = backend

    def save(self, folder, step):
        ckpt = jaxckpt.Checkpoint(folder, backend=self.backend, keep=jaxckpt.Keep(last=2))
        ckpt.save(jaxckpt.State(state(step), step=step))

    def restore(self, folder, step=None):
        return jaxckpt.Checkpoint(folder).restore("latest" if step is None else step).params


class Pickle:
    def save(self, folder, step):
        with open(folder / "state.pkl", "wb") as file:
            pickle.dump(state(step), file)

    def restore(self, folder, step=None):
        with open(folder / "state.pkl", "rb") as file:
            return pickle.load(file)


class Orbax:
    def manager(self, folder):
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        return ocp.args, ocp.CheckpointManager(folder, options=options)

    def save(self, folder, step):
        args, manager = self.manager(folder)
        with manager:
            manager.save(step, args=args.StandardSave(state(step)))

    def restore(self, folder, step=None):
        args, manager = self.manager(folder)
        with manager:
            return manager.restore(step, args=args.StandardRestore(state(0)))


TOOLS = {
    "jaxckpt, pickle": Jaxckpt("pickle"),
    "jaxckpt, Orbax": Jaxckpt("orbax"),
    "plain pickle": Pickle(),
    "stock Orbax": Orbax(),
}


def step_of(found):
    """Returns the step whose values these are, or None."""
    with contextlib.suppress(Exception):
        expected = state(step := int(found["step"]))
        if found.keys() == expected.keys() and all(
            (found[k].dtype, found[k].shape, found[k].tobytes()) == (v.dtype, v.shape, v.tobytes())
            for k, v in expected.items()
        ):
            return step


def outcome(name, folder, acknowledged):
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            step = step_of(TOOLS[name].restore(folder))
    except Exception:
        with contextlib.suppress(Exception):
            if step_of(TOOLS[name].restore(folder, acknowledged - 1)) is not None:
                return "by hand"
        return "lost"
    if step is not None and step >= acknowledged:
        return "right"
    is_told = any("damaged" in str(warning.message) for warning in caught)
    return "fell back" if step is not None and is_told else "WRONG"


def quiet():
    logging.disable(logging.CRITICAL)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def serve(link):
    quiet()
    resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, -1))
    while True:
        function, arguments = link.recv()
        link.send(function(*arguments))


class Worker:
    """Runs functions in another process, which damaged files may crash or hang."""

    _child = None

    def __call__(self, function, *arguments):
        if self._child is None:
            self._link, theirs = PROCESSES.Pipe()
            self._child = PROCESSES.Process(target=serve, args=(theirs,), daemon=True)
            self._child.start()
            theirs.close()
        self._link.send((function, arguments))
        with contextlib.suppress(EOFError, ConnectionError):
            if self._link.poll(60):
                return self._link.recv()
        self._child.kill()
        self._child = None
        return "lost"


WORKER = Worker()


def try_saves(name, folder, *steps):
    """Returns the steps that were acknowledged."""
    done = []
    with contextlib.suppress(Exception):
        for step in steps:
            TOOLS[name].save(folder, step)
            done.append(step)
    return done


def afresh(name, folder):
    for child in folder.iterdir():
        shutil.rmtree(child) if child.is_dir() else child.unlink()
    assert WORKER(try_saves, name, folder, 1, 2) == [1, 2]


def save_forever(name, folder, first, link):
    quiet()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for step in itertools.count(first):
        TOOLS[name].save(folder, step)
        link.send(step)


def signals(name, folder, number, times):
    """Signals a saving child `times` times. The folder is reset only after a bad outcome."""
    rng, step = random.Random(0), 2
    afresh(name, folder)
    for _ in range(times):
        ours, theirs = PROCESSES.Pipe(duplex=False)
        child = PROCESSES.Process(target=save_forever, args=(name, folder, step + 2, theirs))
        child.start()
        theirs.close()
        started = ours.recv() and time.monotonic()
        step = ours.recv()
        time.sleep(rng.uniform(0, 2 * (time.monotonic() - started)))
        os.kill(child.pid, number)
        child.join(20)
        child.kill()
        child.join()
        with contextlib.suppress(EOFError, OSError):
            while True:
                step = ours.recv()
        yield (found := WORKER(outcome, name, folder, step))
        if found != "right":
            afresh(name, folder)


def damage(name, folder, changes):
    """Tries each change. `changes(files)` yields a file and its new bytes, or None to delete it."""
    afresh(name, folder)
    files = {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}
    for path, data in changes({path: data for path, data in files.items() if data}):
        path.unlink() if data is None else path.write_bytes(data)
        yield WORKER(outcome, name, folder, 2)
        path.write_bytes(files[path])


def flips(files):
    rng = random.Random(0)
    for path in itertools.islice(itertools.cycle(files), FLIPS.value):
        data = bytearray(files[path])
        data[rng.randrange(len(data))] ^= rng.randrange(1, 256)
        yield path, data


def cuts(files):
    for path, data in files.items():
        yield from ((path, new) for new in (data[: len(data) // 2], b"", None))


def small_disk(name, folder, is_read_only):
    """Saves to a disk that has room for only part of the save, or that has become read-only."""
    for room in [0] if is_read_only else range(0, 700_000, 70_000):
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder], check=True)
        try:
            afresh(name, folder)
            if is_read_only:
                subprocess.run(["mount", "-o", "remount,bind,ro", folder], check=True)
            else:
                (folder / "other.log").write_bytes(bytes(shutil.disk_usage(folder).free - room))
            done = WORKER(try_saves, name, folder, 3)
            yield WORKER(outcome, name, folder, 3 if done == [3] else 2)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


def main(argv):
    namespace = ["unshare", "--map-root-user", "--mount"]
    if not MOUNTS.value and shutil.which("unshare") and not subprocess.call([*namespace, "true"]):
        return subprocess.call([*namespace, sys.executable, *sys.argv, "--mounts"])
    faults = {
        "SIGKILL": (signals, signal.SIGKILL, KILLS.value),
        "Ctrl-C": (signals, signal.SIGINT, max(1, KILLS.value // 10)),
        "A flipped byte": (damage, flips),
        "Each file cut, emptied or deleted": (damage, cuts),
    }
    if MOUNTS.value:
        faults |= {"A full disk": (small_disk, False), "A read-only folder": (small_disk, True)}
    else:
        print("No full or read-only disk is tried: this needs `unshare` and user namespaces.")
    names = [name for name in TOOLS if re.search(ONLY.value, name)]
    print(f"| Fault | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    is_sound = True
    for fault, (trials, *arguments) in faults.items():
        cells = []
        for name in names:
            with tempfile.TemporaryDirectory(prefix="faults-") as folder:
                counts = collections.Counter(trials(name, Path(folder), *arguments))
            cells.append(", ".join(f"{n:,} {what}" for what, n in counts.most_common()))
            allowed = {"right", "fell back"} if trials is damage else {"right"}
            is_sound &= not name.startswith("jaxckpt") or set(counts) <= allowed
        print(f"| {fault} | {' | '.join(cells)} |", flush=True)
    return int(not is_sound)


if __name__ == "__main__":
    app.run(main)
