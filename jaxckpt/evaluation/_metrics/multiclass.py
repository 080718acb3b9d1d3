"""Accuracy, likelihood and calibration."""

from typing import Any

import numpy as np

from jaxckpt._errors import CheckpointError
from jaxckpt._plain_data import whole_number
from jaxckpt.evaluation._metrics.inputs import ClassifierOutputs, by_group, class_groups, mean

MEANS = ("accuracy", "top5_accuracy", "nll", "brier")
# A matrix of this many classes takes 800 MB.
_MOST_CONFUSED = 10_000


def evaluate(predictions: Any, *, groups: Any = None, bins: int = 15) -> dict[str, Any]:
    """Returns a classifier's metrics, reading its predictions a little at a time.

    Args:
        predictions: A `PredictionReader` or a dict, with `logits` and `labels`. Labels are
            integers, whole floats or one-hot.
        groups: Each class's group, as a sequence or a dict. It adds `groups`, their sorted names,
            and `group_accuracy` and so on, over the examples whose true class is in each.
        bins: How many equal ranges of confidence `ece` takes.

    Returns:
        `rows`, `accuracy`, `top5_accuracy`, `nll`, `brier`, `ece`, `class_accuracy`, `confusion`
        (true class by predicted class) and `reliability`.
    """
    if (whole_number(bins) or 0) < 1:
        raise CheckpointError(f"bins must be a positive integer, not {bins!r}.")
    scored = ClassifierOutputs(predictions)
    classes = scored.classes
    names, positions = class_groups(np.zeros(classes) if groups is None else groups, classes)
    # Sums by true class; and by group and bin: of rows, of right answers and of confidence.
    sums, binned = np.zeros((classes, 1 + len(MEANS))), np.zeros((len(names), bins, 3))
    confusion = np.zeros((classes, classes), np.int64) if classes <= _MOST_CONFUSED else None
    group_confusion = np.zeros((len(names), len(names)), np.int64)
    for log_p, labels in scored.chunks():
        rows, predicted, ones = np.arange(len(labels)), log_p.argmax(1), np.ones(len(labels))
        own, confidence = log_p[rows, labels], np.exp(log_p[rows, predicted])
        # Of equal logits the lower class ranks first, as `argmax` has it.
        is_tied_ahead = (log_p == own[:, None]) & (np.arange(classes) < labels[:, None])
        rank = np.count_nonzero((log_p > own[:, None]) | is_tied_ahead, axis=1)
        errors = np.exp(log_p, out=log_p)
        errors[rows, labels] = np.expm1(own)
        brier = np.einsum("ij,ij->i", errors, errors)
        np.add.at(sums, labels, np.stack([ones, rank == 0, rank < 5, -own, brier], 1))
        place = positions[labels], np.clip(np.ceil(confidence * bins).astype(int) - 1, 0, bins - 1)
        np.add.at(binned, place, np.stack([ones, rank == 0, confidence], 1))
        np.add.at(group_confusion, (positions[labels], positions[predicted]), 1)
        if confusion is not None:
            np.add.at(confusion, (labels, predicted), 1)
    size, right, confident = binned.sum(0).T
    result: dict[str, Any] = {
        "rows": scored.rows,
        **dict(zip(MEANS, (sums[:, 1:].sum(0) / scored.rows).tolist(), strict=True)),
        "ece": float(np.abs(right - confident).sum() / scored.rows),
        "class_accuracy": mean(sums[:, 1], sums[:, 0]),
        "confusion": confusion,
        "reliability": {
            "rows": size.astype(np.int64),
            "accuracy": mean(right, size),
            "confidence": mean(confident, size),
        },
    }
    if groups is not None:
        group_rows, *totals = by_group(sums, positions).T
        result |= {"groups": names, "group_rows": group_rows.astype(np.int64)}
        result |= {f"group_{n}": mean(t, group_rows) for n, t in zip(MEANS, totals, strict=True)}
        result["group_ece"] = mean(np.abs(binned[..., 1] - binned[..., 2]).sum(1), group_rows)
        result["group_confusion"] = group_confusion
    return result
