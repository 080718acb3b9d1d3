"""Cuts a table into batches that hold only the rows and positions that count."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from jaxckpt._errors import CheckpointError, MismatchError, count, some
from jaxckpt._formats.arrow import Rows
from jaxckpt._storage.threads import in_threads
from jaxckpt._tree.dtypes import EXTENDED, HostArray
from jaxckpt._tree.shards import Shape
from jaxckpt.evaluation._metrics.tables import InputTable

_T = TypeVar("_T")

_VALUES_PER_BATCH = 1 << 20
# Each position needs about this many numbers of working memory, however few scores it has.
_VALUES_PER_POSITION = 8
_BATCHES_AT_ONCE = 16
_MAX_ROWS_LISTED = 8


@dataclasses.dataclass
class CountedBatch:
    """Consecutive rows, with the positions that count laid out along one axis.

    A position is what one label describes: a token, a pixel, or one output of a regression. A
    classifier's row is one position. A row with no position that counts is left out.

    Attributes:
        rows: The rows' numbers in the table.
        sizes: The number of positions that count in each row.
        values: The arrays by role, such as `scores` and `labels`, with an entry for each position.
        is_counted: For every position of the piece that was read, whether it counts.
        piece: The columns as they were read, and `kept`, which of their rows are in this batch.
        problems: The numbers of the rows that are invalid, by what is wrong with them.
    """

    rows: HostArray
    sizes: HostArray
    values: Rows
    is_counted: HostArray
    piece: Rows
    kept: HostArray
    problems: dict[str, HostArray]

    @property
    def scores(self) -> HostArray:
        return self.values["scores"]

    @property
    def labels(self) -> HostArray:
        return self.values["labels"]

    @functools.cached_property
    def row_of_position(self) -> HostArray:
        """For each position, the index of its row in this batch."""
        return np.repeat(np.arange(len(self.rows)), self.sizes)

    def columns(self) -> Rows:
        """Returns this batch's rows as they are stored, with all their positions."""
        is_whole = self.kept.all()
        return {name: v if is_whole else v[self.kept] for name, v in self.piece.items()}

    def sum_by_row(self, values: HostArray) -> HostArray:
        return np.bincount(self.row_of_position, values, len(self.rows))

    def as_grid(self, values: HostArray, missing: float) -> HostArray:
        """Returns values by position as `[rows, positions]`, for rows of one length."""
        is_counted = self.is_counted.reshape(len(self.kept), -1)[self.kept]
        grid = np.full(is_counted.shape, missing, values.dtype)
        grid[is_counted] = values
        return grid

    def refuse(self, problem: str, is_bad: HostArray) -> None:
        """Marks the rows of some positions as invalid. One error lists them all, at the end."""
        if is_bad.any():
            self.problems[problem] = self.rows[np.unique(self.row_of_position[is_bad])]


@dataclasses.dataclass(frozen=True)
class BatchReader:
    """Reads the batches of a table.

    Attributes:
        columns: The name of the column for each role. `mask` is the role that selects positions.
        shapes: The shape of a row of each role, from the first row.
        axes: How many leading axes of a row are positions.
        extra_values: How many numbers the caller makes of each row, beyond those that are read.
    """

    table: InputTable
    rows: int
    columns: Mapping[str, str]
    shapes: Mapping[str, Shape]
    axes: int
    ignore_label: float | None
    extra_values: int = 0

    def with_room_for(self, sums: int) -> "BatchReader":
        """Returns a reader whose batches stay small with this many sums made of each row."""
        return dataclasses.replace(self, extra_values=4 * sums)

    def only_labels(self) -> "BatchReader":
        """Returns a reader of the same rows and positions that reads no scores, if it can."""
        if "labels" not in self.columns:
            return self
        columns = {role: name for role, name in self.columns.items() if role in ("labels", "mask")}
        return dataclasses.replace(self, columns=columns, extra_values=0)

    def first(self) -> CountedBatch:
        """Returns the first batch, to see what kind of values the columns hold."""
        return next(self.map(lambda batch: batch, threads=False))

    def counted_rows(self) -> HostArray:
        """Returns the numbers of the rows that count."""
        return np.concatenate(list(self.only_labels().map(lambda batch: batch.rows)))

    def map(
        self,
        function: Callable[[CountedBatch], _T],
        *,
        threads: bool = True,
        all_columns: bool = False,
    ) -> Iterator[_T]:
        """Yields the function's result for each batch, in order.

        Args:
            threads: Whether several threads may call the function, ahead of what is yielded.
            all_columns: Whether to read the columns that have no role as well.

        Raises:
            CheckpointError: At the end, if a batch has invalid rows, or no row counts.
        """

        def job(start: int, read: Callable[[], Rows]) -> tuple[dict[str, HostArray], list[_T]]:
            batch = self._batch(start, read())
            return batch.problems, [function(batch)] if len(batch.rows) else []

        names = self._names()
        if all_columns:
            names = [name for name in self.table.names if self.table.length(name) == self.rows]
        size = self._batch_rows(names if all_columns else ())
        # Rows so large that each is a batch of its own are not held several at a time.
        at_once = _BATCHES_AT_ONCE if threads and size > 1 else 1
        jobs = (functools.partial(job, *piece) for piece in self.table.pieces(names, size))
        bad_rows, is_empty = collections.defaultdict(list), True
        while window := list(itertools.islice(jobs, at_once)):
            for problems, results in in_threads(window):
                for problem, rows in problems.items():
                    bad_rows[problem].append(rows)
                is_empty &= not results
                yield from () if bad_rows else results
        if bad_rows:
            found = [_listed(problem, np.concatenate(rows)) for problem, rows in bad_rows.items()]
            raise CheckpointError(f"{self.table.subject} have {'; and '.join(found)}.")
        if is_empty:
            raise CheckpointError(
                f"{self.table.subject} have no rows that count: every one is masked, empty, or "
                f"has the label {self.ignore_label}."
            )

    def _names(self) -> list[str]:
        return list(dict.fromkeys(self.columns.values()))

    def _batch_rows(self, names: Sequence[str] = ()) -> int:
        shapes = [self.shapes[role] for role in self.columns]
        shapes += [self.table.row_shape(name) for name in names]
        positions = math.prod(shapes[0][: self.axes])
        values = max(*map(math.prod, shapes), _VALUES_PER_POSITION * positions, self.extra_values)
        return max(1, _VALUES_PER_BATCH // max(values, 1))

    def _batch(self, start: int, piece: Rows) -> CountedBatch:
        roles = [role for role in self.columns if role != "mask"]
        flat = {role: self._flattened(role, start, piece[self.columns[role]]) for role in roles}
        values = {role: array for role, (array, _) in flat.items()}
        shapes = flat[roles[0]][1]
        for role, (_, others) in flat.items():
            self._check_positions(start, shapes, others, role)
        sizes, problems = shapes.prod(1), {}
        row_of_position = np.repeat(np.arange(len(sizes)), sizes)
        is_counted = np.ones(len(row_of_position), bool)
        if "mask" in self.columns:
            mask = self._mask(start, piece[self.columns["mask"]], shapes)
            is_counted, is_bad = mask == 1, (mask != 0) & (mask != 1)
            if is_bad.any():
                bad_rows = start + np.unique(row_of_position[is_bad])
                problems["a mask that is neither true nor false"] = bad_rows
        if "labels" in values:
            is_counted &= ~self._is_ignored(values["labels"])
        if not is_counted.all():
            values = {role: array[is_counted] for role, array in values.items()}
            sizes = np.bincount(row_of_position[is_counted], minlength=len(sizes))
        kept = sizes > 0
        rows = start + np.flatnonzero(kept)
        return CountedBatch(rows, sizes[kept], values, is_counted, piece, kept, problems)

    def _is_ignored(self, labels: HostArray) -> HostArray:
        ignored = math.nan if self.ignore_label is None else self.ignore_label
        if labels.ndim == 1:
            return np.asarray(labels == ignored)
        is_ignored = (labels == ignored).all(1)
        if ignored in range(labels.shape[1]):
            is_ignored |= labels[:, int(ignored)] == 1
        # `jax.nn.one_hot` turns a void pixel or a padded token into zeros.
        return np.asarray(is_ignored | ~labels.any(1) if self.axes else is_ignored)

    def _mask(self, start: int, column: HostArray, shapes: HostArray) -> HostArray:
        """Returns the mask for each position. One with fewer axes is repeated over the others."""
        mask, mask_shapes = self._flattened("mask", start, column)
        axes = mask_shapes.shape[1]
        self._check_positions(start, shapes[:, :axes], mask_shapes, "mask")
        if axes == self.axes:
            return mask
        return np.repeat(mask, np.repeat(shapes[:, axes:].prod(1), mask_shapes.prod(1)))

    def _flattened(self, role: str, start: int, column: HostArray) -> tuple[HostArray, HostArray]:
        """Returns a column with one entry per position, and the shape of each row's positions."""
        expected = self.shapes[role]
        axes = min(self.axes, len(expected))
        if role == "mask":
            axes = min(axes, len(without_last_one(expected)))
        item = expected[axes:]
        is_ragged = column.dtype == object and np.ndim(column[0]) > 0 and column.ndim == 1
        blocks = [np.asarray(row)[None] for row in column] if is_ragged else [column]
        for index, block in enumerate(blocks):
            is_wrong = block.ndim != 1 + len(expected) or block.shape[1 + axes :] != item
            # A sequence may be empty, but a classifier's row of scores may not.
            if is_wrong and (block.size or not axes):
                raise MismatchError(
                    f"{self.table.subject} need {self.columns[role]} that are real numbers, with "
                    f"the same shape in every row. The first row has {list(expected)}, but row "
                    f"{start + index:,} has {list(block.shape[1:])}."
                )
        shapes = [block.shape[1 : 1 + axes] if block.size else (0,) * axes for block in blocks]
        flat = [block.reshape(-1, *without_last_one(item)) for block in blocks if block.size]
        flat = flat or [np.zeros((0, *without_last_one(item)))]
        values = self._numbers(role, flat[0] if len(flat) == 1 else np.concatenate(flat))
        by_block = np.array(shapes, np.int64).reshape(len(blocks), axes)
        return values, np.broadcast_to(by_block, (len(column), axes))

    def _numbers(self, role: str, values: HostArray) -> HostArray:
        if values.dtype.name in EXTENDED or values.dtype == np.float16:
            return values.astype(np.float32)
        if values.dtype.kind in "biuf":
            return values
        if values.dtype == object and all(map(_is_number_or_none, values.flat)):
            return values.astype(np.float64)
        raise MismatchError(
            f"{self.table.subject} need {self.columns[role]} that are real numbers, with the same "
            "shape in every row. Replace any names of classes with their numbers."
        )

    def _check_positions(self, start: int, first: HostArray, other: HostArray, role: str) -> None:
        differing = np.flatnonzero((first != other).any(1))
        if len(differing):
            row, name = differing[0], next(iter(self.columns.values()))
            raise MismatchError(
                f"{self.table.subject} have {name} for {first[row].tolist()} positions in row "
                f"{start + row:,}, but {self.columns[role]} for {other[row].tolist()}."
            )


def without_last_one(shape: Shape) -> Shape:
    """Drops a last axis of length 1, so that `(n, 1)` means the same as `(n,)`."""
    return shape[:-1] if shape[-1:] == (1,) else shape


def _is_number_or_none(value: object) -> bool:
    return value is None or isinstance(value, int | float | np.integer | np.floating | np.bool_)


def _listed(problem: str, rows: HostArray) -> str:
    more = ", ..." if len(rows) > _MAX_ROWS_LISTED else ""
    listed = some([str(row) for row in rows[:_MAX_ROWS_LISTED]])
    return f"{problem} in {count(len(rows), 'row')}: {listed}{more}"
