"""Works out a new save's `Lineage`, from the job's progress and the saves that exist already."""

import dataclasses
import logging

from jaxckpt._errors import count, warn
from jaxckpt._run.keep import Keep, ranked
from jaxckpt._run.run import Run, not_abandoned, of_another_run
from jaxckpt._run.saves import Lineage, Save, SaveMetadata, Summaries
from jaxckpt._storage.commit import Commit

_LOG = logging.getLogger("jaxckpt")

# A program that makes a new Checkpoint for each save of one number must not fill the disk.
_MOST_OF_ONE_NUMBER = 3


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far training has got.

    Attributes:
        unit: What `number` counts: `step`, `epoch`, `save` for neither, or `tree` outside a run.
            Empty for another program's save.
    """

    unit: str
    number: int
    epoch: object

    def is_behind(self, other: "Progress") -> bool:
        """Compares the epochs first if both have one, since a step may restart with each epoch."""
        if isinstance(self.epoch, int | float) and isinstance(other.epoch, int | float):
            return (self.epoch, self.number) < (other.epoch, other.number)
        return self.number < other.number


@dataclasses.dataclass(frozen=True)
class ParentSave:
    """The save that a job last restored or wrote, and that its next save descends from."""

    commit: Commit | None
    progress: Progress
    lineage: Lineage

    @staticmethod
    def of(save: Save, summary: SaveMetadata) -> "ParentSave":
        unit = save.commit.unit if save.commit else ""
        progress = Progress(unit, summary.info.step, summary.info.epoch)
        return ParentSave(save.commit, progress, summary.lineage)


def next_lineage(
    run: Run, saves: Summaries, parent: ParentSave | None, now: Progress, keep: Keep
) -> Lineage:
    """Returns the lineage of a new save. Warns if that save does not continue the run."""
    current = not_abandoned(saves)
    if not saves:
        return Lineage(bypassed=())
    latest, summary = list((current or saves).items())[-1]
    protected = set(summary.lineage.protected)
    if others := of_another_run(saves):
        protected.update(save.name for save in others)
        if parent is None or parent.commit not in [save.commit for save in others]:
            run.report_other_run(latest, others)
    start = parent or ParentSave.of(latest, summary)
    bypassed, twins = set(start.lineage.bypassed or ()), set(summary.lineage.twins)
    if current and _starts_again(now, start.progress, is_restored=parent is not None):
        _warn_of_restart(run, current, start.progress, now, is_restored=parent is not None)
        protected.update(save.name for save in current)
    elif current and parent is None and now.number == start.progress.number:
        twins.update([latest.name] if _keeps_duplicate(current, latest) else [])
    order = start.commit.order if start.commit else 0
    for save, other in saves.items():
        is_later = save.commit is not None and save.commit.order > order
        if is_later or save.abandoned or other.info.step > now.number:
            bypassed.add(save.name)
    names = [save.name for save in saves if save.commit]
    damaged = run.damaged.union(summary.lineage.damaged)
    return Lineage(
        protected=tuple(name for name in names if name in protected),
        bypassed=tuple(name for name in names if name in bypassed),
        twins=tuple(name for name in names if name in twins),
        damaged=tuple(name for name in names if name in damaged),
        earlier_policies=_earlier_policies(current, summary, keep),
        newest_seen=max(other.info.time for other in saves.values()),
    )


def _starts_again(now: Progress, before: Progress, *, is_restored: bool) -> bool:
    if is_restored:
        # A restored job may restart its epoch count for a second stage of training.
        return now.number < before.number and now.is_behind(before)
    return now.is_behind(before) or before.unit not in ("", now.unit)


def _warn_of_restart(
    run: Run, saves: Summaries, before: Progress, now: Progress, *, is_restored: bool
) -> None:
    is_clear = now.number < before.number
    epoch = "" if is_clear or before.epoch is None else f", in epoch {before.epoch}"
    cause = (
        "has gone back without a restore, from"
        if is_restored
        else "was not restored and is already at"
    )
    warn(
        f"Saving number {now.number} into {run.root}, which {cause} {before.number}{epoch}. "
        f"The new save becomes the latest. Retention spares what is there now "
        f"({count(len(saves), 'save')}) until `jaxckpt prune`. To resume a run, call "
        "restore_or_save() first, and count on from the restored state."
    )


def _keeps_duplicate(saves: Summaries, latest: Save) -> bool:
    """Returns whether to keep the latest save when a job reuses its number without a restore.

    Either way, the user is told.
    """
    number = saves[latest].info.step
    if latest.commit is None:
        return False
    if sum(summary.info.step == number for summary in saves.values()) >= _MOST_OF_ONE_NUMBER:
        warn(
            f"Saving number {number} again replaces {latest.folder}, which this Checkpoint neither "
            "wrote nor restored. To resume a run, call restore_or_save() first."
        )
        return False
    _LOG.warning(
        "Saving number %d again, without having restored it. The new save becomes the latest, and "
        "%s stays for as long as that one does.",
        number,
        latest.folder,
    )
    return True


def _earlier_policies(saves: Summaries, latest: SaveMetadata, keep: Keep) -> tuple[Keep, ...]:
    """Returns the earlier policies that can rank a save which lacks the present metric."""
    known = [*latest.lineage.earlier_policies, latest.keep]
    policies = {p.metric: p for p in known if p and p.best and p.metric != keep.metric}
    if not keep.best or not policies:
        return ()
    unranked = [s.info for s in saves.values() if keep.metric not in s.info.metrics]
    return tuple(policy for policy in policies.values() if ranked(unranked, policy))
