"""Measures the time and memory of reading a 1 GiB PyTorch file, against `torch.load`."""

import collections
import functools
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from absl import app, flags
from measure import extra_peak_bytes, print_table, spread, timed

import jaxckpt

ROUNDS = flags.DEFINE_integer("rounds", 25, "How many times each contestant runs.")
FOLDER = flags.DEFINE_string("folder", ".", "A folder on the disk to measure.")
MEMORY = flags.DEFINE_string("memory", None, "Measure one tensor of this file, in this process.")

TENSORS, SHAPE = 64, (2048, 2048)


def race(path: Path) -> list[list[str]]:
    # Not at the top, so that the process that measures memory goes without it.
    import torch

    contestants = {
        "torch.load": torch.load,
        "jaxckpt.load": jaxckpt.load,
        "dict(read_torch)": lambda path: dict(jaxckpt.read_torch(path)),
    }
    tensors = {f"layer{index}.weight": torch.randn(SHAPE) for index in range(TENSORS)}
    torch.save(tensors, path, _use_new_zipfile_serialization=path.name == "zip")
    seconds = collections.defaultdict(list)
    for seed in range(ROUNDS.value):
        for name in random.Random(seed).sample(list(contestants), len(contestants)):
            elapsed, loaded = timed(functools.partial(contestants[name], path))
            seconds[name].append(elapsed)
            assert all(np.array_equal(loaded[key], tensors[key]) for key in tensors), name
            del loaded
    peer = statistics.median(seconds["torch.load"])
    return [
        [path.name, name, spread(seconds[name]), f"{peer / statistics.median(seconds[name]):.2f}"]
        for name in contestants
    ]


def main(argv: list[str]) -> None:
    if MEMORY.value:
        read_torch = jaxckpt.read_torch  # Its package is imported here.
        peak = extra_peak_bytes(lambda: read_torch(MEMORY.value)["layer31.weight"])
        print(f"{peak / (np.prod(SHAPE) * 4):.2f}", end="")
        return
    times, memory = [], []
    for name in ("zip", "older"):
        with tempfile.TemporaryDirectory(prefix="benchmark-", dir=FOLDER.value) as folder:
            times += race(path := Path(folder, name))
            if sys.platform == "linux":
                command = [sys.executable, __file__, f"--memory={path}"]
                memory.append([name, subprocess.check_output(command, text=True)])
    print_table(["format", "reader", "seconds (range)", "times faster than torch.load"], times)
    print_table(["format", "peak memory to open it and read one tensor / that tensor"], memory)


if __name__ == "__main__":
    app.run(main)
