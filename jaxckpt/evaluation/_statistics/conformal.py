"""Split conformal prediction: sets of classes that hold the true one with a chosen probability."""

import dataclasses
import math
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxckpt._errors import CheckpointError, MismatchError, choices, warn
from jaxckpt._plain_data import whole_number
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._metrics.inputs import ClassifierOutputs, by_group, class_groups, mean

_METHODS = ("threshold", "aps", "raps")


def conformal(
    val: Any,
    test: Any,
    *,
    alpha: float = 0.1,
    method: str = "threshold",
    groups: Any = None,
    trials: int | None = None,
    seed: int = 0,
    penalty: float = 0.01,
    free_classes: int = 5,
) -> dict[str, Any]:
    """Calibrates prediction sets on `val`, and measures them on `test`.

    Args:
        val, test: What `evaluate` takes.
        alpha: The share of examples whose set may lack the true class.
        method: `"threshold"` keeps each class over one probability. `"aps"` keeps the likeliest up
            to a total probability. `"raps"` also charges `penalty` for each past `free_classes`.
        groups: Each class's group, as for `evaluate`.
        trials: How often to pool the two and split them anew, in their sizes. The results are then
            means, each with a `_std` beside it.
        seed: For the splits, and for the draw that decides the last class of `aps` and `raps`.

    Returns:
        `coverage` and `size`; `class_coverage` and `class_size`, by true class; the same for
        `group_`; and `size_shares`, the share of sets that have each size from 0 up.
    """
    if not (isinstance(alpha, numbers.Real) and 0 < alpha < 1):
        raise CheckpointError(f"alpha must lie between 0 and 1, not {alpha!r}.")
    if method not in _METHODS:
        raise CheckpointError(f"There is no method {method!r}. {choices(method, _METHODS)}")
    if trials is not None and (whole_number(trials) or 0) < 1:
        raise CheckpointError(f"trials must be a positive integer, not {trials!r}.")
    parts = [
        ClassifierOutputs(val, "The val predictions"),
        ClassifierOutputs(test, "The test predictions"),
    ]
    size, total, classes = parts[0].rows, parts[0].rows + parts[1].rows, parts[0].classes
    if classes != parts[1].classes:
        raise MismatchError(f"val has {classes} classes, and test has {parts[1].classes}.")
    names, positions = class_groups(np.zeros(classes) if groups is None else groups, classes)
    # Rounded first, since 0.9 * 10 is a little over 9.
    rank = math.ceil(round((size + 1) * (1 - alpha), 9))
    if rank > size:
        needed = math.ceil(round(1 / alpha - 1, 9))
        warn(f"alpha={alpha} needs {needed} val rows. With {size}, each set holds every class.")
    rng = np.random.default_rng(seed)
    scoring = _ConformalScorer(
        method, penalty * (method == "raps"), free_classes, rng.random(total)
    )
    own = np.concatenate(
        [
            scores[np.arange(len(y)), y]
            for _, scores, y in scoring.over(parts if trials else parts[:1])
        ]
    )
    splits = []
    for _ in range(trials or 1):
        is_test = (rng.permutation(total) if trials else np.arange(total)) >= size
        calibration = np.append(own[~is_test[: len(own)]], np.inf)
        splits.append((np.partition(calibration, rank - 1)[rank - 1], np.packbits(is_test)))
    chunks = scoring.over(parts) if trials else scoring.over(parts[1:], size)
    sums, sizes = _measure(chunks, splits, classes)
    levels = {"": sums.sum(0), "class_": sums}
    levels |= {"group_": by_group(sums, positions)} if groups is not None else {}
    result: dict[str, Any] = {} if groups is None else {"groups": names}
    for prefix, totals in levels.items():
        for index, name in enumerate(("coverage", "size"), 1):
            middle, spread = _over_trials(mean(totals[..., index], totals[..., 0]))
            result[prefix + name] = middle if prefix else float(middle)
            if trials:
                result[f"{prefix}{name}_std"] = spread if prefix else float(spread)
    return result | {"size_shares": sizes / sizes.sum()}


@dataclasses.dataclass(frozen=True)
class _ConformalScorer:
    """Gives each class of each row a score. A set is the classes whose scores are low enough."""

    method: str
    penalty: float
    free_classes: int
    draws: HostArray

    def over(
        self, parts: list[ClassifierOutputs], start: int = 0
    ) -> Iterator[tuple[int, HostArray, HostArray]]:
        """Yields each chunk's first row among all, its scores and its labels."""
        for part in parts:
            for log_p, labels in part.chunks():
                yield start, self._scores(log_p, self.draws[start : start + len(labels)]), labels
                start += len(labels)

    def _scores(self, log_p: HostArray, draws: HostArray) -> HostArray:
        if self.method == "threshold":
            return np.negative(log_p, out=log_p)
        order = np.argsort(-log_p, axis=1, kind="stable")
        p = np.exp(np.take_along_axis(log_p, order, 1))
        charged = np.maximum(np.arange(1, p.shape[1] + 1) - self.free_classes, 0)
        scores: HostArray = np.empty_like(p)
        np.put_along_axis(
            scores, order, p.cumsum(1) - draws[:, None] * p + self.penalty * charged, 1
        )
        return scores


def _measure(
    chunks: Iterator[tuple[int, HostArray, HostArray]],
    splits: list[tuple[Any, HostArray]],
    classes: int,
) -> tuple[HostArray, HostArray]:
    """Returns the rows, hits and set sizes by class and trial; and how many sets have each size."""
    sums, sizes = np.zeros((classes, len(splits), 3)), np.zeros(classes + 1)
    for start, scores, labels in chunks:
        stop = start + len(labels)
        for trial, (limit, packed) in enumerate(splits):
            is_test = (
                np.unpackbits(packed[start // 8 : stop // 8 + 1])[start % 8 :][: len(labels)] > 0
            )
            sets, true = (scores <= limit)[is_test], labels[is_test]
            found = np.count_nonzero(sets, axis=1)
            for index, weights in enumerate((None, sets[np.arange(len(true)), true], found)):
                sums[:, trial, index] += np.bincount(true, weights, classes)
            sizes += np.bincount(found, minlength=classes + 1)
    return sums, sizes


def _over_trials(values: HostArray) -> tuple[Any, Any]:
    """Returns the mean and standard deviation of the last axis, over the trials that have one."""
    trials = np.isfinite(values).sum(-1)
    middle = mean(np.nansum(values, -1), trials)
    return middle, np.sqrt(mean(np.nansum((values - middle[..., None]) ** 2, -1), trials))
