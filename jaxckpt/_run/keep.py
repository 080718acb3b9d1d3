"""Which saves stay. These are decisions only; `retention.py` carries them out."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxckpt._errors import CheckpointError
from jaxckpt._plain_data import from_record, is_mapping, to_record
from jaxckpt._run.info import SaveInfo


@dataclasses.dataclass(frozen=True)
class Keep:
    """Which saves of a run stay: those that any rule picks, and always the newest.

    Pinned saves stay too, and so does the newest save whose parameters are all finite.

    Attributes:
        last: How many of the newest. None keeps all.
        best: How many with the best `metric`. One that is NaN or missing is never best.
        metric: A key of the `metrics` given to `save`.
        mode: Whether the lowest value is best (`"min"`) or the highest (`"max"`).
        every: Keeps each save whose number is a multiple of this.
    """

    last: int | None = 3
    best: int = 0
    metric: str | None = None
    mode: str = "min"
    every: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("last", 0), ("best", 0), ("every", 1)):
            value = getattr(self, name)
            if value is None and name != "best":
                continue
            if not isinstance(value, numbers.Integral) or int(value) < least:
                raise CheckpointError(f"Keep({name}={value!r}) must be an integer from {least} up.")
            object.__setattr__(self, name, int(value))
        if self.mode not in ("min", "max"):
            raise CheckpointError(f'Keep(mode={self.mode!r}) must be "min" or "max".')
        if not isinstance(self.metric, str | None) or (self.best and not self.metric):
            raise CheckpointError(
                f'Keep(best={self.best}) needs the name of a metric, such as metric="val_loss".'
            )


def ranked(saves: Sequence[SaveInfo], keep: Keep) -> list[SaveInfo]:
    """Returns the saves that have the metric, best first. `saves` is oldest first.

    Of two equal ones the earlier wins, unless its number has been saved again.
    """
    newest = {save.step: save for save in saves}
    sign = 1 if keep.mode == "min" else -1
    scored = [
        (sign * value, newest[save.step] is not save, index)
        for index, save in enumerate(saves)
        if isinstance(value := save.metrics.get(keep.metric or ""), int | float)
        and not math.isnan(value)
    ]
    return [saves[index] for *_, index in sorted(scored)]


class RetentionCandidate(NamedTuple):
    """A save that retention may delete.

    Attributes:
        finite: Whether its parameters are all finite. None if that was not recorded.
        bypassed: Whether training went back to an earlier save, and on from there.
        damaged: Whether it is known to fail a checksum.
        is_twin: Whether it stays for as long as a later save of its number does.
    """

    info: SaveInfo
    finite: bool | None = True
    bypassed: bool = False
    damaged: bool = False
    is_twin: bool = False


def expired(
    saves: Sequence[RetentionCandidate], keep: Keep, earlier_policies: Sequence[Keep] = ()
) -> list[SaveInfo]:
    """Returns the saves that nothing protects. `saves` is oldest first."""
    sound = [save for save in saves if not save.damaged]
    ancestors = [save for save in sound if not save.bypassed]
    kept = _by_rules([save.info for save in saves], keep)
    # Neither a damaged save nor a bypassed one may take the place of one that the run stands on.
    if len(ancestors) < len(saves):
        kept += _by_rules([save.info for save in sound], keep)
        kept += _newest([save.info for save in ancestors], keep.last)
    kept += fallbacks(saves, keep, earlier_policies)
    numbers = {info.step for info in kept}
    kept += [save.info for save in saves if save.is_twin and save.info.step in numbers]
    paths = {info.path for info in kept}
    return [save.info for save in saves if save.info.path not in paths and not save.info.pinned]


def fallbacks(
    saves: Sequence[RetentionCandidate], keep: Keep, earlier_policies: Sequence[Keep] = ()
) -> list[SaveInfo]:
    """Returns the sound saves that a user would go back to: the best, and the newest finite."""
    sound = [save for save in saves if not save.damaged]
    infos = [save.info for save in sound]
    found = ranked(infos, keep)[: keep.best]
    if keep.best:
        unranked = [info for info in infos if keep.metric not in info.metrics]
        for policy in [*earlier_policies, *_as_probably_meant(keep, infos)]:
            found += ranked(unranked, policy)[: policy.best]
    found += _newest_finite(sound)
    return found + _newest_finite([save for save in sound if not save.bypassed])


def _by_rules(saves: Sequence[SaveInfo], keep: Keep) -> list[SaveInfo]:
    kept = _newest(saves, keep.last) + ranked(saves, keep)[: keep.best]
    if keep.every:
        kept += [save for save in _newest(saves, None) if save.step % keep.every == 0]
    return kept


def _newest(saves: Sequence[SaveInfo], count: int | None) -> list[SaveInfo]:
    """Returns the last saves, without those whose number has been saved again."""
    newest = {save.step: save for save in saves}
    current = [save for save in saves if newest[save.step] is save]
    return current if count is None else current[-max(count, 1) :]


def _newest_finite(saves: Sequence[RetentionCandidate]) -> list[SaveInfo]:
    """After a divergence, returns the newest finite save, and any later one that may be finite."""
    found: list[SaveInfo] = []
    if saves and saves[-1].finite is False:
        for save in reversed(saves):
            if save.finite is not False:
                found.append(save.info)
            if save.finite:
                break
    return found


def _as_probably_meant(keep: Keep, saves: Sequence[SaveInfo]) -> list[Keep]:
    """Returns the policy with the names that its metric may go by, in the saves that lack it."""
    lacking = [save for save in saves if keep.metric not in save.metrics]
    names = {name for save in lacking for name in save.metrics}
    found = respellings(keep.metric or "", names, is_known=len(lacking) < len(saves))
    return [dataclasses.replace(keep, metric=name) for name in found]


def respellings(metric: str, names: Iterable[str], *, is_known: bool) -> list[str]:
    """Returns the names that may be meant by `metric`, closest first.

    Args:
        is_known: Whether some save has the metric. Then only a nearly equal name counts, since many
            runs have `val_loss` in some saves and just `loss` in the others.
    """
    return difflib.get_close_matches(metric, sorted(names), n=3, cutoff=0.85 if is_known else 0)


def metrics_record(metrics: Mapping[str, Any] | None, keep: Keep) -> dict[str, Any]:
    """Returns a save's metrics as JSON data, if `keep` can rank it by them."""
    if metrics is not None and not is_mapping(metrics):
        raise CheckpointError(f'metrics must be a dict, such as {{"loss": 0.1}}, not {metrics!r}.')
    record: dict[str, Any] = to_record({} if metrics is None else metrics)
    ranked_by = from_record(record.get(keep.metric or ""))
    if not isinstance(ranked_by, int | float | None):
        raise CheckpointError(
            f"Saves are ranked by the metric {keep.metric!r}, so it must be one number, "
            f"not {ranked_by!r:.80}."
        )
    return record
