"""The metrics of a classifier with one true class per example."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxckpt._errors import CheckpointError
from jaxckpt._plain_data import whole_number
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._metrics.groups import ClassGroups, Groups, mean_or_nan
from jaxckpt.evaluation._metrics.inputs import ClassifierChunk, ClassifierOutputs, Predictions

# A confusion matrix of this many classes takes 800 MB.
MAX_CONFUSION_CLASSES = 10_000


def _brier(chunk: ClassifierChunk) -> HostArray:
    errors = np.exp(chunk.log_probs)
    errors[np.arange(len(errors)), chunk.labels] = np.expm1(chunk.true_log_prob)
    return np.asarray(np.einsum("ij,ij->i", errors, errors))


ROW_METRICS: dict[str, Callable[[ClassifierChunk], HostArray]] = {
    "accuracy": lambda chunk: chunk.true_rank == 0,
    "top5_accuracy": lambda chunk: chunk.true_rank < 5,
    "nll": lambda chunk: -chunk.true_log_prob,
    "brier": _brier,
}
"""The metrics that are a mean over examples. Each function returns one value per row.

An entry here appears in `evaluate`, as `<name>` and `group_<name>`, in `compare`, and in
`jaxckpt eval`. The functions share the chunk, and so must not modify it.
"""


def evaluate(
    predictions: Predictions, *, groups: Groups | None = None, bins: int = 15
) -> dict[str, Any]:
    """Computes a classifier's accuracy, likelihood and calibration.

    The predictions are read one chunk at a time, so they need not fit in memory.

    Args:
        predictions: A `PredictionReader` or a dict, with the columns `logits` and `labels`. Labels
            are integers, whole floats or one-hot rows.
        groups: The group of each class, as a sequence or as a dict keyed by class.
        bins: The number of equal-width confidence bins for `ece` and `reliability`.

    Returns:
        A dict with the scalars `rows`, `accuracy`, `top5_accuracy`, `nll`, `brier` and `ece`; the
        arrays `class_accuracy` and `confusion` (true class by predicted class); and `reliability`,
        a dict with the `rows`, `accuracy` and `confidence` of each bin.

        With `groups`, it also has `groups` (their sorted names), `group_confusion`, and
        `group_<name>` for each scalar, over the examples whose true class is in each group.

    Raises:
        CheckpointError: If a logit is not finite or a label is not a class. It lists the rows.

    Example:
        >>> logits = np.array([[2.0, 0.0], [0.0, 1.0], [1.0, 0.0], [0.0, 3.0]])
        >>> metrics = jaxckpt.evaluate({"logits": logits, "labels": [0, 1, 1, 1]})
        >>> metrics["accuracy"], metrics["confusion"].tolist()
        (0.75, [[1, 0], [1, 2]])
    """
    if (whole_number(bins) or 0) < 1:
        raise CheckpointError(f"bins must be a positive integer, not {bins!r}.")
    outputs = ClassifierOutputs(predictions)
    totals = _RunningTotals(ClassGroups.of(groups, outputs.classes), bins)
    for chunk in outputs.chunks():
        totals.add(chunk)
    return totals.metrics() | ({} if groups is None else totals.group_metrics())


class _RunningTotals:
    """The sums over all rows so far, from which every metric follows."""

    def __init__(self, groups: ClassGroups, bins: int) -> None:
        classes, group_count = len(groups.of_class), len(groups.names)
        self._groups, self._bins = groups, bins
        self._class_rows = np.zeros(classes, np.int64)
        self._class_sums = np.zeros((classes, len(ROW_METRICS)))
        # For each group and confidence bin: the rows, the correct rows and the summed confidence.
        self._bin_sums = np.zeros((group_count, bins, 3))
        has_confusion = classes <= MAX_CONFUSION_CLASSES
        self._confusion = np.zeros((classes, classes), np.int64) if has_confusion else None
        self._group_confusion = np.zeros((group_count, group_count), np.int64)

    def add(self, chunk: ClassifierChunk) -> None:
        labels, predicted = chunk.labels, chunk.log_probs.argmax(1)
        true_groups = self._groups.of_class[labels]
        np.add.at(self._class_rows, labels, 1)
        np.add.at(self._class_sums, labels, np.stack([f(chunk) for f in ROW_METRICS.values()], 1))

        confidence = np.exp(chunk.log_probs[np.arange(len(labels)), predicted])
        bin_index = np.clip(np.ceil(confidence * self._bins).astype(int) - 1, 0, self._bins - 1)
        terms = np.stack([np.ones(len(labels)), predicted == labels, confidence], 1)
        np.add.at(self._bin_sums, (true_groups, bin_index), terms)

        np.add.at(self._group_confusion, (true_groups, self._groups.of_class[predicted]), 1)
        if self._confusion is not None:
            np.add.at(self._confusion, (labels, predicted), 1)

    def metrics(self) -> dict[str, Any]:
        rows = int(self._class_rows.sum())
        class_sums = dict(zip(ROW_METRICS, self._class_sums.T, strict=True))
        bin_rows, correct, confidence = self._bin_sums.sum(0).T
        return {
            "rows": rows,
            **dict(zip(ROW_METRICS, (self._class_sums.sum(0) / rows).tolist(), strict=True)),
            "ece": float(np.abs(correct - confidence).sum() / rows),
            "class_accuracy": mean_or_nan(class_sums["accuracy"], self._class_rows),
            "confusion": self._confusion,
            "reliability": {
                "rows": bin_rows.astype(np.int64),
                "accuracy": mean_or_nan(correct, bin_rows),
                "confidence": mean_or_nan(confidence, bin_rows),
            },
        }

    def group_metrics(self) -> dict[str, Any]:
        rows = self._groups.sum(self._class_rows)
        sums = dict(zip(ROW_METRICS, self._groups.sum(self._class_sums).T, strict=True))
        sums["ece"] = np.abs(self._bin_sums[..., 1] - self._bin_sums[..., 2]).sum(1)
        return {
            "groups": self._groups.names,
            "group_rows": rows,
            **{f"group_{name}": mean_or_nan(total, rows) for name, total in sums.items()},
            "group_confusion": self._group_confusion,
        }
