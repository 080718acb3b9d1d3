"""A metric, or a paired difference, in each slice."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxckpt._display import number_text, printable
from jaxckpt._errors import CheckpointError, choices
from jaxckpt.evaluation._plots.axes import axes_or_new, escaped

if TYPE_CHECKING:
    from matplotlib.axes import Axes  # type: ignore[import-not-found, unused-ignore]

_MAX_SLICES = 40
_MAX_NAME_LENGTH = 30


def plot_slices(
    result: Mapping[str, Any],
    metric: str | None = None,
    *,
    by: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plots a metric in each slice, with its interval, beside its value for all rows.

    Of more than 40 slices, it draws those with the 20 lowest and the 20 highest values.

    Args:
        result: The result of `evaluate` or `paired`, called with `by=`.
        metric: By default, the task's first metric, or the `difference` of a paired comparison.
        by: The column whose slices are drawn. By default, the first.
        ax: The Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> table = {"logits": [1.0, -1.0, 2.0, 3.0], "labels": [1, 1, 1, 1], "site": list("aabb")}
        >>> ax = jaxckpt.evaluation.plot_slices(jaxckpt.evaluate(table, by="site", interval=0.95))
        >>> [label.get_text() for label in ax.get_yticklabels()]
        ['a (2)', 'b (2)']
    """
    if not isinstance(result, Mapping) or "rows" not in result or not result.get("by"):
        raise CheckpointError("plot_slices takes the result of evaluate or paired, with by=.")
    by = next(iter(result["by"])) if by is None else by
    if by not in result["by"]:
        raise CheckpointError(f"The result has no slices by {by!r}. {choices(by, result['by'])}")
    slices = list(result["by"][by].items())
    names = [name for name, value in slices[0][1].items() if isinstance(value, float)]
    metric = metric or ("difference" if "p_value" in result else names[0])
    if metric not in names:
        raise CheckpointError(f"The slices have no metric {metric!r}. {choices(metric, names)}")
    title = ""
    if len(slices) > _MAX_SLICES:
        title = f"the lowest and highest of {len(slices):,} slices"
        slices = sorted(
            (s for s in slices if not np.isnan(s[1][metric])), key=lambda s: s[1][metric]
        )
        del slices[_MAX_SLICES // 2 : max(len(slices) - _MAX_SLICES // 2, 0)]
    ax, places = axes_or_new(ax, (5.5, 1.2 + 0.28 * len(slices))), np.arange(len(slices))
    (dots,) = ax.plot([found[metric] for _, found in slices], places, "o")
    bounds = [_interval(found, metric) for _, found in slices]
    ax.hlines(places, *np.reshape(bounds, (-1, 2)).T, color=dots.get_color())
    ax.axvline(result[metric], linestyle="--", color="grey", linewidth=1, label="all rows")
    if metric == "difference":
        ax.axvline(0, color="black", linewidth=0.8)
    ax.set_yticks(places, [f"{_name(key)} ({found['rows']:,})" for key, found in slices])
    xlabel = "second minus first" if metric == "difference" else escaped(metric)
    ax.set(xlabel=xlabel, ylabel=f"{escaped(by)} (rows)", title=title)
    ax.set_ylim(len(slices) - 0.5, -0.5)
    ax.legend(loc="best")
    return ax


def _interval(found: Mapping[str, Any], metric: str) -> Any:
    intervals = (
        {"difference": found["interval"]} if "p_value" in found else found.get("intervals", {})
    )
    return intervals.get(metric, (np.nan, np.nan))


def _name(key: object) -> str:
    text = printable(number_text(key))
    return escaped(text if len(text) <= _MAX_NAME_LENGTH else f"{text[: _MAX_NAME_LENGTH - 1]}…")
