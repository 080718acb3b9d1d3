"""Validates a classifier's logits and labels, and reads them one chunk of rows at a time."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxckpt._errors import CheckpointError, MismatchError, count, some
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._store.reader import PredictionReader

Predictions: TypeAlias = PredictionReader | Mapping[str, ArrayLike]
"""What the analysis functions take: a reader, or a dict of columns."""

_COLUMNS = ("logits", "labels")
_LOGITS_PER_CHUNK = 1 << 19
_MAX_ROWS_LISTED = 8


@dataclasses.dataclass(frozen=True)
class ClassifierChunk:
    """Consecutive rows of a classifier's predictions, all valid.

    Attributes:
        log_probs: The log-softmax of the logits, as `float64[rows, classes]`.
        labels: The true classes, as `int64[rows]`.
    """

    log_probs: HostArray
    labels: HostArray

    @functools.cached_property
    def true_log_prob(self) -> HostArray:
        """The log-probability of each row's true class."""
        return self.log_probs[np.arange(len(self.labels)), self.labels]

    @functools.cached_property
    def true_rank(self) -> HostArray:
        """How many classes rank above the true one. As in `argmax`, the lower class wins a tie."""
        true = self.true_log_prob[:, None]
        is_lower_class = np.arange(self.log_probs.shape[1]) < self.labels[:, None]
        is_above = (self.log_probs > true) | ((self.log_probs == true) & is_lower_class)
        return np.asarray(np.count_nonzero(is_above, axis=1))


class ClassifierOutputs:
    """The `logits` and `labels` columns of a reader or a dict.

    A single logit in each row is read as the logit of class 1, with 0 for class 0.

    Args:
        subject: What error messages call the predictions.
    """

    def __init__(self, predictions: Predictions, subject: str = "The predictions") -> None:
        if isinstance(predictions, PredictionReader):
            subject = f"{subject} in {predictions.path}"
        elif not isinstance(predictions, Mapping):
            raise CheckpointError(
                f"{subject} must be a PredictionReader or a dict, not a "
                f"{type(predictions).__name__}."
            )
        self._subject = subject
        # A table that never got a batch has no columns either, and is reported as empty.
        is_empty = isinstance(predictions, PredictionReader) and not len(predictions)
        self.rows = 0 if is_empty else self._open_columns(predictions)
        if not self.rows:
            raise CheckpointError(f"{subject} are empty: they have no rows.")
        self.classes: int = self._as_logits(self._logits[:1]).shape[1]

    def _open_columns(self, predictions: Predictions) -> int:
        """Finds the two columns without reading them, and returns their length."""
        if not all(name in predictions for name in _COLUMNS):
            raise MismatchError(
                f"{self._subject} need logits and labels, but their columns are {[*predictions]}."
            )
        self._reader = predictions if isinstance(predictions, PredictionReader) else None
        given: list[Any] = [predictions[name] for name in _COLUMNS]
        self._logits, self._labels = (c if hasattr(c, "shape") else np.asarray(c) for c in given)
        if not self._logits.shape or not self._labels.shape:
            raise MismatchError(
                f"{self._subject} need a row of logits and a label for each example."
            )
        if len(self._logits) != len(self._labels):
            raise MismatchError(
                f"{self._subject} have {len(self._logits):,} rows of logits, and "
                f"{len(self._labels):,} labels."
            )
        return len(self._logits)

    def chunks(self) -> Iterator[ClassifierChunk]:
        """Yields all rows in order. Invalid rows raise one error at the end, which lists them."""
        bad_logits = _BadRows("logits that are NaN or infinite")
        bad_labels = _BadRows(
            f"labels that are neither a class from 0 to {self.classes - 1} nor one-hot"
        )
        size = max(1, _LOGITS_PER_CHUNK // self.classes)
        for index, batch in enumerate(self._batches(size)):
            start = index * size
            logits, labels = self._as_logits(batch["logits"]), self._as_labels(batch["labels"])
            if logits.shape[1] != self.classes:
                raise MismatchError(
                    f"{self._subject} have {self.classes} classes in row 0, but {logits.shape[1]} "
                    f"in row {start:,}."
                )
            is_class = (labels >= 0) & (labels < self.classes) & (labels == labels.round())
            bad_logits.add(start, ~np.isfinite(logits).all(1))
            bad_labels.add(start, ~is_class)
            if not (bad_logits.total or bad_labels.total):
                yield ClassifierChunk(_log_softmax_in_place(logits), labels.astype(np.int64))
        problems = [str(bad) for bad in (bad_logits, bad_labels) if bad.total]
        if problems:
            raise CheckpointError(f"{self._subject} have {'; and '.join(problems)}.")

    def _batches(self, size: int) -> Iterator[Mapping[str, ArrayLike]]:
        if self._reader is not None:
            # Both columns in one read, so that each record batch is fetched once.
            return self._reader.batches(size, _COLUMNS)
        slices = (slice(start, start + size) for start in range(0, self.rows, size))
        return ({"logits": self._logits[rows], "labels": self._labels[rows]} for rows in slices)

    def _as_float64(self, values: ArrayLike, name: str) -> HostArray:
        array = np.asarray(values)
        try:
            array = np.stack(list(array)) if array.dtype == object else array
            if array.dtype.kind not in "cOSUMm":
                return array.astype(np.float64)
        except ValueError:
            pass
        raise MismatchError(
            f"{self._subject} need {name} that are real numbers, with the same shape in every row."
        )

    def _as_logits(self, values: ArrayLike) -> HostArray:
        logits = self._as_float64(values, "logits")
        if logits.shape[1:] in ((), (1,)):
            return np.stack([np.zeros(len(logits)), logits.ravel()], 1)
        if logits.ndim != 2 or not logits.shape[1]:
            raise MismatchError(
                f"{self._subject} need one logit per class, but each row has the shape "
                f"{list(logits.shape[1:])}."
            )
        return logits

    def _as_labels(self, values: ArrayLike) -> HostArray:
        """Returns class numbers as floats. A row of several values that is not one-hot is NaN."""
        labels = self._as_float64(values, "labels")
        if labels.shape[1:] in ((), (1,)):
            return labels.ravel()
        if labels.shape[1:] != (self.classes,):
            raise MismatchError(
                f"{self._subject} have {self.classes} classes, but each label has the shape "
                f"{list(labels.shape[1:])}."
            )
        is_one_hot = ((labels == 1).sum(1) == 1) & ((labels != 0).sum(1) == 1)
        return np.where(is_one_hot, labels.argmax(1), np.nan)


@dataclasses.dataclass
class _BadRows:
    """Counts the rows that have one problem, and remembers the first few for the error."""

    problem: str
    total: int = 0
    listed: list[str] = dataclasses.field(default_factory=list)

    def add(self, start: int, is_bad: ArrayLike) -> None:
        rows = np.flatnonzero(is_bad)
        self.total += len(rows)
        self.listed += [str(start + row) for row in rows[: _MAX_ROWS_LISTED - len(self.listed)]]

    def __str__(self) -> str:
        more = ", ..." if self.total > len(self.listed) else ""
        return f"{self.problem} in {count(self.total, 'row')}: {some(self.listed)}{more}"


def _log_softmax_in_place(logits: HostArray) -> HostArray:
    rows, top = np.arange(len(logits)), logits.argmax(1)
    logits -= logits[rows, top][:, None]
    others = np.exp(logits)
    others[rows, top] = 0
    # `log` of the whole sum would round every very confident row to exactly 0.
    logits -= np.log1p(others.sum(1, keepdims=True))
    return logits
