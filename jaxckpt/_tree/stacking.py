"""Stores a container of many scalars, such as a list of losses, as one array, called a *stack*.

This is for Orbax, where each leaf has a high fixed cost however small it is.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxckpt._tree.dtypes import HostArray, dtype_name
from jaxckpt._tree.nodes import Array, Branch, Constant, Node, arrays, leaves
from jaxckpt._tree.shards import HostValues, Shards

_MIN_CHILDREN = 100


def stacked(items: Mapping[str, Node], data: HostValues) -> tuple[dict[str, Node], HostValues]:
    """Returns the items and their data, with each such container replaced by a stack."""
    result = dict(data)

    def visit(node: Node) -> Node:
        if not isinstance(node, Branch):
            return node
        values = _stack(node, data) if len(node.children) >= _MIN_CHILDREN else None
        if values is None:
            return node.map_children(visit)
        for scalar in arrays(node):
            del result[scalar]
        stack = Array(values.shape, str(dtype_name(values.dtype)), "numpy", stands_for=node)
        result[stack] = values
        return stack

    return {name: visit(node) for name, node in items.items()}, result


def _stack(node: Branch, data: HostValues) -> HostArray | None:
    """Returns the data of the stack for a container, or None if it cannot be stacked.

    NumPy and JAX scalars are concatenated: into a vector if they share a dtype, and otherwise as
    bytes. Python values are restored from the nodes, so they need no data. A container of only
    Python values still gets a stack, for those who open the save with Orbax: a vector if it is a
    flat list of numbers, and otherwise JSON text.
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
    return np.frombuffer(json.dumps(_json_data(node), default=repr).encode(), np.uint8)


def _json_data(node: Node) -> Any:
    if not isinstance(node, Branch):
        return node.value if isinstance(node, Constant) else None
    if node.kind in ("list", "tuple"):
        return [_json_data(child) for child in node.children.values()]
    children = {str(key): _json_data(child) for key, child in node.children.items()}
    return None if node.kind == "none" else children


@dataclasses.dataclass
class Unstacking:
    """Reverses `stacked` when a save is read.

    Attributes:
        places: For each scalar, the stack that holds it and its offset in bytes.
    """

    places: dict[Array, tuple[Array, int]] = dataclasses.field(default_factory=dict)

    def expand(self, node: Node) -> Node:
        """Returns `node` with each stack replaced by its container, and fills in `places`."""
        if isinstance(node, Branch):
            return node.map_children(self.expand)
        if not isinstance(node, Array) or node.stands_for is None:
            return node
        offset = 0
        for scalar in arrays(node.stands_for):
            self.places[scalar] = node, offset
            offset += scalar.nbytes
        return node.stands_for

    def stored(self, node: Array) -> Array:
        """Returns the array to read for `node`: its stack, or `node` itself if not stacked."""
        return self.places[node][0] if node in self.places else node

    def value(self, node: Array, data: HostValues) -> HostArray | Shards:
        """Returns the data of `node`, given the data of the stored arrays."""
        if node not in self.places:
            return data[node]
        stack, offset = self.places[node]
        raw = np.asarray(data[stack]).view(np.uint8)[offset : offset + node.nbytes]
        return raw.copy().view(node.stored_dtype).reshape(())
