"""Haiku, whose weights are a pair of dicts: `(params, state)`."""

import re
from typing import Any

from jaxckpt._models.model import COLLECTIONS, Model, Purpose
from jaxckpt._tree.flatten import flatten
from jaxckpt._tree.nodes import Branch, Node, Path, leaves, path_name

_MAPPINGS = ("dict", "ordered", "frozen")
_PARAMETER_NAMES = {"w", "b", "kernel", "weight", "bias", "embedding", "embeddings"}


def is_pair(node: Node) -> bool:
    """Whether a sequence of two dicts is parameters and state, rather than two layers."""
    if not isinstance(node, Branch) or node.kind not in ("list", "tuple", "namedtuple"):
        return False
    parts = list(node.children.values())
    if len(parts) != 2 or not all(isinstance(p, Branch) and p.kind in _MAPPINGS for p in parts):
        return False
    first, second = ({path[-1] for path, _ in leaves(part)} for part in parts)
    return not second & (first | _PARAMETER_NAMES)


def recognise(value: Any) -> Model | None:
    if isinstance(value, tuple | list) and is_pair(flatten(value, "The weights")):
        return Model("pair", {"params": value[0], "state": value[1]})
    return None


def purpose(path: Path, box: Any) -> Purpose:
    is_average = re.search(r"_ema/\w+$|/(mean|var)$", path_name(path))
    return COLLECTIONS.get(path[0], "statistic" if is_average else "other")


def rebuild(tree: Any, graph: Any) -> Any:
    return tree["params"], tree["state"]
