"""The errors of predicted numbers."""

import numpy as np

from jaxckpt._errors import warn
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._metrics.batches import BatchReader, CountedBatch
from jaxckpt.evaluation._metrics.groups import mean_or_nan
from jaxckpt.evaluation._metrics.tasks import SUMS, Records, Scale, Task, TaskInputs

# Labels count as constant if their variance is this small a part of the sum that it came from.
_ROUNDING = 1e-12
_ROWS_FOR_COLUMN_MEANS = 30
_SHARE_WITHIN_COLUMNS = 0.75


class Regression(Task):
    """Its sums are, by output: positions, squared and absolute errors, labels and squared labels.

    The columns of a `[rows, outputs]` matrix with no gaps are separate outputs, as they are for
    scikit-learn. In any other shape, all positions that count are pooled as one output.
    """

    name = "regression"

    def __init__(self, inputs: TaskInputs) -> None:
        super().__init__(inputs)
        self._outputs = _output_count(inputs.reader)
        self.width = 5 * self._outputs
        self.reader = inputs.reader.with_room_for(self.width)
        positive = dict.fromkeys(("mse", "rmse", "mae"), Scale.POSITIVE)
        self.metrics = positive | {"r2": Scale.AT_MOST_ONE}
        # Labels are summed relative to the first, so that their variance does not cancel away.
        first = inputs.reader.only_labels().first().labels[: self._outputs]
        self._origin = np.nan_to_num(first.astype(np.float64), posinf=0, neginf=0)

    def accumulate(self, batch: CountedBatch) -> Records:
        scores, labels = (
            values.astype(np.float64).reshape(-1, self._outputs)
            for values in (batch.scores, batch.labels)
        )
        batch.refuse("predictions that are NaN or infinite", ~np.isfinite(batch.scores))
        batch.refuse("labels that are NaN or infinite", ~np.isfinite(batch.labels))
        starts = (batch.sizes.cumsum() - batch.sizes) // self._outputs
        with np.errstate(invalid="ignore", over="ignore"):
            errors, centred = np.abs(scores - labels), labels - self._origin
            terms = (np.ones_like(errors), errors**2, errors, centred, centred**2)
            sums = [np.add.reduceat(term, starts) for term in terms]
        return {SUMS: np.concatenate(sums, axis=1), "loss": sums[1].sum(1) / batch.sizes}

    def finish(self, sums: HostArray) -> Records:
        count, squared, absolute, total, squares = np.split(sums, 5, axis=-1)
        # Subtracting one sum from another can leave a rounding error below 0.
        mse = mean_or_nan(np.maximum(squared, 0), count)
        variance = mean_or_nan(squares, count) - mean_or_nan(total, count) ** 2
        varies = variance * count > _ROUNDING * squares
        r2 = np.where(varies, 1 - mse / np.where(varies, variance, 1), mse == 0)
        return {
            "mse": mse.mean(-1),
            "rmse": np.sqrt(mse).mean(-1),
            "mae": mean_or_nan(absolute, count).mean(-1),
            "r2": np.where(count > 1, r2, np.nan).mean(-1),
        }

    def examples(self, batch: CountedBatch) -> Records:
        predicted = batch.columns()[self.reader.columns["scores"]]
        return {"predicted": predicted, **super().examples(batch)}


def _output_count(reader: BatchReader) -> int:
    """Returns the number of separate outputs. It warns if `ignore_label` may be a real label."""
    name, ignored = reader.columns["labels"], reader.ignore_label

    def summary(batch: CountedBatch) -> tuple[bool, set[int], float]:
        stored = batch.piece[name]
        has_ignored = stored.dtype != object and bool((stored == ignored).any())
        return has_ignored, set(np.unique(batch.sizes).tolist()), float(batch.labels.min())

    has_ignored, sizes, lowest = zip(*reader.only_labels().map(summary), strict=True)
    if ignored is not None and any(has_ignored) and min(lowest) < ignored:
        warn(
            f"{reader.table.subject} have labels of exactly {ignored}, which were left out, and "
            "lower ones too. If they are all real values, pass ignore_label=None."
        )
    shape = reader.shapes["labels"]
    if reader.axes != 1 or set().union(*sizes) == {shape[0]}:
        return shape[0] if reader.axes == 1 else 1
    if _columns_differ_in_mean(reader.only_labels().first(), name):
        warn(
            f"{reader.table.subject} have masked values, so all columns of {name!r} are pooled as "
            "one output. Their means differ, which inflates r2. If they are separate outputs, "
            "evaluate each on its own."
        )
    return 1


def _columns_differ_in_mean(batch: CountedBatch, name: str) -> bool:
    """Whether the differences between a matrix's columns make up much of its variance."""
    if batch.piece[name].dtype == object or len(batch.rows) < _ROWS_FOR_COLUMN_MEANS:
        return False
    grid = np.ma.masked_invalid(batch.as_grid(batch.labels.astype(np.float64), np.nan))
    return bool((grid - grid.mean(0)).var() < _SHARE_WITHIN_COLUMNS * grid.var())
