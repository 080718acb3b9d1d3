"""What each save records about the other saves in its run, for later jobs to read."""

import dataclasses
from typing import Any

from jaxckpt._run.keep import Keep


@dataclasses.dataclass(frozen=True)
class Lineage:
    """How a save relates to the earlier saves in its folder, which it lists by folder name.

    The field names are the keys in the manifest.

    Attributes:
        protected: Saves of another run in the same folder. Only `jaxckpt prune` deletes them.
        bypassed: Saves that this one does not descend from, because training went back to an
            earlier save. None if the jaxckpt that wrote the save did not record them.
        twins: Saves whose number was saved again by a job that had not restored them. Each is kept
            for as long as a later save of its number is.
        damaged: Saves that have failed a checksum.
        earlier_policies: Earlier policies that had another metric. Each one still protects its best
            saves, among those that lack the present metric.
        newest_seen: The latest time of any save that existed before this one.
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
