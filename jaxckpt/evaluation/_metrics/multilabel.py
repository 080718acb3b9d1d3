"""The metrics of a classifier that says yes or no to each of several labels."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxckpt._errors import MismatchError
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._metrics.batches import CountedBatch
from jaxckpt.evaluation._metrics.ranking import Ranking, pseudo_values
from jaxckpt.evaluation._metrics.scores import BAD_LOGITS, are_probabilities, classified
from jaxckpt.evaluation._metrics.tasks import (
    Records,
    Scale,
    ScoreKind,
    Task,
    TaskInputs,
    mean_where,
    share_or_zero,
)

_METRICS = ("micro_f1", "macro_f1", "macro_auroc", "macro_average_precision", "subset_accuracy")
_NEED_SCORES = ("macro_auroc", "macro_average_precision")
_NOT_COUNTED = -1


class Multilabel(Task):
    """Its sums are, by label, the true positives, the true plus the predicted, and the rows."""

    name = "multilabel"

    def __init__(self, inputs: TaskInputs) -> None:
        super().__init__(inputs)
        self._labels = math.prod(inputs.reader.shapes["scores"])
        self._threshold = 0 if inputs.kind is ScoreKind.LOGITS else 0.5
        self.has_scores, self.width = inputs.kind is not ScoreKind.CLASS_IDS, 3 * self._labels
        names = [name for name in _METRICS if self.has_scores or name not in _NEED_SCORES]
        self.metrics = dict.fromkeys(names, Scale.SHARE)

    def accumulate(self, batch: CountedBatch) -> Records:
        scores, labels = batch.scores, batch.labels
        if batch.piece[self.reader.columns["labels"]].dtype == object and self.reader.axes:
            raise MismatchError(
                f"{self.reader.table.subject} need a 0 or a 1 for every label in every row, but "
                "their rows differ in length."
            )
        batch.refuse("labels that are neither 0 nor 1", (labels != 0) & (labels != 1))
        if self.inputs.kind is ScoreKind.LOGITS:
            batch.refuse(BAD_LOGITS, np.isnan(scores))
        else:
            batch.refuse("probabilities that are not between 0 and 1", ~are_probabilities(scores))
        is_wrong = (scores > self._threshold) != (labels == 1)
        return {
            "score": batch.as_grid(scores.astype(np.result_type(scores, np.float32)), -np.inf),
            "label": batch.as_grid((labels == 1).astype(np.int8), _NOT_COUNTED),
            "correct": batch.sum_by_row(is_wrong) == 0,
        }

    def merge(self, records: Records, bucket: HostArray, buckets: int) -> HostArray:
        sums = np.zeros((buckets, 3, self._labels))
        for index, (scores, labels) in enumerate(self._by_label(records)):
            is_true, is_predicted = labels == 1, scores > self._threshold
            terms = (is_true & is_predicted, 1.0 * is_true + is_predicted, labels != _NOT_COUNTED)
            for kind, term in enumerate(terms):
                sums[:, kind, index] = np.bincount(bucket, term, buckets)
        return sums.reshape(buckets, -1)

    def finish(self, sums: HostArray) -> Records:
        correct, either, rows = np.split(sums, 3, axis=-1)
        return {
            "micro_f1": share_or_zero(2 * correct.sum(-1), either.sum(-1)),
            "macro_f1": mean_where(share_or_zero(2 * correct, either), rows > 0),
        }

    def row_values(self, records: Records) -> Records:
        if not self.has_scores:
            return {"subset_accuracy": records["correct"]}
        values: list[list[float]] = [[], []]
        changes = np.zeros((2, len(records["correct"])))
        for is_counted, ranking in self.rankings(records):
            if is_counted.any():
                for index, metric in enumerate((Ranking.auroc, Ranking.average_precision)):
                    value, change = metric(ranking)
                    values[index].append(value)
                    changes[index, is_counted] += change
        changes /= len(values[0])
        auroc, average_precision = map(pseudo_values, np.mean(values, 1), changes)
        return {
            "macro_auroc": auroc,
            "macro_average_precision": average_precision,
            "subset_accuracy": records["correct"],
        }

    def details(self, records: Records, sums: HostArray) -> dict[str, Any]:
        correct, either, _ = np.split(sums, 3)
        found = {"label_f1": share_or_zero(2 * correct, either)}
        if not self.has_scores:
            return found
        ranked = [(r.auroc()[0], r.average_precision()[0]) for _, r in self.rankings(records)]
        auroc, average_precision = np.array(ranked).T
        return found | {"label_auroc": auroc, "label_average_precision": average_precision}

    def examples(self, batch: CountedBatch) -> Records:
        records = self.accumulate(batch)
        found = {"predicted": records["score"] > self._threshold, "correct": records["correct"]}
        if self.has_scores and not batch.problems:
            found["loss"] = (
                batch.sum_by_row(classified(batch, self.inputs, 2)["loss"]) / batch.sizes
            )
        return found

    def _by_label(self, records: Records) -> Iterator[tuple[HostArray, HostArray]]:
        return zip(records["score"].T, records["label"].T, strict=True)

    def rankings(self, records: Records) -> Iterator[tuple[HostArray, Ranking]]:
        """Yields, for each label, which rows count and their ranking."""
        for scores, labels in self._by_label(records):
            is_counted = labels != _NOT_COUNTED
            yield is_counted, Ranking(scores[is_counted], labels[is_counted] == 1)
