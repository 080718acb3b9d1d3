"""Stores a container of many scalars or Python values, such as a list of losses, as one array.

This is for a backend that has a high cost for each leaf, however small.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxckpt._tree.dtypes import HostArray, dtype_name
from jaxckpt._tree.nodes import Array, Branch, Constant, Node, arrays, leaves
from jaxckpt._tree.shards import HostValues, Shards

_MANY = 100


def stacked(items: Mapping[str, Node], data: HostValues) -> tuple[dict[str, Node], HostValues]:
    """Returns the items and their data, with one array in place of each such container."""
    result = dict(data)

    def visit(node: Node) -> Node:
        if not isinstance(node, Branch):
            return node
        values = _stack(node, data) if len(node.children) >= _MANY else None
        if values is None:
            children = {key: visit(child) for key, child in node.children.items()}
            return dataclasses.replace(node, children=children)
        for scalar in arrays(node):
            del result[scalar]
        stack = Array(values.shape, str(dtype_name(values.dtype)), "numpy", stands_for=node)
        result[stack] = values
        return stack

    return {name: visit(node) for name, node in items.items()}, result


def _stack(node: Branch, data: HostValues) -> HostArray | None:
    """Returns the array for a list or a dict that is a record of Python values and scalars.

    Scalars of NumPy and JAX are laid end to end: as a vector if they have one dtype, else as bytes.
    Python values stay in the nodes. If there is nothing else, the array is a copy of them for other
    readers: a vector of a flat list of numbers, else JSON text.
    """
    is_record = node.kind in ("list", "tuple") or all(type(key) is int for key in node.children)
    scalars = arrays(node)
    if any(s.shape or s.kind == "key" or isinstance(data[s], Shards) for s in scalars):
        return None
    if scalars and is_record:
        parts = [np.asarray(data[scalar]).reshape(1) for scalar in scalars]
        if len({scalar.dtype for scalar in scalars}) == 1:
            return np.concatenate(parts, dtype=parts[0].dtype)
        return np.concatenate([part.view(np.uint8) for part in parts])
    if scalars or not any(leaves(node)):
        return None
    values = [getattr(child, "value", None) for child in node.children.values()]
    types = set(map(type, values)) if node.kind in ("list", "tuple") else set()
    if types == {float} or (types == {int} and max(abs(v or 0) for v in values) < 2**63):
        return np.array(values)
    return np.frombuffer(json.dumps(_plain(node), default=repr).encode(), np.uint8)


def _plain(node: Node) -> Any:
    if not isinstance(node, Branch):
        return node.value if isinstance(node, Constant) else None
    if node.kind in ("list", "tuple"):
        return [_plain(child) for child in node.children.values()]
    children = {str(key): _plain(child) for key, child in node.children.items()}
    return None if node.kind == "none" else children


@dataclasses.dataclass
class Unstacking:
    """The way back: it shows the containers again, and fills their scalars from the stacks.

    Attributes:
        places: For each scalar, its stack and the offset of its bytes there.
    """

    places: dict[Array, tuple[Array, int]] = dataclasses.field(default_factory=dict)

    def expand(self, node: Node) -> Node:
        """Returns `node` with the container that each stack stands for."""
        if isinstance(node, Branch):
            children = {key: self.expand(child) for key, child in node.children.items()}
            return dataclasses.replace(node, children=children)
        if not isinstance(node, Array) or node.stands_for is None:
            return node
        offset = 0
        for scalar in arrays(node.stands_for):
            self.places[scalar] = node, offset
            offset += scalar.nbytes
        return node.stands_for

    def stored(self, node: Array) -> Array:
        """Returns the stored array that holds the values of `node`."""
        return self.places[node][0] if node in self.places else node

    def value(self, node: Array, data: HostValues) -> HostArray | Shards:
        if node not in self.places:
            return data[node]
        stack, offset = self.places[node]
        raw = np.asarray(data[stack]).view(np.uint8)[offset : offset + node.nbytes]
        return raw.copy().view(node.stored_dtype).reshape(())
