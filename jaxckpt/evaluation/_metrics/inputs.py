"""Logits and labels from a reader or a dict, checked, as log-probabilities a chunk at a time."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxckpt._errors import CheckpointError, MismatchError, count, some
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._store.reader import PredictionReader

_CHUNK_VALUES = 1 << 19
_ROWS_NAMED = 8


class ClassifierOutputs:
    """A classifier's predictions. One logit a row is taken for that of class 1 against class 0."""

    def __init__(self, predictions: Any, what: str = "The predictions") -> None:
        if not isinstance(predictions, PredictionReader | Mapping):
            raise CheckpointError(
                f"{what} must be a PredictionReader or a dict, not a {type(predictions).__name__}."
            )
        self._reader = predictions if isinstance(predictions, PredictionReader) else None
        self._what = f"{what} in {self._reader.path}" if self._reader is not None else what
        if self._reader is not None and not len(self._reader):
            raise CheckpointError(f"{self._what} are empty: they have no rows.")
        if "logits" not in predictions or "labels" not in predictions:
            raise MismatchError(f"{self._what} need logits and labels, and have {[*predictions]}.")
        self._columns: list[Any] = [predictions[name] for name in ("logits", "labels")]
        self._columns = [c if hasattr(c, "shape") else np.asarray(c) for c in self._columns]
        if not all(column.shape for column in self._columns):
            raise MismatchError(f"{self._what} need a row of logits and a label for each example.")
        self.rows, labelled = map(len, self._columns)
        if self.rows != labelled:
            raise MismatchError(
                f"{self._what} have {self.rows:,} rows of logits, and {labelled:,} labels."
            )
        if not self.rows:
            raise CheckpointError(f"{self._what} are empty: they have no rows.")
        self.classes = self._logits(self._columns[0][:1]).shape[1]

    def _numbers(self, values: Any, name: str) -> HostArray:
        array = np.asarray(values)
        try:
            array = np.stack(list(array)) if array.dtype == object else array
            if array.dtype.kind not in "cOSUMm":
                return array.astype(np.float64)
        except ValueError:
            pass
        raise MismatchError(f"{self._what} need {name} that are real numbers, in one shape.")

    def _logits(self, values: Any) -> HostArray:
        logits = self._numbers(values, "logits")
        if logits.shape[1:] in ((), (1,)):
            return np.stack([np.zeros(len(logits)), logits.ravel()], 1)
        if logits.ndim != 2 or not logits.shape[1]:
            raise MismatchError(
                f"{self._what} need one logit a class in each row, not {list(logits.shape[1:])}."
            )
        return logits

    def _labels(self, values: Any) -> HostArray:
        """Returns class numbers, with NaN for each row that is not one-hot."""
        labels = self._numbers(values, "labels")
        if labels.shape[1:] in ((), (1,)):
            return labels.ravel()
        if labels.shape[1:] != (self.classes,):
            raise MismatchError(
                f"{self._what} have {self.classes} classes, and labels of {list(labels.shape[1:])}."
            )
        is_one_hot = ((labels == 1).sum(1) == 1) & ((labels != 0).sum(1) == 1)
        return np.where(is_one_hot, labels.argmax(1), np.nan)

    def chunks(self) -> Iterator[tuple[HostArray, HostArray]]:
        """Yields log-probabilities and labels. Bad rows are one error, once all have been seen."""
        bad_logits = _BadRows("logits that are NaN or infinite")
        bad_labels = _BadRows(f"labels that are no class from 0 to {self.classes - 1}, nor one-hot")
        size = max(1, _CHUNK_VALUES // self.classes)
        for start in range(0, self.rows, size):
            if self._reader is not None:
                rows = range(self.rows)[start : start + size]
                given = list(self._reader._table.read(["logits", "labels"], rows).values())
            else:
                given = [column[start : start + size] for column in self._columns]
            logits, labels = self._logits(given[0]), self._labels(given[1])
            if logits.shape[1] != self.classes:
                raise MismatchError(f"{self._what} have another number of logits in row {start:,}.")
            bad_logits.add(start, ~np.isfinite(logits).all(1))
            bad_labels.add(
                start, ~((labels >= 0) & (labels < self.classes) & (labels == labels.round()))
            )
            if not (bad_logits.total or bad_labels.total):
                yield _log_softmax(logits), labels.astype(np.int64)
        if problems := [str(bad) for bad in (bad_logits, bad_labels) if bad.total]:
            raise CheckpointError(f"{self._what} have {'; and '.join(problems)}.")


@dataclasses.dataclass
class _BadRows:
    problem: str
    total: int = 0
    first: list[str] = dataclasses.field(default_factory=list)

    def add(self, start: int, is_bad: Any) -> None:
        rows = np.flatnonzero(is_bad)
        self.total += len(rows)
        self.first += [str(start + row) for row in rows[: _ROWS_NAMED - len(self.first)]]

    def __str__(self) -> str:
        more = ", ..." if self.total > len(self.first) else ""
        return f"{self.problem} in {count(self.total, 'row')}: {some(self.first)}{more}"


def _log_softmax(logits: HostArray) -> HostArray:
    """Works in place. `log1p` keeps confident rows apart, where `log` would round them all to 0."""
    rows, top = np.arange(len(logits)), logits.argmax(1)
    logits -= logits[rows, top][:, None]
    others = np.exp(logits)
    others[rows, top] = 0
    logits -= np.log1p(others.sum(1, keepdims=True))
    return logits


def class_groups(groups: Any, classes: int) -> tuple[list[Any], HostArray]:
    """Returns the groups in order, and the position among them of each class's."""
    if isinstance(groups, Mapping):
        groups = [groups[label] for label in range(classes) if label in groups]
    given = np.asarray(groups)
    if given.shape != (classes,) or given.dtype == object:
        raise MismatchError(f"groups must give a number or a name for each of {classes} classes.")
    names, positions = np.unique(given, return_inverse=True)
    return names.tolist(), positions


def by_group(totals: HostArray, positions: HostArray) -> HostArray:
    """Adds up the first axis, which has an entry for each class."""
    result = np.zeros((positions.max() + 1, *totals.shape[1:]), totals.dtype)
    np.add.at(result, positions, totals)
    return result


def mean(total: Any, rows: Any) -> Any:
    """Gives NaN for what has no rows."""
    with np.errstate(invalid="ignore"):
        return total / rows
