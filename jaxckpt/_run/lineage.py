"""What each save records of the other saves in its run, so that a later job knows it too."""

import dataclasses
from typing import Any

from jaxckpt._run.keep import Keep


@dataclasses.dataclass(frozen=True)
class Lineage:
    """Each tuple of strings has the folder names of earlier saves.

    Attributes:
        protected: Another run's saves in the same folder. Only `jaxckpt prune` deletes them.
        bypassed: Saves that this one does not descend from, because training went back to an
            earlier save. None if the save is from a jaxckpt that did not record them.
        twins: Saves whose number was saved again by a job that had not restored them. Each stays
            for as long as a later save of its number does.
        damaged: Saves that have failed a checksum.
        earlier_policies: Earlier policies whose metric was not this save's. Each goes on choosing
            the best of the saves that lack the present metric.
        newest_seen: The latest time of any save that was there before this one.
    """

    protected: tuple[str, ...] = ()
    bypassed: tuple[str, ...] | None = None
    twins: tuple[str, ...] = ()
    damaged: tuple[str, ...] = ()
    earlier_policies: tuple[Keep, ...] = ()
    newest_seen: float = 0.0

    @staticmethod
    def from_record(summary: dict[str, Any]) -> "Lineage":
        bypassed = summary.get("bypassed")
        return Lineage(
            protected=_names(summary["protected"]),
            bypassed=None if bypassed is None else _names(bypassed),
            twins=_names(summary.get("twins", ())),
            damaged=_names(summary.get("damaged", ())),
            earlier_policies=tuple(Keep(**keep) for keep in summary.get("earlier_policies", ())),
            newest_seen=float(summary.get("newest_seen", 0)),
        )

    def to_record(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def _names(names: Any) -> tuple[str, ...]:
    return tuple(map(str, names))
