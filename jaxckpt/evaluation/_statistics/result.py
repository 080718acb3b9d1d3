"""The dict that the analysis functions return, which prints as a table."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxckpt._display import html_table, number_text, printable

_Section: TypeAlias = tuple[Sequence[str], Sequence[Sequence[object]]]

_MAX_LINES = 60
_EXAMPLES_SHOWN = 10


class Result(dict[str, Any]):
    """A dict that prints as a table. It is a pytree, and is pickled as a plain dict."""

    def __init__(self, values: Mapping[str, Any], caption: str = "") -> None:
        super().__init__(values)
        self._caption = caption

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __repr__(self) -> str:
        tables = [_text_table(*section) for section in self._sections()]
        caption = [printable(self._caption)] if self._caption else []
        return "\n\n".join([*caption, *tables, *map(printable, self._notes())])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        sections = list(self._sections()) or [((), ())]
        captions = [self._caption, *[""] * (len(sections) - 1)]
        notes = [*[[]] * (len(sections) - 1), self._notes()]
        return "".join(
            html_table(caption, header, rows, below)
            for caption, (header, rows), below in zip(captions, sections, notes, strict=True)
        )

    def _sections(self) -> Iterator[_Section]:
        if "ids" in self and not _scalars(self):
            shown = range(min(len(self["ids"]), _EXAMPLES_SHOWN))
            yield list(self), [[_cell(column[row]) for column in self.values()] for row in shown]
            return
        cells = _scalars(self)
        intervals = {name: self.get("intervals", {}).get(name) for name in cells}
        header = ["", "value", "interval"][: 3 if any(intervals.values()) else 2]
        yield header, [[name, cells[name], _cell(intervals[name])][: len(header)] for name in cells]
        for column, slices in self.get("by", {}).items():
            yield _slices_section(column, slices)

    def _notes(self) -> list[str]:
        if "ids" in self and not _scalars(self):
            hidden = len(self["ids"]) - _EXAMPLES_SHOWN
            return [f"and {hidden:,} more rows"] if hidden > 0 else []
        others = [
            name for name in self if name not in (*_scalars(self), "by", "intervals", "metric")
        ]
        return [f"Also in this dict: {', '.join(map(str, others))}."] if others else []


def _flatten(result: Result) -> tuple[list[tuple[Any, Any]], Any]:
    return [(jax.tree_util.DictKey(key), value) for key, value in result.items()], tuple(result)


jax.tree_util.register_pytree_with_keys(
    Result, _flatten, lambda keys, values: Result(dict(zip(keys, values, strict=True)))
)


def _scalars(result: Mapping[str, Any]) -> dict[str, object]:
    """Returns the entries that fit a cell. The ids of a paired comparison are counted."""
    cells = {name: len(v) if name in ("fixed", "broken") else v for name, v in result.items()}
    return {name: _cell(v) for name, v in cells.items() if isinstance(v, numbers.Real | tuple)}


def _slices_section(column: str, slices: Mapping[Any, Mapping[str, Any]]) -> _Section:
    """Has a line for each slice, with its size and the first metric, or the whole comparison."""
    names = list(_scalars(next(iter(slices.values()))))
    is_paired = "difference" in names
    names = ["rows", "difference", "interval", "p_value"] if is_paired else names
    rows = []
    for key, result in slices.items():
        cells = _scalars(result)
        if "intervals" in result:
            cells["interval"] = _cell(result["intervals"][names[1]])
        rows.append((key, cells))
    if not is_paired:
        names = [*names[:2], "interval", *names[2:4]] if "interval" in rows[0][1] else names[:5]
    return [column, *names], [
        [_cell(str(k) if k is None else k), *map(c.get, names)] for k, c in rows
    ]


def _cell(value: Any) -> object:
    if isinstance(value, tuple):
        return interval_text(*value)
    if isinstance(value, np.ndarray) and value.ndim:
        return f"{value.dtype}{list(value.shape)}"
    value = value.item() if isinstance(value, np.generic) else value
    return "" if value is None else number_text(value)


def interval_text(low: float, high: float) -> str:
    return f"{low:.4g} to {high:.4g}"


def _text_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [[printable(cell) for cell in row] for row in (header, *rows[:_MAX_LINES])]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    more = [f"and {len(rows) - _MAX_LINES:,} more"] if len(rows) > _MAX_LINES else []
    return "\n".join([*padded, *more])
