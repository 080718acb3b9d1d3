"""Matplotlib plots of a run's history and of its predictions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxckpt._checkpoint.checkpoint import Checkpoint
from jaxckpt._display import analysis_library
from jaxckpt._errors import CheckpointError, MismatchError, NotFoundError, choices
from jaxckpt._run.keep import ranked
from jaxckpt._run.opening import existing
from jaxckpt._run.run import Run, not_abandoned, stored_keep
from jaxckpt._storage.location import PathLike
from jaxckpt.evaluation._metrics.inputs import Predictions
from jaxckpt.evaluation._metrics.multiclass import MAX_CONFUSION_CLASSES, evaluate

if TYPE_CHECKING:
    from matplotlib.axes import Axes  # type: ignore[import-not-found, unused-ignore]

_MAX_LABELLED_CLASSES = 25


def _axes(ax: Axes | None, size: tuple[float, float] = (5.5, 3.8)) -> Axes:
    if ax is None:
        pyplot = analysis_library("matplotlib.pyplot", "Plotting")
        ax = pyplot.subplots(figsize=size, layout="constrained")[1]
    return ax


def _escaped(text: object) -> str:
    """Keeps Matplotlib from reading text between dollar signs as mathematics."""
    return str(text).replace("$", r"\$")


def _evaluated(predictions: Predictions | Mapping[str, Any]) -> Mapping[str, Any]:
    """Calls `evaluate`, unless the argument is already its result."""
    if isinstance(predictions, Mapping) and "reliability" in predictions:
        return predictions
    return evaluate(predictions)


def plot_history(
    run: Checkpoint | PathLike, metric: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plots a metric over a run's kept saves, and marks the save that `restore("best")` picks.

    Args:
        run: A `Checkpoint`, or the run's folder.
        metric: A key of the `metrics` passed to `save`. By default, the metric of the run's `Keep`
            policy, or the first stored metric if the policy names none.
        ax: The Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> ckpt = jaxckpt.Checkpoint("runs/a")
        >>> for step, loss in enumerate([0.9, 0.5, 0.6]):
        ...     ckpt.save(jaxckpt.State(params=jnp.ones(2), step=step), metrics={"loss": loss})
        >>> jaxckpt.evaluation.plot_history(ckpt).get_ylabel()
        'loss'
    """
    found = Run(existing(run._run.root.path if isinstance(run, Checkpoint) else run))
    summaries = not_abandoned(found.summaries())
    saves, keep = [summary.info for summary in summaries.values()], stored_keep(summaries)
    names = list(dict.fromkeys(name for save in saves for name in save.metrics))
    if not names:
        raise NotFoundError(f"No save in {found.root} has metrics.")
    metric = metric or (keep.metric if keep else None) or names[0]
    values = {
        save.step: save.metrics[metric]
        for save in saves
        if isinstance(save.metrics.get(metric), int | float)
    }
    if not values:
        raise NotFoundError(
            f"No save in {found.root} has a number for {metric!r}. {choices(metric, names)}"
        )
    ax, steps = _axes(ax), sorted(values)
    ax.plot(steps, [values[step] for step in steps], marker="." if len(steps) < 100 else None)
    for best in ranked(saves, keep)[:1] if keep else ():
        value = best.metrics.get(metric)
        if isinstance(value, int | float):
            ax.plot(best.step, value, "*", markersize=15, label=f"best save: {best.step}")
            ax.legend()
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="epoch" if saves[-1].step == saves[-1].epoch else "step", ylabel=_escaped(metric))
    return ax


def plot_reliability(
    predictions: Predictions | Mapping[str, Any], *, ax: Axes | None = None
) -> Axes:
    """Plots a reliability diagram: the accuracy in each confidence bin, against the confidence.

    Args:
        predictions: A reader or a dict with `logits` and `labels`, or the result of `evaluate`.
        ax: The Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> predictions = {"logits": np.zeros((2, 2)), "labels": [0, 1]}
        >>> jaxckpt.evaluation.plot_reliability(predictions).get_title()
        'ECE 0.000'
    """
    result, ax = _evaluated(predictions), _axes(ax, (4.5, 4.5))
    bins = result["reliability"]
    rows, accuracy, confidence = bins["rows"], bins["accuracy"], bins["confidence"]
    ax.plot([0, 1], [0, 1], "--", color="grey", linewidth=1, label="calibrated")
    share, edges = rows / rows.sum(), np.linspace(0, 1, len(rows) + 1)
    ax.stairs(share, edges, fill=True, color="lightgrey", label="share of examples")
    ax.plot(confidence[rows > 0], accuracy[rows > 0], "o-", label="accuracy", clip_on=False)
    ax.set(xlabel="confidence", xlim=(0, 1), ylim=(0, 1), title=f"ECE {result['ece']:.3f}")
    ax.legend(loc="best")
    return ax


def plot_confusion(
    predictions: Predictions | Mapping[str, Any],
    *,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plots the confusion matrix, with each cell shaded by its fraction of the true class.

    Args:
        predictions: A reader or a dict with `logits` and `labels`, or the result of `evaluate`.
        names: The name of each class. Names and counts are drawn only for up to 25 classes.
        ax: The Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> predictions = {"logits": np.eye(2), "labels": [0, 1]}
        >>> ax = jaxckpt.evaluation.plot_confusion(predictions, names=["cat", "dog"])
        >>> ax.figure.savefig("confusion.png")
    """
    counts = _evaluated(predictions)["confusion"]
    if counts is None:
        raise CheckpointError(
            "There are too many classes for a confusion matrix: the limit is "
            f"{MAX_CONFUSION_CLASSES:,}."
        )
    if names is not None and len(names) != len(counts):
        raise MismatchError(f"There are {len(names)} names, but {len(counts)} classes.")
    ax, shares = _axes(ax, (5.6, 4.7)), counts / np.maximum(counts.sum(1, keepdims=True), 1)
    image = ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    ax.figure.colorbar(image, ax=ax, label="share of the true class")
    if len(counts) <= _MAX_LABELLED_CLASSES:
        ticks = range(len(counts))
        labels = [_escaped(name) for name in (ticks if names is None else names)]
        slant: dict[str, Any] = {"rotation": 45, "ha": "right"} if max(map(len, labels)) > 2 else {}
        ax.set_xticks(ticks, labels, **slant)
        ax.set_yticks(ticks, labels)
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            ax.text(
                column, row, counts[row, column], ha="center", va="center", size=7, color=colour
            )
    ax.set(xlabel="predicted class", ylabel="true class")
    return ax


def plot_set_sizes(result: Mapping[str, Any], *, ax: Axes | None = None) -> Axes:
    """Plots a histogram of the sizes of conformal prediction sets.

    Args:
        result: The result of `conformal`.
        ax: The Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> predictions = {"logits": np.eye(10), "labels": np.arange(10)}
        >>> result = jaxckpt.conformal(predictions, predictions, alpha=0.1, method="aps")
        >>> jaxckpt.evaluation.plot_set_sizes(result).get_xlabel()
        'classes in the set'
    """
    if not isinstance(result, Mapping) or "size_shares" not in result:
        raise CheckpointError("plot_set_sizes takes the result of jaxckpt.conformal.")
    ax, shares = _axes(ax), np.trim_zeros(result["size_shares"], "b")
    ax.bar(range(len(shares)), shares)
    ax.locator_params(axis="x", integer=True)
    title = f"coverage {result['coverage']:.1%}, mean size {result['size']:.2f}"
    ax.set(xlabel="classes in the set", ylabel="share of examples", title=title)
    return ax
