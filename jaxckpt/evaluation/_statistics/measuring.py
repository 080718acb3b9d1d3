"""Makes one pass over a table, and estimates the metrics of any slice from what it kept."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxckpt._errors import CheckpointError, MismatchError
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._metrics.batches import CountedBatch, without_last_one
from jaxckpt.evaluation._metrics.tasks import SUMS, Records, Scale, Task
from jaxckpt.evaluation._statistics.slices import Partition

UserMetrics: TypeAlias = Mapping[str, Callable[[dict[str, HostArray]], ArrayLike]]
"""The `metrics` argument: functions by name, which return a value for each row of a batch."""

_USER = "user:"


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A metric on some rows.

    Attributes:
        changes: For each cluster or bucket of rows, the metric less its value without them.
        trials: The number of independent observations to assume if the metric does not vary.
        row_values: The values whose mean the metric is, if it is one.
    """

    value: Any
    changes: HostArray
    trials: float
    row_values: HostArray | None = None


@dataclasses.dataclass(frozen=True)
class SliceEstimates:
    rows: int
    records: Records
    sums: HostArray
    metrics: dict[str, Estimate]


class Measurements:
    """The records of all rows that count.

    Args:
        partitions: Those that will be asked for, other than the one of all rows in one bucket.

    Attributes:
        scales: The scalar metrics, the user's included.
    """

    def __init__(
        self, task: Task, metrics: UserMetrics | None, partitions: Sequence[Partition] = ()
    ) -> None:
        self._task, self._functions = task, _checked(metrics, task)
        # For a task whose records are added up as they are read: the sums in each cell of each
        # partition, and under None those of all rows.
        self._sums: dict[Partition | None, HostArray] = {}
        self.rows = 0
        stored: Records = {}
        is_plain = not self._functions
        for records in task.reader.map(
            self._accumulate, threads=is_plain, all_columns=not is_plain
        ):
            rows = slice(self.rows, self.rows + len(next(iter(records.values()))))
            self.rows = rows.stop
            if SUMS in records:
                self._add_sums(records.pop(SUMS), rows, partitions)
            for name, values in records.items():
                if name not in stored:
                    stored[name] = np.empty((task.reader.rows, *values.shape[1:]), values.dtype)
                stored[name][rows] = values
        self.records = {name: values[: self.rows] for name, values in stored.items()}
        self.scales = dict(task.metrics)
        for name in self._functions:
            values = self.records[_USER + name]
            is_share = bool(((values == 0) | (values == 1)).all())
            self.records[_USER + name] = values.astype(bool) if is_share else values
            self.scales[name] = Scale.SHARE if is_share else Scale.ANY

    def _accumulate(self, batch: CountedBatch) -> Records:
        records = self._task.accumulate(batch)
        for name, function in () if batch.problems else self._functions.items():
            # Copies, so that a function that changes its batch changes nothing else.
            values = np.asarray(function({n: v.copy() for n, v in batch.columns().items()}))
            shapes = (values.shape, without_last_one(values.shape))
            if (len(batch.rows),) not in shapes or not np.can_cast(values.dtype, np.float64):
                raise MismatchError(
                    f"The metric {name!r} must return one number for each row. For a batch of "
                    f"{len(batch.rows):,} rows, it returned {values.dtype}{list(values.shape)}."
                )
            records[_USER + name] = values.astype(np.float64).reshape(-1)
        return records

    def _add_sums(self, sums: HostArray, rows: slice, partitions: Sequence[Partition]) -> None:
        width = sums.shape[1]
        if not self._sums:
            self._sums = {each: np.zeros((each.first_cells[-1], width)) for each in partitions}
        self._sums[None] = self._sums.get(None, 0) + sums.sum(0, keepdims=True)
        for partition in partitions:
            places = partition.cell_of_row[rows, None] * width + np.arange(width)
            np.add.at(self._sums[partition].reshape(-1), places.ravel(), sums.ravel())

    def overall(self) -> SliceEstimates:
        """Returns the estimates for all rows, without what an interval needs."""
        bucket = np.zeros(self.rows, np.int64)
        sums = self._sums[None] if self._sums else self._task.merge(self.records, bucket, 1)
        return self._estimates(self.records, self.rows, sums, None)

    def by_slice(self, partition: Partition) -> Iterator[SliceEstimates]:
        for rows, cells in partition.slices():
            records = {name: values[rows] for name, values in self.records.items()}
            bucket = partition.cell_of_row[rows] - cells.start
            if self._sums:
                sums = self._sums[partition][cells.start : cells.stop]
            else:
                sums = self._task.merge(records, bucket, len(cells))
            clusters = partition.cluster_of_row
            clusters = (
                None if clusters is None else np.unique(clusters[rows], return_inverse=True)[1]
            )
            yield self._estimates(records, len(bucket), sums, clusters)

    def _estimates(
        self, records: Records, rows: int, sums: HostArray, clusters: HostArray | None
    ) -> SliceEstimates:
        """Estimates each metric, from `[buckets, width]` sums and the cluster of each row."""
        total, nothing = sums.sum(0), np.zeros(0)
        sizes = nothing if clusters is None else np.bincount(clusters)
        trials, found = self._task.trials(total), {}
        row_values = self._task.row_values(records)
        row_values |= {name: records[_USER + name] for name in self._functions}
        with np.errstate(invalid="ignore", divide="ignore"):
            without = self._task.finish(total - sums) if len(sizes) > 1 else {}
            for name, value in self._task.finish(total).items():
                changes = value - without[name] if without else nothing
                found[name] = Estimate(value, changes, min(trials.get(name, rows), len(sizes)))
            for name, values in row_values.items():
                mean, changes = values.mean(dtype=np.float64), nothing
                if clusters is not None and len(sizes) > 1:
                    changes = np.bincount(clusters, values - mean) / (rows - sizes)
                independent = min(trials.get(name, rows), len(sizes))
                found[name] = Estimate(mean, changes, independent, values)
        return SliceEstimates(rows, records, total, found)


def _checked(metrics: UserMetrics | None, task: Task) -> UserMetrics:
    given: Any = {} if metrics is None else metrics
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and callable(function) for name, function in given.items()
    ):
        raise CheckpointError(
            f"metrics must be a dict from a name to a function of a batch, not {metrics!r:.80}."
        )
    for name in given.keys() & {*task.metrics, "rows", "by", "intervals", "calibration_gaps"}:
        raise CheckpointError(f"The result already has {name!r}. Give your metric another name.")
    return given
