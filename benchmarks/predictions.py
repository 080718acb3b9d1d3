"""Measures the time and memory of storing predictions, against concatenating and pickling.

Each measurement runs in a process of its own, after a tiny one of the same kind has loaded the
libraries. Every write is synced, and every read is from a warm cache.
"""

import collections
import json
import os
import pickle
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from absl import app, flags
from measure import extra_peak_bytes, print_table, spread

import jaxckpt

ROUNDS = flags.DEFINE_integer("rounds", 3, "How many times each contestant runs.")
FOLDER = flags.DEFINE_string("folder", ".", "A folder on the disk to measure.")
ROWS = flags.DEFINE_multi_integer("rows", [100_000, 1_000_000], "The sizes to measure.")
TASK = flags.DEFINE_string("task", None, "Measure this one in --folder, in this process.")

LOGITS = np.random.default_rng(0).standard_normal((1000, 1000), np.float32)


def batches(rows: int):
    for start in range(0, rows, len(LOGITS)):
        ids = np.arange(start, start + len(LOGITS))
        yield {"logits": LOGITS + np.float32(start), "labels": ids % 1000, "ids": ids}


def write_store(folder: Path, rows: int) -> None:
    jaxckpt.predict(dict, batches(rows), jaxckpt.PredictionWriter(folder, "store"))


def write_pickle(folder: Path, rows: int) -> None:
    kept = list(batches(rows))
    with open(folder / "plain.pkl", "wb") as file:
        pickle.dump({n: np.concatenate([b[n] for b in kept]) for n in kept[0]}, file, protocol=5)
        file.flush()
        os.fsync(file.fileno())


def read_some(folder: Path, rows: int) -> None:
    start = rows // 2000 * 1000
    found = jaxckpt.PredictionReader(folder, "store")["logits"][start : start + 1000]
    assert found[0, 0] == LOGITS[0, 0] + np.float32(start)


def unpickle(folder: Path, rows: int) -> None:
    with open(folder / "plain.pkl", "rb") as file:
        assert len(pickle.load(file)["logits"]) == rows


def read_batches(folder: Path, rows: int) -> None:
    reader = jaxckpt.PredictionReader(folder, "store")
    assert sum(len(batch["logits"]) for batch in reader.batches(4096)) == rows


WRITES, READS = [write_store, write_pickle], [read_some, unpickle, read_batches]


def measure_here(task, folder: Path, rows: int) -> None:
    with tempfile.TemporaryDirectory() as small:
        for warm_up in (*WRITES, task):
            warm_up(Path(small), 1000)
    for file in (
        folder.rglob("*.arrow" if task is not unpickle else "*.pkl") if task in READS else ()
    ):
        with open(file, "rb") as stream:
            while stream.read(1 << 20):
                pass
    seconds = []

    def run() -> None:
        start = time.perf_counter()
        task(folder, rows)
        seconds.append(time.perf_counter() - start)

    peak = extra_peak_bytes(run)
    print(json.dumps([seconds[0], peak]))


def main(argv: list[str]) -> None:
    if TASK.value:
        measure_here(globals()[TASK.value], Path(FOLDER.value), ROWS.value[0])
        return
    found = collections.defaultdict(list)
    for rows in ROWS.value:
        for seed in range(ROUNDS.value):
            order = random.Random(seed)
            with tempfile.TemporaryDirectory(prefix="benchmark-", dir=FOLDER.value) as folder:
                for task in order.sample(WRITES, len(WRITES)) + order.sample(READS, len(READS)):
                    options = [f"--task={task.__name__}", f"--folder={folder}", f"--rows={rows}"]
                    output = subprocess.check_output([sys.executable, __file__, *options, "-v=-1"])
                    found[task, rows].append(json.loads(output))

    def median(task, rows: int) -> float:
        return statistics.median(seconds for seconds, _ in found[task, rows])

    table = [
        [
            f"{rows:,}",
            task.__name__,
            spread([s for s, _ in runs]),
            f"{max(p for _, p in runs) >> 20}",
        ]
        for rows in ROWS.value
        for task in (*WRITES, *READS)
        for runs in [found[task, rows]]
    ]
    print_table(["rows", "task", "seconds (range)", "extra peak MiB"], table)
    ratios = [
        [
            f"{rows:,}",
            f"{median(write_pickle, rows) / median(write_store, rows):.2f}",
            f"{median(unpickle, min(ROWS.value)) / median(read_some, rows):.1f}",
        ]
        for rows in ROWS.value
    ]
    print_table(
        ["rows", "write: times faster", "1,000 rows: times faster than the least pickle"], ratios
    )


if __name__ == "__main__":
    app.run(main)
