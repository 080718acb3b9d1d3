"""Times jaxckpt against Orbax, safetensors, plain pickle and a raw write, in one run.

Every save is synced to disk, and every restore ends in JAX arrays. The contestants take turns, in
an order that changes each round, and the tables give medians. It needs Linux.
"""

import collections
import contextlib
import functools
import gc
import itertools
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import chart
import jax
import numpy as np
from absl import app, flags, logging
from contestants import STATES, Jaxckpt, Orbax, Pickle, RawWrite, Safetensors, random_state
from measure import bytes_read, evict, extra_peak_bytes, print_table, spread, timed

import jaxckpt

ROUNDS = flags.DEFINE_integer("rounds", 5, "How many times each contestant runs.")
FOLDER = flags.DEFINE_string("folder", ".", "A folder on the disk to measure.")
CHART = flags.DEFINE_string("chart", None, "Draw the medians into this file.")
MEMORY = flags.DEFINE_enum("memory", None, ["save", "restore"], "Measure this, in this process.")

OPERATIONS = ("save", "cold restore", "warm restore", "pause")


@contextlib.contextmanager
def empty_folder(parent: Path):
    (path := parent / "run").mkdir()
    yield path
    shutil.rmtree(path)
    # The next contestant must not pay for this one's deletions.
    os.sync()
    gc.collect()
    time.sleep(0.5)


def race(state: str, folder: Path) -> dict[tuple[str, str], float]:
    """Returns the median seconds of each contestant at each operation."""
    tree, seconds = random_state(state), collections.defaultdict(list)
    contestants = {
        "jaxckpt": Jaxckpt("pickle"),
        "jaxckpt, Orbax backend": Jaxckpt("orbax"),
        "Orbax": Orbax(),
        "safetensors": Safetensors(),
        "pickle": Pickle(),
        "raw write": RawWrite(),
    }
    for seed in range(ROUNDS.value):
        print(f"{state}: round {seed + 1} of {ROUNDS.value}", file=sys.stderr)
        for name in random.Random(seed).sample(list(contestants), len(contestants)):
            tool = contestants[name]
            with empty_folder(folder) as path:
                seconds[name, "save"].append(timed(functools.partial(tool.save, path, tree))[0])
                evict(path)
                for operation in OPERATIONS[1:3] if hasattr(tool, "restore") else ():
                    gc.collect()
                    elapsed, restored = timed(functools.partial(tool.restore, path, tree))
                    seconds[name, operation].append(elapsed)
                    assert all(np.array_equal(restored[key], tree[key]) for key in tree), name
                    del restored
            if hasattr(tool, "start_save"):
                with empty_folder(folder) as path:
                    elapsed, wait = timed(functools.partial(tool.start_save, path, tree))
                    seconds[name, "pause"].append(elapsed)
                    wait()
    rows = [[name, *(spread(seconds.get((name, op))) for op in OPERATIONS)] for name in contestants]
    print_table([f"{state}: seconds (range)", *OPERATIONS], rows)
    return {key: statistics.median(values) for key, values in seconds.items()}


def params_only(backend: str, folder: Path) -> dict[str, float]:
    """Returns what a cold restore of a quarter of the large state costs, as a share of all."""
    leaves, costs = list(random_state("large").values()), collections.defaultdict(list)
    with empty_folder(folder) as path:
        state = jaxckpt.State(params=leaves[:16], optimizer_state=leaves[16:])
        jaxckpt.Checkpoint(path, backend=backend).save(state)
        for only in [None, ("params",)] * ROUNDS.value:
            evict(path)
            before, restore = bytes_read(), jaxckpt.Checkpoint(path).restore
            costs["time", only].append(timed(functools.partial(restore, only=only))[0])
            costs["bytes", only].append(bytes_read() - before)
            del restore
    median = {key: statistics.median(values) for key, values in costs.items()}
    return {
        "bytes read / state": median["bytes", ("params",)] / sum(leaf.nbytes for leaf in leaves),
        "time / full restore": median["time", ("params",)] / median["time", None],
    }


def import_ratio() -> float:
    """Returns the time of `import jaxckpt` over that of the `import jax` within it."""
    code = (
        "from time import perf_counter as now; a = now(); import jax; b = now(); import jaxckpt;"
        "print((now() - a) / (b - a))"
    )
    runs = [subprocess.check_output([sys.executable, "-c", code]) for _ in range(ROUNDS.value)]
    return statistics.median(map(float, runs))


def memory_share(operation: str, folder: Path) -> float:
    """Returns the extra peak memory of one operation on the large state, as a share of it."""
    tool, (leaves, shape) = Jaxckpt("pickle"), STATES["large"]
    size = leaves * np.prod(shape) * 4
    if operation == "save":
        tree = random_state("large")
        return extra_peak_bytes(lambda: tool.save(folder, tree)) / size
    jax.device_put(np.zeros(1)).block_until_ready()
    return extra_peak_bytes(lambda: tool.restore(folder, None)) / size - 1


def memory_in_new_process(operation: str, folder: Path) -> float:
    command = [sys.executable, __file__, f"--memory={operation}", f"--folder={folder}"]
    return float(subprocess.check_output(command))


def targets(large: dict, many: dict, folder: Path) -> list[list[str]]:
    rows = []

    def faster(what: str, times: dict, operation: str, peer: str, target: float) -> None:
        ratio = times[peer, operation] / times["jaxckpt", operation]
        rows.append([f"{what}: times faster than {peer}", ratio, f">= {target}", ratio >= target])

    def at_most(what: str, value: float, target: float) -> None:
        rows.append([what, value, f"<= {target}", value <= target])

    for peer in ("raw write", "safetensors"):
        faster("large save", large, "save", peer, 1)
    goals = {("large warm restore", "safetensors"): 1.5, ("large warm restore", "Orbax"): 4}
    goals["many warm restore", "Orbax"] = 12
    for (name, times), operation, peer in itertools.product(
        {"large": large, "many": many}.items(), OPERATIONS[1:3], ("safetensors", "pickle", "Orbax")
    ):
        what = f"{name} {operation}"
        faster(what, times, operation, peer, goals.get((what, peer), 1))
    at_most("large pause / full save", large["jaxckpt", "pause"] / large["jaxckpt", "save"], 0.05)
    faster("many save", many, "save", "Orbax", 20)
    faster("many pause", many, "pause", "Orbax", 10)
    for operation, most in {"save": 0.1, "restore": 0.15}.items():
        share = memory_in_new_process(operation, folder / "memory")
        at_most(f"large {operation}: extra memory / state", share, most)
    for backend in ("pickle", "orbax"):
        for what, share in params_only(backend, folder).items():
            at_most(f"a quarter, {backend}: {what}", share, 0.26 if "bytes" in what else 0.3)
    at_most("import jaxckpt / import jax", import_ratio(), 1.15)
    for name, times in (("large", large), ("many", many)):
        for operation in OPERATIONS[:3]:
            ratio = times["jaxckpt, Orbax backend", operation] / times["Orbax", operation]
            at_most(f"{name} {operation}: Orbax backend / Orbax", ratio, 1.15)
    return [[what, f"{value:.3g}", goal, "yes" if met else "NO"] for what, value, goal, met in rows]


def main(argv: list[str]) -> None:
    logging.set_verbosity(logging.ERROR)
    if MEMORY.value:
        print(memory_share(MEMORY.value, Path(FOLDER.value)))
        return
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=FOLDER.value) as name:
        folder = Path(name).resolve()
        large, many = race("large", folder), race("many", folder)
        print_table(["ratio", "measured", "target", "met"], targets(large, many, folder))
    if CHART.value:
        chart.draw({"1 GiB in 64 leaves": large, "5,000 leaves of 16 KiB": many}, CHART.value)


if __name__ == "__main__":
    app.run(main)
