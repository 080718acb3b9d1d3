"""A stored tree of any format: its nodes now, and its values on request."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxckpt._errors import CheckpointError, MismatchError, columns, count
from jaxckpt._models.building import Builder
from jaxckpt._storage.threads import in_threads, is_worth_dividing
from jaxckpt._tree.assemble import assemble
from jaxckpt._tree.dtypes import HostArray, as_bytes
from jaxckpt._tree.fit import Fitting, TiedValue
from jaxckpt._tree.flatten import flatten
from jaxckpt._tree.host import whole_values
from jaxckpt._tree.nodes import Array, Constant, Data, Node, arrays, leaves, path_name
from jaxckpt._tree.placing import Device, Placing
from jaxckpt._tree.shards import Boxes, HostValues, Shards, joined

FIELDS = ("params", "model_state", "optimizer_state", "epoch", "step", "extras")
"""The parts of a stored training state, which are also the fields of `State`."""


@dataclasses.dataclass(frozen=True)
class Source:
    """A tree whose arrays have not been read yet.

    Attributes:
        label: How errors name it.
        loose: Whether the format forgets the types of keys and containers.
        is_state: Whether the tree is a dict of the fields of a `State`.
        step: The number that an Orbax manager filed it under.
        metrics, config: Those of the save that it is, if it is one of jaxckpt's.
        processes: How many processes saved it, if that is known.
        read_parts: Reads the given arrays under their checksums, and of some just the given boxes.
            Without it, each array's `origin` is its value, or a function that reads it.
    """

    label: str
    root: Node
    loose: bool = False
    is_state: bool = False
    step: int | None = None
    metrics: dict[str, Any] | None = None
    config: dict[str, Any] | None = None
    processes: int | None = None
    read_parts: Callable[[Sequence[Array], Boxes], HostValues] | None = None

    @staticmethod
    def of(tree: Any, label: str) -> "Source":
        """Wraps a tree whose leaves are values, or `Array` nodes that know how to be read."""
        return Source(label, flatten(tree, label), loose=True)

    @property
    def by_array(self) -> bool:
        """Whether `read_origins` can read its arrays singly. Our own saves are read by field."""
        nodes = arrays(self.root)
        return all(node.origin is not None for node in nodes) if nodes else self.loose

    def read(self, nodes: Sequence[Array] | None = None) -> Data:
        """Reads these arrays, by default all, and checks whatever the format lets it check."""
        if nodes is None:
            refuse_unreadable(self.root, self.label)
        parts = self._read(arrays(self.root) if nodes is None else nodes, {})
        return {node: joined(value) for node, value in parts.items()}

    def _read(self, nodes: Sequence[Array], boxes: Boxes) -> HostValues:
        return self.read_parts(nodes, boxes) if self.read_parts else read_origins(*nodes)

    def load(self) -> Any:
        return self.fetch(self.root, Fitting(), None)()

    def fetch(
        self, root: Node, fitting: Fitting, device: Device, builder: Builder | None = None
    ) -> Callable[[], Any]:
        """Reads the arrays of `root`, which is this tree after `fitting`, or a part of it.

        Returns a function that builds the live tree. That may run programs on the devices of all
        processes, so they must first agree that none has met damage.

        Args:
            builder: For a caller that goes on to update the template's live objects.
        """
        if self.read_parts is None:
            refuse_unreadable(root, self.label)
        placing = Placing.of(root, fitting.targets, device)
        boxes, nodes = placing.boxes(), arrays(root)
        twins = [pair for copy in fitting.copies for pair in _paired_arrays(copy)]
        boxes |= {second: boxes[first] for first, second in twins if first in boxes}
        data = dict(self._read([*nodes, *(second for _, second in twins)], boxes))
        self._check_copies(fitting.copies, data)
        build = (builder or Builder(self.label, fitting.shared)).build
        return lambda: assemble(root, data, placing, build)

    def _check_copies(self, copies: Sequence[TiedValue], data: HostValues) -> None:
        rows = [
            (path_name(copy.path), f"differs from {path_name(copy.first_path)}")
            for copy in copies
            if not _is_equal(copy, data)
        ]
        if rows:
            raise MismatchError(
                f"{self.label} holds two different values for what the template shares, in "
                f"{count(len(rows), 'place')}:\n{columns(rows)}\n"
                "To choose between them, load the save with no template, or into one that has a "
                "separate object at each place."
            )


def _paired_arrays(copy: TiedValue) -> list[tuple[Array, Array]]:
    first, second = dict(leaves(copy.first)), dict(leaves(copy.node))
    pairs = [(first.get(path), leaf) for path, leaf in second.items()]
    return [(a, b) for a, b in pairs if isinstance(a, Array) and isinstance(b, Array)]


def _is_equal(copy: TiedValue, data: HostValues) -> bool:
    """Compares bits. What both places share with a third is compared there, and is not in here."""
    first = dict(leaves(copy.first))
    for path, leaf in leaves(copy.node):
        other = first.get(path, leaf)
        if isinstance(other, Constant) or isinstance(leaf, Constant):
            if repr(getattr(other, "value", other)) != repr(getattr(leaf, "value", leaf)):
                return False
        elif other is not leaf and not _has_same_bits(data[other], data[leaf]):
            return False
    return True


def _has_same_bits(first: HostArray | Shards, second: HostArray | Shards) -> bool:
    ours, theirs = Shards.of(first), Shards.of(second)
    return (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype) and all(
        np.array_equal(as_bytes(part), as_bytes(theirs.parts[box]))
        for box, part in ours.parts.items()
    )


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


def read_origins(*roots: Node) -> Data:
    """Returns the data of nodes that each carry their array, or a function that reads it."""
    nodes = [node for root in roots for node in arrays(root)]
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
