"""Measures split conformal prediction: how often its sets hold the true class, and their size."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxckpt._errors import CheckpointError, MismatchError
from jaxckpt._plain_data import whole_number
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._metrics.choosing import Columns
from jaxckpt.evaluation._metrics.groups import ClassGroups, Groups, mean_or_nan
from jaxckpt.evaluation._metrics.tables import Predictions
from jaxckpt.evaluation._statistics.conformal_scores import (
    ConformalScorer,
    ScoredChunk,
    check_alpha,
    generator_after,
    open_classifier,
    threshold_rank,
    threshold_score,
)
from jaxckpt.evaluation._statistics.result import Result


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
    columns: Columns | None = None,
    temperature: float = 1.0,
    ignore_label: float | None = -100,
) -> dict[str, Any]:
    """Calibrates conformal prediction sets on `val`, and measures their coverage on `test`.

    Args:
        val: The calibration examples: a classifier's predictions, as for `evaluate`.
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
        columns: As for `evaluate`.
        temperature: As for `evaluate`.
        ignore_label: As for `evaluate`.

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
    check_alpha(alpha)
    scorer = ConformalScorer(method, penalty, free_classes)
    if trials is not None and (whole_number(trials) or 0) < 1:
        raise CheckpointError(f"trials must be a positive integer, not {trials!r}.")
    options: dict[str, Any] = {"temperature": temperature, "ignore_label": ignore_label}
    val_task = open_classifier(val, "The val predictions", columns=columns, **options)
    test_task = open_classifier(test, "The test predictions", columns=columns, **options)
    classes = val_task.classes
    if classes != test_task.classes:
        raise MismatchError(f"val has {classes} classes, but test has {test_task.classes}.")
    class_groups = ClassGroups.of(groups, classes)
    val_rows, test_rows = (len(task.reader.counted_rows()) for task in (val_task, test_task))
    rank = threshold_rank(val_rows, alpha)

    def chunks(of_val: bool, of_test: bool) -> Iterable[ScoredChunk]:
        return itertools.chain(
            scorer.chunks(val_task, generator_after(seed, 0)) if of_val else (),
            scorer.chunks(test_task, generator_after(seed, val_rows)) if of_test else (),
        )

    # Rows are numbered through `val` and then `test`. With trials, any row may be on either side.
    is_pooled, total, splits = trials is not None, val_rows + test_rows, []
    true_scores = np.concatenate([chunk.true_scores() for chunk in chunks(True, is_pooled)])
    rng = generator_after(seed, total)
    for _ in range(trials or 1):
        is_test = (rng.permutation(total) if is_pooled else np.arange(total)) >= val_rows
        threshold = threshold_score(true_scores[~is_test[: len(true_scores)]], rank)
        splits.append(_ValTestSplit(threshold, np.packbits(is_test)))
    start = 0 if is_pooled else val_rows
    class_sums, size_counts = _measure_sets(chunks(is_pooled, True), start, splits, classes)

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
    result["size_shares"] = size_counts / size_counts.sum()
    return Result(result, f"Conformal sets at alpha={alpha}")


@dataclasses.dataclass(frozen=True)
class _ValTestSplit:
    """One trial: which rows are test rows, and the threshold that the other rows give.

    Attributes:
        test_bits: One bit per row, from `np.packbits`, because there may be many trials.
    """

    threshold: float
    test_bits: HostArray

    def is_test(self, start: int, rows: int) -> HostArray:
        bits = np.unpackbits(self.test_bits[start // 8 : (start + rows) // 8 + 1])
        return bits[start % 8 :][:rows] > 0


def _measure_sets(
    chunks: Iterable[ScoredChunk], start: int, splits: list[_ValTestSplit], classes: int
) -> tuple[HostArray, HostArray]:
    """Forms the set of each test row in each trial. The first row has the number `start`.

    Returns:
        For each true class and trial, three sums: the rows, the sets that hold the true class,
        and the sizes of the sets. Also the number of sets of each size, over all trials.
    """
    sums, size_counts = np.zeros((classes, len(splits), 3)), np.zeros(classes + 1)
    for chunk in chunks:
        for trial, split in enumerate(splits):
            is_test = split.is_test(start, len(chunk.labels))
            sets, labels = (chunk.scores <= split.threshold)[is_test], chunk.labels[is_test]
            is_covered, sizes = sets[np.arange(len(labels)), labels], np.count_nonzero(sets, axis=1)
            for index, weights in enumerate((None, is_covered, sizes)):
                sums[:, trial, index] += np.bincount(labels, weights, classes)
            size_counts += np.bincount(sizes, minlength=classes + 1)
        start += len(chunk.labels)
    return sums, size_counts


def _mean_and_std_over_trials(values: HostArray) -> tuple[HostArray, HostArray]:
    """Reduces the last axis, leaving out NaNs: the trials in which a class had no test rows."""
    trials = np.isfinite(values).sum(-1)
    mean = mean_or_nan(np.nansum(values, -1), trials)
    return mean, np.sqrt(mean_or_nan(np.nansum((values - mean[..., None]) ** 2, -1), trials))
