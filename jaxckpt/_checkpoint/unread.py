"""Tracks what `restore(only=...)` did not read, so that the next save cannot silently drop it."""

import dataclasses

from jaxckpt._checkpoint.state import State, is_set
from jaxckpt._errors import CheckpointError, some, warn
from jaxckpt._storage.location import Location
from jaxckpt._tree.nodes import Node, Path, path_name
from jaxckpt._tree.selection import node_at


@dataclasses.dataclass
class UnreadParts:
    """The parts of a save that hold values, and were not read.

    Attributes:
        save: The save's folder.
        fields: The fields of which nothing was read.
        leaves: For each other field, the path of each unread leaf, and that of the largest unread
            part around it.
    """

    save: str = ""
    fields: set[str] = dataclasses.field(default_factory=set)
    leaves: dict[str, dict[Path, Path]] = dataclasses.field(default_factory=dict)

    def update(self, later: "UnreadParts") -> None:
        """Takes a later restore into account. Restores of one save add up."""
        for field, leaves in later.leaves.items():
            before = self.leaves.get(field, leaves) if later.save == self.save else leaves
            self.leaves[field] = {leaf: part for leaf, part in leaves.items() if leaf in before}
        self.save, self.fields = later.save, later.fields

    def check(self, root: Location, state: State, tree: Node) -> None:
        """Raises if the state lacks an unread part, and warns if it has its own values there."""
        parts = dict.fromkeys(part for leaves in self.leaves.values() for part in leaves.values())
        dropped = sorted(name for name in self.fields if not is_set(state, name))
        dropped += [path_name(part) for part in parts if node_at(tree, part) is None]
        if dropped:
            raise CheckpointError(
                f"Saving to {root} would drop {some(dropped)}, which restore(only=...) did not "
                f"read. Set them first, or read them with restore(only={dropped[:8]})."
            )
        if parts:
            warn(
                f"restore(only=...) did not read {some([path_name(part) for part in parts])}, so "
                f"this save to {root} has the state's own values there, not the stored ones. To "
                "keep the save that has those, pin it."
            )
