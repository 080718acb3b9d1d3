"""A metric over the saves of a run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jaxckpt._checkpoint.checkpoint import Checkpoint
from jaxckpt._errors import NotFoundError, choices
from jaxckpt._run.keep import ranked
from jaxckpt._run.opening import existing
from jaxckpt._run.run import Run, not_abandoned, stored_keep
from jaxckpt._storage.location import PathLike
from jaxckpt.evaluation._plots.axes import axes_or_new, escaped

if TYPE_CHECKING:
    from matplotlib.axes import Axes  # type: ignore[import-not-found, unused-ignore]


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
    ax, steps = axes_or_new(ax), sorted(values)
    ax.plot(steps, [values[step] for step in steps], marker="." if len(steps) < 100 else None)
    for best in ranked(saves, keep)[:1] if keep else ():
        value = best.metrics.get(metric)
        if isinstance(value, int | float):
            ax.plot(best.step, value, "*", markersize=15, label=f"best save: {best.step}")
            ax.legend()
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="epoch" if saves[-1].step == saves[-1].epoch else "step", ylabel=escaped(metric))
    return ax
