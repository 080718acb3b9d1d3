"""The metrics of a classifier with one true class per example."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._metrics.batches import CountedBatch
from jaxckpt.evaluation._metrics.groups import ClassGroups, mean_or_nan
from jaxckpt.evaluation._metrics.scores import class_count, classified
from jaxckpt.evaluation._metrics.tasks import (
    Records,
    Scale,
    ScoreKind,
    Task,
    TaskInputs,
    count_pairs,
    mean_where,
    share_or_zero,
)

# A confusion matrix of this many classes takes 800 MB.
MAX_CONFUSION_CLASSES = 10_000

# The metrics that are a mean over rows, with the record that each is the mean of.
_ROW_MEANS = {"accuracy": "correct", "top5_accuracy": "in_top5", "nll": "loss", "brier": "brier"}
_NEED_SCORES = ("top5_accuracy", "auroc", "average_precision", "nll", "brier", "ece")


class Multiclass(Task):
    """Its sums are the correct, true and predicted rows by class, and a gap by confidence bin."""

    name = "multiclass"
    ranking_metrics: tuple[str, ...] = ()

    def __init__(self, inputs: TaskInputs) -> None:
        super().__init__(inputs)
        self.classes = class_count(inputs)
        self.has_scores = inputs.kind is not ScoreKind.CLASS_IDS
        self._groups = ClassGroups.of(inputs.groups, self.classes)
        self.width = 3 * self.classes + inputs.bins
        shares = ("accuracy", "top5_accuracy", "macro_f1", "balanced_accuracy")
        scales = dict.fromkeys((*shares, *self.ranking_metrics), Scale.SHARE)
        scales |= {"nll": Scale.POSITIVE, "brier": Scale.POSITIVE, "ece": Scale.CALIBRATION}
        self.metrics = {
            name: scale
            for name, scale in scales.items()
            if self.has_scores or name not in _NEED_SCORES
        }

    def accumulate(self, batch: CountedBatch) -> Records:
        records = classified(batch, self.inputs, self.classes, in_full=True)
        return records | {"correct": records["predicted"] == records["label"]}

    def merge(self, records: Records, bucket: HostArray, buckets: int) -> HostArray:
        shape = (buckets, self.classes)
        sums = [
            count_pairs(bucket, records["label"], shape, records["correct"]),
            count_pairs(bucket, records["label"], shape),
            count_pairs(bucket, records["predicted"], shape),
            self._gaps(records, bucket, buckets),
        ]
        return np.concatenate(sums, axis=1, dtype=np.float64)

    def _bin(self, records: Records) -> HostArray:
        # Rounded first, so that a confidence on the edge of a bin always falls in the lower one.
        scaled = np.ceil((records["confidence"] * self.inputs.bins).round(9)).astype(np.int64)
        return np.asarray(np.clip(scaled - 1, 0, self.inputs.bins - 1))

    def _gaps(self, records: Records, bucket: HostArray, buckets: int) -> HostArray:
        """Returns the correct rows less the summed confidence, by bucket and confidence bin."""
        shape = (buckets, self.inputs.bins)
        if not self.has_scores:
            return np.zeros(shape)
        gaps = records["correct"] - records["confidence"]
        return count_pairs(bucket, self._bin(records), shape, gaps)

    def split(self, sums: HostArray) -> list[HostArray]:
        return np.split(sums, [self.classes, 2 * self.classes, 3 * self.classes], axis=-1)

    def finish(self, sums: HostArray) -> Records:
        correct, true, predicted, gaps = self.split(sums)
        gaps = mean_or_nan(gaps, true.sum(-1, keepdims=True))
        either = true + predicted
        return {
            "macro_f1": mean_where(share_or_zero(2 * correct, either), either > 0),
            "balanced_accuracy": mean_where(share_or_zero(correct, true), true > 0),
            "ece": np.abs(gaps).sum(-1),
            "calibration_gaps": gaps,
        }

    def row_values(self, records: Records) -> Records:
        return {name: records[key] for name, key in _ROW_MEANS.items() if key in records}

    def trials(self, sums: HostArray) -> Mapping[str, float]:
        true = self.split(sums)[1]
        present = true[true > 0]
        return dict.fromkeys(
            ("macro_f1", "balanced_accuracy"), len(present) ** 2 / (1 / present).sum()
        )

    def details(self, records: Records, sums: HostArray) -> dict[str, Any]:
        correct, true, _, _ = self.split(sums)
        found: dict[str, Any] = {"class_accuracy": mean_or_nan(correct, true), "confusion": None}
        if self.classes <= MAX_CONFUSION_CLASSES:
            shape = (self.classes, self.classes)
            found["confusion"] = count_pairs(records["label"], records["predicted"], shape)
        if self.has_scores:
            bin_index, bins = self._bin(records), self.inputs.bins
            rows = np.bincount(bin_index, minlength=bins)
            found["reliability"] = {"rows": rows} | {
                name: mean_or_nan(np.bincount(bin_index, records[key], bins), rows)
                for name, key in (("accuracy", "correct"), ("confidence", "confidence"))
            }
        return found if self.inputs.groups is None else found | self._by_class_group(records)

    def _by_class_group(self, records: Records) -> dict[str, Any]:
        names, of_class = self._groups.names, self._groups.of_class
        group, groups = of_class[records["label"]], len(names)
        rows = np.bincount(group, minlength=groups)
        sums = {
            name: np.bincount(group, records[key], groups)
            for name, key in _ROW_MEANS.items()
            if key in records
        }
        if self.has_scores:
            sums["ece"] = np.abs(self._gaps(records, group, groups)).sum(1)
        return {
            "groups": names,
            "group_rows": rows,
            **{f"group_{name}": mean_or_nan(total, rows) for name, total in sums.items()},
            "group_confusion": count_pairs(group, of_class[records["predicted"]], (groups, groups)),
        }
