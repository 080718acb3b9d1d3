"""Measures the time and memory of `evaluate`, against a hand-written jitted loop and torchmetrics.

Each measurement runs in a process of its own. A run on a small table comes first, so that loading
libraries and compiling do not count. Every read is from a warm cache.
"""

import collections
import functools
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from measure import extra_peak_bytes, print_table, spread, timed

import jaxckpt

ROUNDS = flags.DEFINE_integer("rounds", 5, "How many times each contestant runs.")
FOLDER = flags.DEFINE_string("folder", ".", "A folder on the disk to measure.")
ROWS = flags.DEFINE_integer("rows", 100_000, "The rows of 1,000 logits that are timed.")
MEMORY_ROWS = flags.DEFINE_integer("memory_rows", 1_000_000, "The rows for memory, or 0 for none.")
RUN = flags.DEFINE_list("run", None, "Measure this contestant and task in --folder, here.")

BATCH, BINS = 1000, 15
SCORE_SHAPES = {
    "multiclass": (1000,),
    "binary": (),
    "multilabel": (20,),
    "regression": (16,),
    "segmentation": (8, 8, 8),
    "tokens": (16, 32),
}


def write(folder: Path, task: str, rows: int) -> None:
    rng, shape = np.random.default_rng(0), (BATCH, *SCORE_SHAPES[task])
    for name, size in (("small", 2 * BATCH), ("large", rows)):
        with jaxckpt.PredictionWriter(folder, name) as writer:
            for _ in range(size // BATCH):
                scores = rng.standard_normal(shape, np.float32)
                if task == "regression":
                    labels = scores + rng.standard_normal(shape, np.float32)
                elif task in ("binary", "multilabel"):
                    labels = scores + rng.standard_normal(shape) > 0
                else:
                    labels = rng.integers(shape[-1], size=shape[:-1])
                    np.put_along_axis(
                        scores, labels[..., None], rng.normal(4, 2, (*shape[:-1], 1)), -1
                    )
                site = rng.integers(10, size=BATCH)
                writer.append({"logits": scores, "labels": labels, "site": site})


def evaluate(reader, task: str) -> dict:
    return jaxckpt.evaluate(reader, task=task)


def by_and_interval(reader, task: str) -> dict:
    return jaxckpt.evaluate(reader, task=task, by="site", interval=0.95)


def reading_alone(reader, task: str) -> dict:
    collections.deque(reader.batches(BATCH, ["logits", "labels"]), maxlen=0)
    return {}


def batch_sums(xp, logits, labels):
    shifted = logits - logits.max(1, keepdims=True)
    log_probs = shifted - xp.log(xp.exp(shifted).sum(1, keepdims=True))
    probs, true = xp.exp(log_probs), xp.take_along_axis(log_probs, labels[:, None], 1)
    rank, confidence = (log_probs > true).sum(1), probs.max(1)
    brier = (probs**2).sum(1) - 2 * xp.exp(true[:, 0]) + 1
    sums = xp.stack([(rank == 0).sum(), (rank < 5).sum(), -true.sum(), brier.sum()])
    in_bin = (xp.ceil(confidence * BINS) - 1)[:, None] == xp.arange(BINS)
    return sums, ((rank == 0) - confidence) @ in_bin


def loop(step, reader) -> dict:
    parts = [step(**batch) for batch in reader.batches(BATCH, ["logits", "labels"])]
    sums, gaps = (np.sum(part, 0, np.float64) / len(reader) for part in zip(*parts, strict=True))
    names = ("accuracy", "top5_accuracy", "nll", "brier")
    return dict(zip(names, sums, strict=True)) | {"ece": np.abs(gaps).sum()}


JITTED_SUMS = jax.jit(functools.partial(batch_sums, jnp))


def jitted_loop(reader, task: str) -> dict:
    return loop(JITTED_SUMS, reader)


def float64_loop(reader, task: str) -> dict:
    return loop(lambda logits, labels: batch_sums(np, logits.astype(np.float64), labels), reader)


def torchmetrics(reader, task: str) -> dict:
    import torch
    from torchmetrics import MetricCollection, classification

    classes = reader["logits"].shape[1]
    metrics = {
        "accuracy": classification.MulticlassAccuracy(classes, average="micro"),
        "top5_accuracy": classification.MulticlassAccuracy(classes, top_k=5, average="micro"),
        "macro_f1": classification.MulticlassF1Score(classes),
        "ece": classification.MulticlassCalibrationError(classes, BINS),
    }
    collection, loss = MetricCollection(metrics), 0.0
    for batch in reader.batches(BATCH, ["logits", "labels"]):
        logits, labels = map(torch.from_numpy, batch.values())
        collection.update(logits, labels)
        loss += torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
    return collection.compute() | {"nll": loss / len(reader)}


def measure_here(contestant, task: str, folder: str) -> None:
    contestant(jaxckpt.PredictionReader(folder, "small"), task)
    reader, found = jaxckpt.PredictionReader(folder, "large"), []
    peak = extra_peak_bytes(lambda: found.extend(timed(lambda: contestant(reader, task))))
    scalars = {name: float(value) for name, value in found[1].items() if np.isscalar(value)}
    print(json.dumps([found[0], peak >> 20, scalars]))


def measured(contestant, task: str, folder: str) -> list:
    options = [f"--run={contestant.__name__},{task}", f"--folder={folder}", "-v=-1"]
    return json.loads(subprocess.check_output([sys.executable, __file__, *options]))


def print_speed() -> None:
    contestants = [evaluate, by_and_interval, jitted_loop, torchmetrics, reading_alone]
    found = collections.defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=FOLDER.value) as folder:
        write(Path(folder), "multiclass", ROWS.value)
        exact = measured(float64_loop, "multiclass", folder)[2]
        for seed in range(ROUNDS.value):
            for contestant in random.Random(seed).sample(contestants, len(contestants)):
                found[contestant].append(measured(contestant, "multiclass", folder))
    seconds = {each: [run[0] for run in found[each]] for each in contestants}
    base = statistics.median(seconds[jitted_loop])
    rows = [
        [each.__name__, spread(seconds[each]), f"{statistics.median(seconds[each]) / base:.2f}"]
        for each in contestants
    ]
    print_table(["contestant", "seconds (range)", "times the jitted loop"], rows)
    error = max(abs(found[evaluate][0][2][name] - value) for name, value in exact.items())
    print(f"evaluate differs from float64 by at most {error:.1e}.\n")


def print_memory() -> None:
    rows = []
    for task, shape in SCORE_SHAPES.items():
        with tempfile.TemporaryDirectory(prefix="benchmark-", dir=FOLDER.value) as folder:
            write(Path(folder), task, MEMORY_ROWS.value)
            measured(reading_alone, task, folder)
            runs = [measured(each, task, folder) for each in (evaluate, by_and_interval)]
        rows.append([task, str(list(shape)), *(f"{run[i]:.3g}" for run in runs for i in (0, 1))])
    print_table(["task", "scores", "seconds", "MiB", "by and interval: seconds", "MiB"], rows)


def main(argv: list[str]) -> None:
    if RUN.value:
        measure_here(globals()[RUN.value[0]], RUN.value[1], FOLDER.value)
        return
    if ROWS.value:
        print_speed()
    if MEMORY_ROWS.value:
        print_memory()


if __name__ == "__main__":
    app.run(main)
