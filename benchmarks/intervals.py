"""Measures by simulation how often intervals hold the true value, and how often `paired` errs.

Each example has a difficulty. In the clustered setting, half of its variance is shared within a
cluster, and the clusters differ in size. A metric's true value is its value on a huge sample.
"""

import collections

import numpy as np
from absl import app, flags
from measure import print_table

import jaxckpt

TASKS = ("multiclass", "binary", "multilabel", "regression", "segmentation", "tokens")
LABEL_SHAPES = {"multilabel": (4,), "segmentation": (3, 4), "tokens": (8,)}
CLASSES, ROWS_PER_CLUSTER = 8, 10


def examples(task: str, rows: int, clustered: bool, rng: np.random.Generator):
    """Returns the predictions of two models that are equally good, for the same examples."""
    cluster = rng.integers(rows // ROWS_PER_CLUSTER, size=rows) if clustered else np.arange(rows)
    shape = (rows, *LABEL_SHAPES.get(task, ()))

    def by_row() -> np.ndarray:
        values = (rng.standard_normal(rows)[cluster] + rng.standard_normal(rows)) / np.sqrt(2)
        return values.reshape(rows, *[1] * (len(shape) - 1))

    difficulty = by_row()
    if task == "regression":
        labels = 2 * difficulty
    elif task in ("binary", "multilabel"):
        labels = (rng.random(shape) < 0.3).astype(int)
    else:
        labels = rng.choice(CLASSES, shape, p=np.arange(4, 4 + CLASSES) / 60)

    def scores() -> dict[str, np.ndarray]:
        skill = 1.5 - 0.7 * difficulty + 0.7 * by_row()
        if task == "regression":
            return {"predictions": labels + (skill - 1.5) + 0.5 * rng.standard_normal(shape)}
        if task in ("binary", "multilabel"):
            return {"logits": 2 * (skill * (labels - 0.5) + rng.standard_normal(shape))}
        noise = rng.standard_normal((*shape, CLASSES))
        return {"logits": 2 * (skill[..., None] * np.eye(CLASSES)[labels] + noise)}

    shared = {"labels": labels, "cluster": cluster}
    if task == "tokens":
        shared["mask"] = np.arange(shape[1]) < rng.integers(1, shape[1] + 1, (rows, 1))
    return shared | scores(), shared | scores()


def true_values(task: str, rows: int) -> dict[str, float]:
    sample = examples(task, rows, False, np.random.default_rng(1))[0]
    return jaxckpt.evaluate(sample, task=task)


def coverage(task: str, rows: int, clustered: bool, truth: dict[str, float], trials: int):
    """Returns, for each metric, the share of 95% intervals that hold its true value."""
    rng, held = np.random.default_rng(2), collections.Counter()
    cluster = "cluster" if clustered else None
    for _ in range(trials):
        table = examples(task, rows, clustered, rng)[0]
        result = jaxckpt.evaluate(table, task=task, interval=0.95, cluster=cluster)
        for name, (low, high) in result["intervals"].items():
            held[name] += low <= truth[name] <= high
    return {name: count / trials for name, count in held.items()}


def rejections(task: str, rows: int, clustered: bool, metric: str | None, trials: int) -> float:
    """Returns the share of p-values below 0.05, for two models that are equally good."""
    rng = np.random.default_rng(3)
    options = {"task": task, "metric": metric, "cluster": "cluster" if clustered else None}
    pairs = (examples(task, rows, clustered, rng) for _ in range(trials))
    return float(np.mean([jaxckpt.paired(*pair, **options)["p_value"] < 0.05 for pair in pairs]))


def main(argv: list[str]) -> None:
    rows, trials, table = flags.FLAGS.rows, flags.FLAGS.trials, []
    for task in flags.FLAGS.task:
        truth = true_values(task, 4_000_000 // np.prod(LABEL_SHAPES.get(task, 1)))
        held = [coverage(task, rows, clustered, truth, trials) for clustered in (False, True)]
        for name in held[0]:
            shares = [found[name] for found in held]
            if flags.FLAGS.paired:
                shares += [rejections(task, rows, c, name, trials) for c in (False, True)]
            table.append([task, name, *(f"{share:.1%}" for share in shares)])
    header = ["task", "metric", "covers", "covers, clustered", "rejects", "rejects, clustered"]
    print_table(header[: len(table[0])], table)


if __name__ == "__main__":
    flags.DEFINE_integer("rows", 1000, "The examples in each sample.")
    flags.DEFINE_integer("trials", 2000, "How many samples are drawn.")
    flags.DEFINE_multi_enum("task", list(TASKS), TASKS, "The tasks to simulate.")
    flags.DEFINE_bool("paired", True, "Whether to simulate paired comparisons too.")
    app.run(main)
