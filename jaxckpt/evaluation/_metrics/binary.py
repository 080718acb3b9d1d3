"""The metrics of a classifier with two classes, of which class 1 is the positive one."""

from collections.abc import Iterator, Mapping

import numpy as np

from jaxckpt._errors import MismatchError
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._metrics.batches import CountedBatch
from jaxckpt.evaluation._metrics.multiclass import Multiclass
from jaxckpt.evaluation._metrics.ranking import Ranking, pseudo_values
from jaxckpt.evaluation._metrics.tasks import Records, ScoreKind, TaskInputs, share_or_zero


class Binary(Multiclass):
    """It keeps the score of each row as well, because AUROC needs their order."""

    name = "binary"
    ranking_metrics = ("auroc", "average_precision", "precision", "recall", "f1")

    def __init__(self, inputs: TaskInputs) -> None:
        super().__init__(inputs)
        if self.classes != 2:
            raise MismatchError(
                f"{inputs.reader.table.subject} have {self.classes:,} classes, but a binary task "
                'has 2. Pass task="multiclass".'
            )

    def accumulate(self, batch: CountedBatch) -> Records:
        # Logits are ranked as they are: their sigmoid would round the extreme ones into ties.
        score = batch.scores.astype(np.float64)
        if score.ndim > 1:
            is_logit = self.inputs.kind is ScoreKind.LOGITS
            with np.errstate(invalid="ignore"):
                score = score[:, 1] - score[:, 0] if is_logit else score[:, 1]
        return super().accumulate(batch) | {"score": score}

    def finish(self, sums: HostArray) -> Records:
        correct, true, predicted = (by_class[..., 1] for by_class in self.split(sums)[:3])
        return super().finish(sums) | {
            "precision": share_or_zero(correct, predicted),
            "recall": share_or_zero(correct, true),
            "f1": share_or_zero(2 * correct, true + predicted),
        }

    def row_values(self, records: Records) -> Records:
        if not self.has_scores:
            return super().row_values(records)
        ((_, ranking),) = self.rankings(records)
        return super().row_values(records) | {
            "auroc": pseudo_values(*ranking.auroc()),
            "average_precision": pseudo_values(*ranking.average_precision()),
        }

    def rankings(self, records: Records) -> Iterator[tuple[slice, Ranking]]:
        """Yields the one ranking of all rows, in the form that a multilabel task has several."""
        yield slice(None), Ranking(records["score"], records["label"] == 1)

    def trials(self, sums: HostArray) -> Mapping[str, float]:
        _, true, predicted, _ = self.split(sums)
        return {
            **super().trials(sums),
            "auroc": true.min(),
            "average_precision": true[1],
            "precision": predicted[1],
            "recall": true[1],
            "f1": max(true[1], predicted[1]),
        }
