"""Flax Linen, whose weights are a dict of collections such as `params` and `batch_stats`."""

from collections.abc import Mapping
from typing import Any

from jaxckpt._models.model import COLLECTIONS, Model, Purpose, is_instance
from jaxckpt._tree.nodes import Branch, Path


def is_module(value: Any) -> bool:
    return is_instance(value, "flax.linen", "Module")


def is_box(node: Branch) -> bool:
    """Whether this is metadata around one array, such as `nn.Partitioned`."""
    return len(node.children) == 1 and hasattr(type(node.origin), "replace_boxed")


def recognise(value: Any) -> Model | None:
    if isinstance(value, Mapping) and any(isinstance(value.get(c), Mapping) for c in COLLECTIONS):
        return Model("variables", value)
    return None


def purpose(path: Path, box: Any) -> Purpose:
    return COLLECTIONS.get(path[0], "other")


def rebuild(tree: Any, graph: Any) -> Any:
    return tree
