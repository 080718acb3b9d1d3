"""A conformal threshold that is fitted once, stored, and applied to new predictions."""

import dataclasses
import json
import math
from typing import Any

import numpy as np

from jaxckpt._errors import MismatchError, some, warn
from jaxckpt._formats.parsing import MAX_HEADER, parsing
from jaxckpt._run.opening import existing
from jaxckpt._storage.locating import locate
from jaxckpt._storage.location import PathLike
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._metrics.choosing import Columns
from jaxckpt.evaluation._metrics.tables import Predictions
from jaxckpt.evaluation._statistics.conformal_scores import (
    ConformalScorer,
    check_alpha,
    generator_after,
    open_classifier,
    rows_needed,
    threshold_rank,
    threshold_score,
)

_FORMAT_KEY, _FORMAT = "jaxckpt_calibration", 1


@dataclasses.dataclass(frozen=True, eq=False)
class Calibration:
    """What turns a classifier's scores into conformal prediction sets. `calibrate` returns it.

    Attributes:
        threshold: The highest score of a class in a set. With `by_class`, it is an array with a
            threshold for each class. It is infinite where there were too few calibration rows.
        classes: The number of classes.
        rows: The number of calibration examples that counted.
        alpha: As it was passed to `calibrate`, and so are the attributes below.
        method: How classes are scored.
        penalty: The penalty of `"raps"`.
        free_classes: The number of classes that have no penalty.
        temperature: What the logits are divided by.
        seed: Seeds the random draws.

    Example:
        >>> val = {"logits": 4 * np.eye(3)[[0, 1, 2] * 5], "labels": [0, 1, 2] * 5}
        >>> jaxckpt.calibrate(val, alpha=0.1).save("calibration.json")
        >>> jaxckpt.Calibration.load("calibration.json").classes
        3
    """

    threshold: float | HostArray
    classes: int
    rows: int
    alpha: float
    method: str
    penalty: float
    free_classes: int
    temperature: float
    seed: int

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Calibration) and self._record() == other._record()

    def sets(
        self, predictions: Predictions, *, columns: Columns | None = None, seed: int | None = None
    ) -> HostArray:
        """Returns the prediction set of each row. It needs no labels.

        Args:
            predictions: A classifier's predictions, in any form that `evaluate` takes.
            columns: As for `evaluate`.
            seed: Seeds the draw for each row that `"aps"` and `"raps"` make. By default, they are
                the draws that `conformal` makes. If you call this on many small batches, pass
                another seed for each, or they all get the same draws.

        Returns:
            Booleans of the shape `[rows, classes]`. A row whose `mask` is false has an empty set.

        Example:
            >>> val = {"logits": 4 * np.eye(3)[[0, 1, 2] * 5], "labels": [0, 1, 2] * 5}
            >>> jaxckpt.calibrate(val).sets({"logits": [[0.0, 5.0, 0.0]]})
            array([[False,  True, False]])
        """
        options: dict[str, Any] = {"columns": columns, "temperature": self.temperature}
        task = open_classifier(predictions, "The predictions", needs_labels=False, **options)
        if task.classes != self.classes:
            raise MismatchError(
                f"{task.reader.table.subject} have {task.classes:,} classes, but the calibration "
                f"was made for {self.classes:,}."
            )
        # The draws go on from those of the calibration rows, so that no two rows share one.
        rng = generator_after(self.seed if seed is None else seed, self.rows)
        sets = np.zeros((task.reader.rows, self.classes), bool)
        scorer = ConformalScorer(self.method, self.penalty, self.free_classes)
        for chunk in scorer.chunks(task, rng):
            sets[chunk.rows] = chunk.scores <= self.threshold
        return sets

    def save(self, path: PathLike) -> None:
        """Writes the calibration as JSON. An earlier file is replaced in one step.

        Args:
            path: The file's path or URL.

        Example:
            >>> val = {"logits": 4 * np.eye(3)[[0, 1, 2] * 5], "labels": [0, 1, 2] * 5}
            >>> jaxckpt.calibrate(val).save("runs/a/calibration.json")
        """
        file = locate(path)
        file.parent.make_folder()
        with file.replace() as write:
            write(json.dumps(self._record(), indent=2).encode() + b"\n")

    @staticmethod
    def load(path: PathLike) -> "Calibration":
        """Reads a file that `save` wrote.

        Args:
            path: The file's path or URL.

        Returns:
            The calibration.

        Example:
            >>> val = {"logits": 4 * np.eye(3)[[0, 1, 2] * 5], "labels": [0, 1, 2] * 5}
            >>> jaxckpt.calibrate(val, alpha=0.2).save("calibration.json")
            >>> jaxckpt.Calibration.load("calibration.json").alpha
            0.2
        """
        file = existing(path)
        with parsing(file, "calibration file"):
            if not file.is_file():
                raise ValueError("it is a folder")
            return _from_record(json.loads(file.read_bytes(MAX_HEADER)))

    def _record(self) -> dict[str, Any]:
        # JSON has no infinity, so null stands for it.
        threshold = np.where(np.isinf(self.threshold), None, self.threshold).tolist()  # type: ignore[call-overload]
        return {_FORMAT_KEY: _FORMAT, **dataclasses.asdict(self), "threshold": threshold}


def _from_record(record: dict[str, Any]) -> Calibration:
    if record.pop(_FORMAT_KEY, None) != _FORMAT:
        raise ValueError(f'it does not have "{_FORMAT_KEY}": {_FORMAT}')
    stored = record.pop("threshold")
    for field in dataclasses.fields(Calibration)[1:]:
        if not isinstance(record[field.name], (int, float) if field.type is float else field.type):  # type: ignore[arg-type]
            raise ValueError(f"its {field.name} is {record[field.name]!r}")
    if isinstance(stored, list) and len(stored) != record["classes"]:
        raise ValueError(f"it has {len(stored)} thresholds for {record['classes']} classes")
    values = [math.inf if v is None else float(v) for v in np.atleast_1d(stored)]
    if np.isnan(values).any():
        raise ValueError("its threshold is NaN")
    return Calibration(np.array(values) if isinstance(stored, list) else values[0], **record)


def calibrate(
    val: Predictions,
    *,
    alpha: float = 0.1,
    method: str = "threshold",
    by_class: bool = False,
    seed: int = 0,
    penalty: float = 0.01,
    free_classes: int = 5,
    columns: Columns | None = None,
    temperature: float = 1.0,
    ignore_label: float | None = -100,
) -> Calibration:
    """Fits the threshold of conformal prediction sets, to apply later to data without labels.

    Args:
        val: The calibration examples: a classifier's predictions, as for `evaluate`.
        alpha: The fraction of examples whose set may miss the true class.
        method: `"threshold"`, `"aps"` or `"raps"`, as for `conformal`.
        by_class: Whether each class gets a threshold of its own, so that the coverage holds for
            each true class and not only on average. Each class then needs enough examples.
        seed: As for `conformal`.
        penalty: As for `conformal`.
        free_classes: As for `conformal`.
        columns: As for `evaluate`.
        temperature: What the logits are divided by, here and in `Calibration.sets`.
        ignore_label: As for `evaluate`.

    Returns:
        A `Calibration`, whose `sets` are those that `conformal` measures.

    Example:
        >>> val = {"logits": 4 * np.eye(3)[[0, 1, 2] * 5], "labels": [0, 1, 2] * 5}
        >>> round(jaxckpt.calibrate(val, alpha=0.1).threshold, 3)
        0.036
    """
    check_alpha(alpha)
    scorer = ConformalScorer(method, penalty, free_classes)
    options: dict[str, Any] = {"temperature": temperature, "ignore_label": ignore_label}
    task = open_classifier(val, "The val predictions", columns=columns, **options)
    chunks = scorer.chunks(task, generator_after(seed, 0))
    parts = [(chunk.true_scores(), chunk.labels) for chunk in chunks]
    scores, labels = map(np.concatenate, zip(*parts, strict=True))
    threshold: float | HostArray
    if by_class:
        threshold = _class_thresholds(scores, labels, task.classes, alpha)
    else:
        threshold = threshold_score(scores, threshold_rank(len(scores), alpha))
    settings = (
        float(alpha),
        method,
        float(penalty),
        int(free_classes),
        float(temperature),
        int(seed),
    )
    return Calibration(threshold, task.classes, len(scores), *settings)


def _class_thresholds(
    scores: HostArray, labels: HostArray, classes: int, alpha: float
) -> HostArray:
    sizes = np.bincount(labels, minlength=classes)
    if len(rare := np.flatnonzero(sizes < rows_needed(alpha))):
        warn(
            f"alpha={alpha} needs {rows_needed(alpha)} val rows of each class. These classes have "
            f"fewer, and are in every set: {some([str(label) for label in rare])}."
        )
    parts = np.split(scores[np.argsort(labels, kind="stable")], sizes.cumsum()[:-1])
    return np.array([threshold_score(p, threshold_rank(len(p), alpha, warns=False)) for p in parts])
