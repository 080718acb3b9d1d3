"""Takes out of a model the leaves that JAX cannot compute with, and puts them back."""

from typing import Any

import jax

from jaxckpt._models import equinox, nnx


def without_settings(tree: Any) -> Any:
    """Returns a tree with None for each function, and each Python value of an Equinox module."""
    tree = equinox.without_settings(tree)
    if not any(map(_is_function, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda leaf: None if _is_function(leaf) else leaf, tree)


def with_settings(tree: Any, like: Any) -> Any:
    """The inverse of `without_settings`, with the missing leaves taken from `like`."""
    if any(map(_is_function, jax.tree.leaves(equinox.without_settings(like)))):
        tree = jax.tree.map(lambda old, new: old if _is_function(old) else new, like, tree)
    return equinox.with_settings(tree, like)


def _is_function(leaf: Any) -> bool:
    return callable(leaf) and not nnx.is_graph_node(leaf) and not nnx.is_a(leaf, "Variable")
