"""A stored tree of any format: its nodes now, and its values on request."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jaxckpt._storage.checksums import in_threads
from jaxckpt._tree.assemble import assemble
from jaxckpt._tree.flatten import flatten
from jaxckpt._tree.host import snapshot
from jaxckpt._tree.nodes import Data, Node, arrays


@dataclasses.dataclass(frozen=True)
class Source:
    """A tree whose arrays have not been read yet.

    Attributes:
        label: How errors name it.
        read: Reads every array, and checks whatever the format lets it check.
        loose: Whether the format forgets the types of keys and containers.
    """

    label: str
    root: Node
    read: Callable[[], Data]
    loose: bool = False

    @staticmethod
    def of(tree: Any, label: str) -> "Source":
        """Wraps a tree whose leaves are values, or `Array` nodes that know how to be read."""
        root = flatten(tree, label)
        return Source(label, root, functools.partial(read_origins, root), loose=True)

    def load(self) -> Any:
        return assemble(self.root, self.read())


def read_origins(root: Node) -> Data:
    """Returns the data of nodes that each carry their array, or a function that reads it."""
    nodes = arrays(root)
    live = {node: node.origin for node in nodes if not callable(node.origin)}
    readers = list(dict.fromkeys(node.origin for node in nodes if node not in live))
    values = dict(zip(readers, in_threads(readers), strict=True))
    return snapshot(live, copy_numpy=False) | {
        node: values[node.origin] for node in nodes if node not in live
    }
