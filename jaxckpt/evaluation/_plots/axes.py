"""What all plots share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jaxckpt._display import analysis_library

if TYPE_CHECKING:
    from matplotlib.axes import Axes  # type: ignore[import-not-found, unused-ignore]


def axes_or_new(ax: Axes | None, size: tuple[float, float] = (5.5, 3.8)) -> Axes:
    if ax is None:
        pyplot = analysis_library("matplotlib.pyplot", "Plotting")
        ax = pyplot.subplots(figsize=size, layout="constrained")[1]
    return ax


def escaped(text: object) -> str:
    """Keeps Matplotlib from reading text between dollar signs as mathematics."""
    return str(text).replace("$", r"\$")
