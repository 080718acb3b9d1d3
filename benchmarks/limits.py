"""Looks for leaks over 10,000 saves, and for costs that grow faster than the job.

It needs 12 GiB of free memory and disk. `--only` picks from leaks, leaves, bytes and kept.
"""

import functools
import gc
import os
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
from absl import app, flags, logging
from contestants import Pickle
from measure import evict, print_table, status, timed

import jaxckpt

FOLDER = flags.DEFINE_string("folder", ".", "A folder on the disk to measure.")
ONLY = flags.DEFINE_list("only", ["leaks", "leaves", "bytes", "kept"], "What to measure.")
BACKENDS = flags.DEFINE_list("backends", ["pickle", "orbax", "plain pickle"], "What to run.")
ROUNDS = flags.DEFINE_integer("rounds", 3, "How many times each size is saved and restored.")
GIB = 1 << 30


def holdings() -> list[float]:
    gc.collect()
    return [status("VmRSS") / 2**20, *(len(os.listdir(f"/proc/self/{n}")) for n in ("task", "fd"))]


def leaks(folder: Path, backend: str) -> list[list[str]]:
    ckpt, marks = jaxckpt.Checkpoint(folder, backend=backend), []
    for step in range(1, 10_001):
        ckpt.save(
            jaxckpt.State([np.full(100, step) for _ in range(10)], step=step), wait=step % 2 == 0
        )
        if step in (1000, 10_000):
            marks.append(holdings())
    names = ("resident MiB", "threads", "descriptors")
    return [
        [f"{name} after 1,000 and 10,000 saves", f"{early:.0f}", f"{late:.0f}", ""]
        for name, early, late in zip(names, *marks, strict=True)
    ]


def once(folder: Path, backend: str, leaves: int, size: int) -> tuple[float, float]:
    """Returns the seconds of a save and of a cold restore. The saved tree is dropped in between."""
    noise = np.random.default_rng(0).integers(0, 256, min(size, 1 << 20), np.uint8)
    tree = [np.resize(noise, size) for _ in range(leaves)]
    (path := folder / "tree").mkdir()
    write, read = functools.partial(jaxckpt.save, backend=backend), jaxckpt.load
    if backend == "plain pickle":
        write, read = Pickle().save, functools.partial(Pickle().restore, like=None)
    save = timed(functools.partial(write, path, tree))[0]
    del tree
    evict(path)
    restore, tree = timed(functools.partial(read, path))
    assert len(tree) == leaves and all(np.array_equal(x[-noise.size :], noise) for x in tree)
    shutil.rmtree(path)
    os.sync()
    return save, restore


def round_trip(folder: Path, backend: str, leaves: int, size: int) -> list[float]:
    rounds = [once(folder, backend, leaves, size) for _ in range(ROUNDS.value)]
    return [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]


def growth(what: str, factor: float, small: list[float], large: list[float]) -> list[list[str]]:
    return [
        [f"{name}: seconds {what}", f"{a:.3g}", f"{b:.3g}", f"{b / a / factor:.2f}"]
        for name, a, b in zip(("save", "restore"), small, large, strict=True)
    ]


def leaves(folder: Path, backend: str) -> list[list[str]]:
    once(folder, backend, 10, 1024)
    few, many = (round_trip(folder, backend, n, 1024) for n in (5000, 50_000))
    rows = growth("at 5,000 and 50,000 leaves", 10, few, many)
    if backend == "pickle":
        most = round_trip(folder, backend, 200_000, 1024)
        rows += growth("at 50,000 and 200,000 leaves", 4, many, most)
    return rows


def nbytes(folder: Path, backend: str) -> list[list[str]]:
    one, ten = (round_trip(folder, backend, 16 * n, GIB // 16) for n in (1, 10))
    huge = round_trip(folder, backend, 1, 5 * GIB)
    return growth("at 1 and 10 GiB", 10, one, ten) + growth(
        "at 1 GiB and one leaf of 5", 5, one, huge
    )


def kept(folder: Path, backend: str) -> list[list[str]]:
    ckpt, marks = jaxckpt.Checkpoint(folder, backend=backend, keep=jaxckpt.Keep(last=None)), []
    saves = []
    for step in range(1, 10_001):
        saves.append(timed(functools.partial(ckpt.save, jaxckpt.State(np.ones(9), step=step)))[0])
        if step in (1000, 10_000):
            restores = [timed(jaxckpt.Checkpoint(folder).restore)[0] for _ in range(9)]
            marks.append([statistics.median(saves[-50:]), statistics.median(restores)])
    return growth("with 1,000 and 10,000 kept", 10, *marks)


def main(argv: list[str]) -> None:
    logging.set_verbosity(logging.ERROR)
    measures = {"leaks": leaks, "leaves": leaves, "bytes": nbytes, "kept": kept}
    for backend in BACKENDS.value:
        rows = []
        # Many saves cost the same on either backend. Plain pickle shows the machine's own growth.
        left_out = {"orbax": ["kept"], "plain pickle": ["kept", "leaks", "leaves"]}.get(backend, [])
        for name in [name for name in ONLY.value if name not in left_out]:
            with tempfile.TemporaryDirectory(prefix="benchmark-", dir=FOLDER.value) as folder:
                rows += measures[name](Path(folder), backend)
        print_table([backend, "small", "large", "time's growth / the job's"], rows)


if __name__ == "__main__":
    app.run(main)
