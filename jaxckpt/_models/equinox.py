"""Equinox, whose modules are pytrees with functions and Python settings among their leaves."""

import sys
from collections.abc import Collection
from typing import Any

import jax

from jaxckpt._models.layers import LayerConventions
from jaxckpt._models.model import Model, Purpose, is_instance
from jaxckpt._tree.classes import in_package
from jaxckpt._tree.nodes import Path


def is_module(value: Any) -> bool:
    return is_instance(value, "equinox", "Module")


def is_tie(value: Any) -> bool:
    """Whether `value` is the placeholder that `eqx.nn.Shared` leaves for a tied weight."""
    return type(value).__name__ == "SharedNode" and in_package(type(value).__module__, "equinox")


def recognise(value: Any) -> Model | None:
    return Model("equinox", value) if is_module(value) else None


def purpose(path: Path, box: Any) -> Purpose:
    """The `init` of a `StateIndex` holds a layer's initial state, such as its batch statistics."""
    return "statistic" if "init" in path else "parameter"


def rebuild(tree: Any, graph: Any) -> Any:
    return tree


def split_for_training(weights: Any, trainable: Collection[Path]) -> tuple[Any, Any]:
    return weights, {}


CONVENTIONS = LayerConventions()


def without_settings(tree: Any) -> Any:
    """Returns `tree` with None in place of every non-array leaf of its Equinox modules."""
    if (equinox := sys.modules.get("equinox")) is None:
        return tree

    def arrays_of(node: Any) -> Any:
        return equinox.filter(node, equinox.is_array) if is_module(node) else node

    return jax.tree.map(arrays_of, tree, is_leaf=is_module)


def with_settings(tree: Any, like: Any) -> Any:
    """The inverse of `without_settings`, with the missing leaves taken from `like`."""
    if (equinox := sys.modules.get("equinox")) is None:
        return tree

    def combined(node: Any, original: Any) -> Any:
        return equinox.combine(node, original) if is_module(node) else node

    return jax.tree.map(combined, tree, like, is_leaf=is_module)
