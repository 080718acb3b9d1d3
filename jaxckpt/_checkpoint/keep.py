"""Which saves stay. These are decisions only; `run.py` carries them out."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from jaxckpt._checkpoint.info import SaveInfo, from_record, is_mapping, to_record
from jaxckpt._errors import CheckpointError


@dataclasses.dataclass(frozen=True)
class Keep:
    """Which saves of a run stay: those that any rule picks, and always the newest.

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


def expired(saves: Sequence[SaveInfo], keep: Keep) -> list[SaveInfo]:
    """Returns the saves that no rule of `keep` protects. `saves` is oldest first."""
    newest = {save.step: save for save in saves}
    current = [save for save in saves if newest[save.step] is save]
    kept = current if keep.last is None else current[-max(keep.last, 1) :]
    kept = kept + ranked(saves, keep)[: keep.best]
    if keep.every:
        kept += [save for save in current if save.step % keep.every == 0]
    paths = {save.path for save in kept}
    return [save for save in saves if save.path not in paths]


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
