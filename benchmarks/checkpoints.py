"""Times jaxckpt against Orbax, safetensors, plain pickle and a raw write, in one run.

Every save is synced to disk, and every restore ends in JAX arrays. The contestants take turns, in
an order that changes each round, and the tables give medians.
"""

import collections
import contextlib
import functools
import gc
import os
import pickle
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.flax
from absl import app, flags, logging
from measure import extra_peak_bytes, print_table, spread, sync_all, timed

import jaxckpt

ROUNDS = flags.DEFINE_integer("rounds", 5, "How many times each contestant runs.")
FOLDER = flags.DEFINE_string("folder", ".", "A folder on the disk to measure.")
MEMORY = flags.DEFINE_enum("memory", None, ["save", "restore"], "Measure this, in this process.")

STATES = {"large": (64, (2048, 2048)), "many": (5000, (64, 64))}
Tree = dict[str, jax.Array]


def random_state(name: str) -> Tree:
    leaves, shape = STATES[name]
    draw = jax.jit(lambda seed: jax.random.normal(jax.random.key(seed), shape))
    return jax.block_until_ready({f"leaf_{index}": draw(index) for index in range(leaves)})


class Jaxckpt:
    def __init__(self, backend: str) -> None:
        self.backend = backend

    def start_save(self, path: Path, tree: Tree, wait: bool = False) -> Callable[[], None]:
        ckpt = jaxckpt.Checkpoint(path, backend=self.backend)
        ckpt.save(jaxckpt.State(params=tree), wait=wait)
        return ckpt.wait

    def save(self, path: Path, tree: Tree) -> None:
        self.start_save(path, tree, wait=True)

    def restore(self, path: Path, like: Tree) -> Tree:
        ckpt = jaxckpt.Checkpoint(path)
        ckpt.state.params = like
        return ckpt.restore().params


class Orbax:
    def __init__(self) -> None:
        self.checkpointer = ocp.StandardCheckpointer()

    def start_save(self, path: Path, tree: Tree) -> Callable[[], None]:
        self.checkpointer.save(path / "state", tree)
        return self.checkpointer.wait_until_finished

    def save(self, path: Path, tree: Tree) -> None:
        self.start_save(path, tree)()
        sync_all(path)

    def restore(self, path: Path, like: Tree) -> Tree:
        return self.checkpointer.restore(path / "state", like)


class Safetensors:
    def save(self, path: Path, tree: Tree) -> None:
        safetensors.flax.save_file(dict(tree), path / "state")
        sync_all(path)

    def restore(self, path: Path, like: Tree) -> Tree:
        return safetensors.flax.load_file(path / "state")


class Pickle:
    def save(self, path: Path, tree: Tree) -> None:
        with open(path / "state", "wb") as file:
            pickle.dump(tree, file, protocol=5)
        sync_all(path)

    def restore(self, path: Path, like: Tree) -> Tree:
        with open(path / "state", "rb") as file:
            return pickle.load(file)


class RawWrite:
    def save(self, path: Path, tree: Tree) -> None:
        with open(path / "state", "wb") as file:
            for leaf in tree.values():
                file.write(np.asarray(leaf))
        sync_all(path)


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
                if hasattr(tool, "restore"):
                    elapsed, restored = timed(functools.partial(tool.restore, path, tree))
                    seconds[name, "restore"].append(elapsed)
                    assert all(np.array_equal(restored[key], tree[key]) for key in tree), name
                    del restored
            if hasattr(tool, "start_save"):
                with empty_folder(folder) as path:
                    elapsed, wait = timed(functools.partial(tool.start_save, path, tree))
                    seconds[name, "pause"].append(elapsed)
                    wait()
    operations = ("save", "restore", "pause")
    rows = [[name, *(spread(seconds.get((name, op))) for op in operations)] for name in contestants]
    print_table([f"{state}: seconds (range)", *operations], rows)
    return {key: statistics.median(values) for key, values in seconds.items()}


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


def targets(large: dict, many: dict, memory: dict[str, float]) -> list[list[str]]:
    rows = []

    def faster(what: str, times: dict, operation: str, peer: str, target: float) -> None:
        ratio = times[peer, operation] / times["jaxckpt", operation]
        rows.append([f"{what}: times faster than {peer}", ratio, f">= {target}", ratio >= target])

    def at_most(what: str, value: float, target: float) -> None:
        rows.append([what, value, f"<= {target}", value <= target])

    at_most("large save / raw write", large["jaxckpt", "save"] / large["raw write", "save"], 1.1)
    faster("large restore", large, "restore", "safetensors", 1.5)
    faster("large restore", large, "restore", "Orbax", 4)
    at_most("large pause / full save", large["jaxckpt", "pause"] / large["jaxckpt", "save"], 0.05)
    faster("many save", many, "save", "Orbax", 20)
    faster("many restore", many, "restore", "Orbax", 12)
    faster("many pause", many, "pause", "Orbax", 10)
    for operation, share in memory.items():
        at_most(
            f"large {operation}: extra memory / state", share, 0.1 if operation == "save" else 0.15
        )
    for name, times in (("large", large), ("many", many)):
        for operation in ("save", "restore"):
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
        operations = ("save", "restore") if sys.platform == "linux" else ()
        memory = {op: memory_in_new_process(op, folder / "memory") for op in operations}
    print_table(["ratio", "measured", "target", "met"], targets(large, many, memory))


if __name__ == "__main__":
    app.run(main)
