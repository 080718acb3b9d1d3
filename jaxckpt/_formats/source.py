"""A stored tree of any format: its nodes now, and its values on request."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxckpt._errors import CheckpointError, columns, count
from jaxckpt._storage.threads import in_threads, is_worth_dividing
from jaxckpt._tree.assemble import assemble
from jaxckpt._tree.flatten import flatten
from jaxckpt._tree.host import whole_values
from jaxckpt._tree.nodes import Array, Constant, Data, Node, arrays, leaves, path_name
from jaxckpt._tree.placing import Device, Placing
from jaxckpt._tree.shards import Boxes, Parts


@dataclasses.dataclass(frozen=True)
class Source:
    """A tree whose arrays have not been read yet.

    Attributes:
        label: How errors name it.
        read: Reads every array, and checks whatever the format lets it check.
        loose: Whether the format forgets the types of keys and containers.
        is_state: Whether the tree is a dict of the fields of a `State`.
        step: The number that an Orbax manager filed it under.
        read_parts: Like `read`, but of some arrays just the given boxes, if the format can.
    """

    label: str
    root: Node
    read: Callable[[], Data]
    loose: bool = False
    is_state: bool = False
    step: int | None = None
    read_parts: Callable[[Boxes], Parts] | None = None

    @staticmethod
    def of(tree: Any, label: str) -> "Source":
        """Wraps a tree whose leaves are values, or `Array` nodes that know how to be read."""
        root = flatten(tree, label)

        def read() -> Data:
            refuse_unreadable(root, label)
            return read_origins(root)

        return Source(label, root, read, loose=True)

    @property
    def by_array(self) -> bool:
        """Whether `read_origins` can read its arrays singly. Our own saves are read by field."""
        nodes = arrays(self.root)
        return all(node.origin is not None for node in nodes) if nodes else self.loose

    def load(self) -> Any:
        return self.fetch(self.root, {}, None)()

    def fetch(
        self, root: Node, targets: Mapping[Array, Array], device: Device
    ) -> Callable[[], Any]:
        """Reads the arrays of `root`, which is this tree fitted to a template.

        Returns a function that builds the live tree. That may run programs on the devices of all
        processes, so they must first agree that none has met damage.
        """
        placing = Placing.of(root, targets, device)
        data = dict(self.read_parts(placing.boxes()) if self.read_parts else self.read())
        return lambda: assemble(root, data, placing)


@dataclasses.dataclass(frozen=True)
class Unreadable:
    """A leaf for a tensor whose values cannot be given. The rest of its file can be listed."""

    reason: str


def refuse_unreadable(root: Node, label: str) -> None:
    rows = [
        (path_name(path), f"is {leaf.value.reason}")
        for path, leaf in leaves(root)
        if isinstance(leaf, Constant) and isinstance(leaf.value, Unreadable)
    ]
    if rows:
        raise CheckpointError(
            f"{label} has {count(len(rows), 'tensor')} that jaxckpt cannot read:\n{columns(rows)}"
        )


def read_origins(root: Node) -> Data:
    """Returns the data of nodes that each carry their array, or a function that reads it."""
    nodes = arrays(root)
    live = {node: node.origin for node in nodes if not callable(node.origin)}
    sizes = {node.origin: node.nbytes for node in nodes if node not in live}
    total = sum(sizes.values())
    small = [read for read, nbytes in sizes.items() if not is_worth_dividing(nbytes, total)]
    values = dict(zip(small, in_threads(small), strict=True))
    # Each of these keeps the threads busy by itself.
    values.update((read, read()) for read in sizes if read not in values)
    return whole_values(live, "Reading a tree") | {
        node: values[node.origin] for node in nodes if node not in live
    }
