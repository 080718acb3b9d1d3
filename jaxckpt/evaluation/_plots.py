"""Pictures of a run and of its predictions. Each draws on `ax` or a new figure, and returns it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxckpt._checkpoint.checkpoint import Checkpoint
from jaxckpt._display import analysis_library
from jaxckpt._errors import CheckpointError, MismatchError, NotFoundError, choices
from jaxckpt._run.keep import ranked
from jaxckpt._run.opening import existing
from jaxckpt._run.run import Run, not_abandoned, stored_keep
from jaxckpt._storage.location import PathLike
from jaxckpt.evaluation._metrics.multiclass import evaluate

_MOST_LABELLED = 25


def _axes(ax: Any, size: tuple[float, float] = (5.5, 3.8)) -> Any:
    if ax is not None:
        return ax
    pyplot = analysis_library("matplotlib.pyplot", "Plotting")
    return pyplot.subplots(figsize=size, layout="constrained")[1]


def _plain(text: object) -> str:
    """Keeps matplotlib from reading a user's text as mathematics."""
    return str(text).replace("$", r"\$")


def _metrics(predictions: Any) -> Mapping[str, Any]:
    is_result = isinstance(predictions, Mapping) and "reliability" in predictions
    return predictions if is_result else evaluate(predictions)


def plot_history(run: Checkpoint | PathLike, metric: str | None = None, *, ax: Any = None) -> Any:
    """Plots a metric over the kept saves, and marks the one that `restore("best")` gives.

    Args:
        metric: By default, the one that the run's `Keep` names, else its first.
    """
    found = Run(existing(run._run.root.path if isinstance(run, Checkpoint) else run))
    summaries = not_abandoned(found.summaries())
    saves, keep = [summary.info for summary in summaries.values()], stored_keep(summaries)
    names = list(dict.fromkeys(name for save in saves for name in save.metrics))
    if not names:
        raise NotFoundError(f"No save in {found.root} has metrics.")
    metric = metric or (keep.metric if keep else None) or names[0]
    values = {s.step: v for s in saves if isinstance(v := s.metrics.get(metric), int | float)}
    if not values:
        raise NotFoundError(
            f"No save in {found.root} has a number for {metric!r}. {choices(metric, names)}"
        )
    ax, steps = _axes(ax), sorted(values)
    ax.plot(steps, [values[step] for step in steps], marker="." if len(steps) < 100 else None)
    for best in ranked(saves, keep)[:1] if keep else ():
        if isinstance(value := best.metrics.get(metric), int | float):
            ax.plot(best.step, value, "*", markersize=15, label=f"best save: {best.step}")
            ax.legend()
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="epoch" if saves[-1].step == saves[-1].epoch else "step", ylabel=_plain(metric))
    return ax


def plot_reliability(predictions: Any, *, ax: Any = None) -> Any:
    """Plots accuracy against confidence, from what `evaluate` takes or returns."""
    result, ax = _metrics(predictions), _axes(ax, (4.5, 4.5))
    rows, accuracy, confidence = (
        result["reliability"][k] for k in ("rows", "accuracy", "confidence")
    )
    ax.plot([0, 1], [0, 1], "--", color="grey", linewidth=1, label="calibrated")
    share, edges = rows / rows.sum(), np.linspace(0, 1, len(rows) + 1)
    ax.stairs(share, edges, fill=True, color="lightgrey", label="share of examples")
    ax.plot(confidence[rows > 0], accuracy[rows > 0], "o-", label="accuracy", clip_on=False)
    ax.set(xlabel="confidence", xlim=(0, 1), ylim=(0, 1), title=f"ECE {result['ece']:.3f}")
    ax.legend(loc="best")
    return ax


def plot_confusion(predictions: Any, *, names: Sequence[str] | None = None, ax: Any = None) -> Any:
    """Plots how each true class was predicted, from what `evaluate` takes or returns."""
    counts = _metrics(predictions)["confusion"]
    if counts is None:
        raise CheckpointError("There are too many classes for a confusion matrix.")
    if names is not None and len(names) != len(counts):
        raise MismatchError(f"There are {len(names)} names, for {len(counts)} classes.")
    ax, shares = _axes(ax, (5.6, 4.7)), counts / np.maximum(counts.sum(1, keepdims=True), 1)
    image = ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    ax.figure.colorbar(image, ax=ax, label="share of the true class")
    if len(counts) <= _MOST_LABELLED:
        ticks = range(len(counts))
        labels = [_plain(name) for name in (ticks if names is None else names)]
        slant = {"rotation": 45, "ha": "right"} if max(map(len, labels)) > 2 else {}
        ax.set_xticks(ticks, labels, **slant)
        ax.set_yticks(ticks, labels)
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            ax.text(
                column, row, counts[row, column], ha="center", va="center", size=7, color=colour
            )
    ax.set(xlabel="predicted class", ylabel="true class")
    return ax


def plot_set_sizes(result: Mapping[str, Any], *, ax: Any = None) -> Any:
    """Plots how many classes the sets hold, from what `conformal` returns."""
    if not isinstance(result, Mapping) or "size_shares" not in result:
        raise CheckpointError("plot_set_sizes takes the result of jaxckpt.conformal.")
    ax, shares = _axes(ax), np.trim_zeros(result["size_shares"], "b")
    ax.bar(range(len(shares)), shares)
    ax.locator_params(axis="x", integer=True)
    title = f"coverage {result['coverage']:.1%}, mean size {result['size']:.2f}"
    ax.set(xlabel="classes in the set", ylabel="share of examples", title=title)
    return ax
