"""The scores and thresholds of split conformal prediction."""

import dataclasses
import math
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxckpt._errors import CheckpointError, MismatchError, choices, warn
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._metrics.batches import CountedBatch
from jaxckpt.evaluation._metrics.choosing import open_task
from jaxckpt.evaluation._metrics.multiclass import Multiclass
from jaxckpt.evaluation._metrics.scores import class_ids, log_softmax
from jaxckpt.evaluation._metrics.tables import Predictions

_METHODS = ("threshold", "aps", "raps")


def open_classifier(predictions: Predictions, subject: str, **options: Any) -> Multiclass:
    """Like `open_task`, for a function that needs a score for each class."""
    task = open_task(predictions, subject, task="multiclass", **options)
    if not (isinstance(task, Multiclass) and task.has_scores):
        raise MismatchError(
            f"{task.reader.table.subject} need logits or probabilities, but have predicted classes."
        )
    return task


def check_alpha(alpha: object) -> None:
    if not (isinstance(alpha, numbers.Real) and 0 < float(alpha) < 1):
        raise CheckpointError(f"alpha must lie between 0 and 1, not {alpha!r}.")


def rows_needed(alpha: float) -> int:
    """Returns the fewest calibration rows that give a finite threshold."""
    return math.ceil(round(1 / alpha - 1, 9))


def threshold_rank(val_rows: int, alpha: float, *, warns: bool = True) -> int:
    """Returns the rank, from 1, of the calibration score that becomes the threshold."""
    # Rounded first, so that floating-point error cannot push a whole number up to the next.
    rank = math.ceil(round((val_rows + 1) * (1 - alpha), 9))
    if rank > val_rows and warns:
        warn(
            f"alpha={alpha} needs {rows_needed(alpha)} val rows. With {val_rows}, each set holds "
            "every class."
        )
    return rank


def threshold_score(true_scores: HostArray, rank: int) -> float:
    """With too few scores, the rank falls on infinity, and every class is in every set."""
    return float(np.partition(np.append(true_scores, np.inf), rank - 1)[rank - 1])


def generator_after(seed: int, rows: int) -> np.random.Generator:
    """Returns the seeded generator as it stands once each of `rows` has had its uniform draw."""
    return np.random.Generator(np.random.PCG64(seed).advance(rows))


@dataclasses.dataclass(frozen=True)
class ScoredChunk:
    """The score of every class for some rows of a table, with their labels if those were read."""

    rows: HostArray
    scores: HostArray
    labels: HostArray

    def true_scores(self) -> HostArray:
        return self.scores[np.arange(len(self.labels)), self.labels]


@dataclasses.dataclass(frozen=True)
class ConformalScorer:
    """Scores each class of each row. A row's set is the classes at or below a threshold."""

    method: str
    penalty: float
    free_classes: int

    def __post_init__(self) -> None:
        if self.method not in _METHODS:
            raise CheckpointError(
                f"There is no method {self.method!r}. {choices(self.method, _METHODS)}"
            )

    def chunks(self, task: Multiclass, rng: np.random.Generator) -> Iterator[ScoredChunk]:
        """Yields the scores of all rows that count. Each of those rows takes one draw."""

        def scored(batch: CountedBatch) -> ScoredChunk:
            scores = self._scores(log_softmax(batch, task.inputs), rng.random(len(batch.rows)))
            if "labels" not in batch.values:
                return ScoredChunk(batch.rows, scores, np.zeros(0, np.int64))
            if batch.labels.ndim > 1:
                batch.refuse(
                    "labels that are neither a class nor one-hot", batch.labels.max(1) != 1
                )
            return ScoredChunk(batch.rows, scores, class_ids(batch, "labels", task.classes))

        return task.reader.map(scored, threads=False)

    def _scores(self, log_probs: HostArray, draws: HostArray) -> HostArray:
        if self.method == "threshold":
            return np.negative(log_probs, out=log_probs)
        order = np.argsort(-log_probs, axis=1, kind="stable")
        probs = np.exp(np.take_along_axis(log_probs, order, 1))
        sorted_scores = probs.cumsum(1) - draws[:, None] * probs
        if self.method == "raps":
            excess_rank = np.maximum(np.arange(1, probs.shape[1] + 1) - self.free_classes, 0)
            sorted_scores += self.penalty * excess_rank
        scores: HostArray = np.empty_like(probs)
        np.put_along_axis(scores, order, sorted_scores, 1)
        return scores
