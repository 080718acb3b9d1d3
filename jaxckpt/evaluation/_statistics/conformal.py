"""Split conformal prediction: sets of classes that hold the true one with a chosen probability."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxckpt._errors import CheckpointError, MismatchError, choices, warn
from jaxckpt._plain_data import whole_number
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._metrics.groups import ClassGroups, Groups, mean_or_nan
from jaxckpt.evaluation._metrics.inputs import ClassifierOutputs, Predictions

_METHODS = ("threshold", "aps", "raps")


def conformal(
    val: Predictions,
    test: Predictions,
    *,
    alpha: float = 0.1,
    method: str = "threshold",
    groups: Groups | None = None,
    trials: int | None = None,
    seed: int = 0,
    penalty: float = 0.01,
    free_classes: int = 5,
) -> dict[str, Any]:
    """Calibrates conformal prediction sets on `val`, and measures their coverage on `test`.

    Args:
        val: The calibration examples: a `PredictionReader` or a dict, with `logits` and `labels`.
        test: The examples to measure on, in the same form.
        alpha: The fraction of examples whose set may miss the true class.
        method: How a set is formed. `"threshold"` keeps every class above one probability.
            `"aps"` keeps the most likely classes up to a total probability. `"raps"` is `"aps"`
            with a penalty on large sets.
        groups: The group of each class, as a sequence or as a dict keyed by class.
        trials: If given, `val` and `test` are pooled and split again at random this many times,
            into parts of their original sizes.
        seed: Seeds those splits, and the random draw with which `"aps"` and `"raps"` decide
            whether a set includes its last class.
        penalty: For `"raps"`, what each class beyond the first `free_classes` adds to the score.
        free_classes: For `"raps"`, how many of the most likely classes have no penalty.

    Returns:
        A dict with `coverage`, the fraction of sets that hold the true class; `size`, the mean
        number of classes in a set; `class_coverage` and `class_size`, the same by true class; and
        `size_shares`, the fraction of sets of each size from 0 up.

        With `groups`, it also has `groups`, `group_coverage` and `group_size`. With `trials`, each
        coverage and size is a mean over the trials, and `<name>_std` is its standard deviation.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> def examples(rows):
        ...     labels = rng.integers(5, size=rows)
        ...     logits = 2 * np.eye(5)[labels] + rng.normal(size=(rows, 5))
        ...     return {"logits": logits, "labels": labels}
        >>> result = jaxckpt.conformal(examples(2000), examples(2000), alpha=0.1)
        >>> round(result["coverage"], 1)
        0.9
    """
    if not (isinstance(alpha, numbers.Real) and 0 < alpha < 1):
        raise CheckpointError(f"alpha must lie between 0 and 1, not {alpha!r}.")
    if method not in _METHODS:
        raise CheckpointError(f"There is no method {method!r}. {choices(method, _METHODS)}")
    if trials is not None and (whole_number(trials) or 0) < 1:
        raise CheckpointError(f"trials must be a positive integer, not {trials!r}.")
    val_outputs = ClassifierOutputs(val, "The val predictions")
    test_outputs = ClassifierOutputs(test, "The test predictions")
    classes, val_rows = val_outputs.classes, val_outputs.rows
    if classes != test_outputs.classes:
        raise MismatchError(f"val has {classes} classes, but test has {test_outputs.classes}.")
    class_groups = ClassGroups.of(groups, classes)
    rank = _threshold_rank(val_rows, alpha)

    # Rows are numbered through `val` and then `test`. With trials, any row may be on either side.
    both, total = [val_outputs, test_outputs], val_rows + test_outputs.rows
    rng = np.random.default_rng(seed)
    scorer = _ConformalScorer(method, penalty * (method == "raps"), free_classes, rng.random(total))
    calibration_chunks = scorer.chunks(both if trials else [val_outputs])
    true_scores = np.concatenate([chunk.true_scores() for chunk in calibration_chunks])
    splits = []
    for _ in range(trials or 1):
        is_test = (rng.permutation(total) if trials else np.arange(total)) >= val_rows
        # With too few val rows, the rank falls on this infinity, and every class is in every set.
        calibration = np.append(true_scores[~is_test[: len(true_scores)]], np.inf)
        splits.append(
            _ValTestSplit(np.partition(calibration, rank - 1)[rank - 1], np.packbits(is_test))
        )
    test_chunks = scorer.chunks(both) if trials else scorer.chunks([test_outputs], val_rows)
    class_sums, size_counts = _measure_sets(test_chunks, splits, classes)

    result: dict[str, Any] = {}
    sums_by_prefix = {"": class_sums.sum(0), "class_": class_sums}
    if groups is not None:
        result["groups"] = class_groups.names
        sums_by_prefix["group_"] = class_groups.sum(class_sums)
    for prefix, sums in sums_by_prefix.items():
        rows, covered, set_sizes = np.moveaxis(sums, -1, 0)
        for name, summed in (("coverage", covered), ("size", set_sizes)):
            mean, std = _mean_and_std_over_trials(mean_or_nan(summed, rows))
            result[prefix + name] = mean if prefix else float(mean)
            if trials:
                result[f"{prefix}{name}_std"] = std if prefix else float(std)
    return result | {"size_shares": size_counts / size_counts.sum()}


def _threshold_rank(val_rows: int, alpha: float) -> int:
    """Returns the rank, from 1, of the calibration score that becomes the threshold."""
    # Rounded first, so that floating-point error cannot push a whole number up to the next.
    rank = math.ceil(round((val_rows + 1) * (1 - alpha), 9))
    if rank > val_rows:
        needed = math.ceil(round(1 / alpha - 1, 9))
        warn(f"alpha={alpha} needs {needed} val rows. With {val_rows}, each set holds every class.")
    return rank


@dataclasses.dataclass(frozen=True)
class _ScoredChunk:
    """The score of every class, for consecutive rows from the row number `start`."""

    start: int
    scores: HostArray
    labels: HostArray

    def true_scores(self) -> HostArray:
        return self.scores[np.arange(len(self.labels)), self.labels]


@dataclasses.dataclass(frozen=True)
class _ValTestSplit:
    """One trial: which rows are test rows, and the threshold that the other rows give.

    Attributes:
        test_bits: One bit per row, from `np.packbits`, because there may be many trials.
    """

    threshold: float
    test_bits: HostArray

    def is_test(self, chunk: _ScoredChunk) -> HostArray:
        start, rows = chunk.start, len(chunk.labels)
        bits = np.unpackbits(self.test_bits[start // 8 : (start + rows) // 8 + 1])
        return bits[start % 8 :][:rows] > 0


@dataclasses.dataclass(frozen=True)
class _ConformalScorer:
    """Scores each class of each row. A row's set is the classes at or below a threshold.

    Attributes:
        draws: A uniform random number for each row, so that every pass gives the same scores.
    """

    method: str
    penalty: float
    free_classes: int
    draws: HostArray

    def chunks(self, parts: list[ClassifierOutputs], start: int = 0) -> Iterator[_ScoredChunk]:
        """Yields the scores of all rows of `parts`, whose first row has the number `start`."""
        for part in parts:
            for chunk in part.chunks():
                stop = start + len(chunk.labels)
                scores = self._scores(chunk.log_probs, self.draws[start:stop])
                yield _ScoredChunk(start, scores, chunk.labels)
                start = stop

    def _scores(self, log_probs: HostArray, draws: HostArray) -> HostArray:
        if self.method == "threshold":
            return np.negative(log_probs, out=log_probs)
        order = np.argsort(-log_probs, axis=1, kind="stable")
        probs = np.exp(np.take_along_axis(log_probs, order, 1))
        excess_rank = np.maximum(np.arange(1, probs.shape[1] + 1) - self.free_classes, 0)
        sorted_scores = probs.cumsum(1) - draws[:, None] * probs + self.penalty * excess_rank
        scores: HostArray = np.empty_like(probs)
        np.put_along_axis(scores, order, sorted_scores, 1)
        return scores


def _measure_sets(
    chunks: Iterable[_ScoredChunk], splits: list[_ValTestSplit], classes: int
) -> tuple[HostArray, HostArray]:
    """Forms the set of each test row in each trial.

    Returns:
        For each true class and trial, three sums: the rows, the sets that hold the true class,
        and the sizes of the sets. Also the number of sets of each size, over all trials.
    """
    sums, size_counts = np.zeros((classes, len(splits), 3)), np.zeros(classes + 1)
    for chunk in chunks:
        for trial, split in enumerate(splits):
            is_test = split.is_test(chunk)
            sets, labels = (chunk.scores <= split.threshold)[is_test], chunk.labels[is_test]
            is_covered, sizes = sets[np.arange(len(labels)), labels], np.count_nonzero(sets, axis=1)
            for index, weights in enumerate((None, is_covered, sizes)):
                sums[:, trial, index] += np.bincount(labels, weights, classes)
            size_counts += np.bincount(sizes, minlength=classes + 1)
    return sums, size_counts


def _mean_and_std_over_trials(values: HostArray) -> tuple[HostArray, HostArray]:
    """Reduces the last axis, leaving out NaNs: the trials in which a class had no test rows."""
    trials = np.isfinite(values).sum(-1)
    mean = mean_or_nan(np.nansum(values, -1), trials)
    return mean, np.sqrt(mean_or_nan(np.nansum((values - mean[..., None]) ** 2, -1), trials))
