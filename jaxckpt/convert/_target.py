"""The JAX side: the leaves of Linen variables, a Linen or NNX module, or a Haiku pair."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxckpt._errors import CheckpointError
from jaxckpt._models import weights
from jaxckpt._models.model import Form, Purpose
from jaxckpt._models.nnx import submodules
from jaxckpt._tree.assemble import assemble
from jaxckpt._tree.flatten import flatten
from jaxckpt._tree.nodes import Array, Branch, Constant, Node, Path, path_name
from jaxckpt.convert._facts import Facts
from jaxckpt.convert._views import Shape, Steps

Place: TypeAlias = tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """An array of the target, or one layer's slice of an array that stacks several.

    Attributes:
        parts: Its module's path and its own name, without the collection.
        index: Which slice it is, for each axis that stacks layers.
        into: The steps from the whole array to that slice.
    """

    path: Path
    node: Array
    parts: Place
    purpose: Purpose
    shape: Shape
    index: tuple[int, ...] = ()
    into: Steps = ()

    @property
    def name(self) -> str:
        return path_name(self.path)

    def slice(self, axis: int, index: int) -> "Leaf":
        shape = self.shape[:axis] + self.shape[axis + 1 :]
        into: Steps = (*self.into, ("slice", (axis, index, index + 1)), ("reshape", shape))
        return dataclasses.replace(self, shape=shape, index=(*self.index, index), into=into)


@dataclasses.dataclass
class Target:
    """A tree of weights to fill.

    Attributes:
        model: The Linen module, or the NNX module's graph. Without one it cannot be run.
        facts: Those of each submodule, by path.
        initialise: Computes the named leaves of a Linen module, which starts with no values.
    """

    form: Form
    root: Node
    model: Any = None
    facts: dict[Place, Facts] = dataclasses.field(default_factory=dict)
    initialise: Callable[[Collection[str]], dict[str, Any]] | None = None

    @functools.cached_property
    def leaves(self) -> dict[str, Leaf]:
        found: dict[str, Leaf] = {}
        for path, node, box in weights.arrays_of(self.root):
            inner = path[1:] if self.form in ("variables", "pair") else path
            parts = tuple(p for key in inner for p in str(key).split("/") if p != "~")
            purpose = weights.purpose_of(self.form, path, node, box)
            leaf = Leaf(path, node, parts, purpose, node.shape)
            if found.setdefault(leaf.name, leaf) is not leaf:
                raise CheckpointError(f"The target has two leaves named {leaf.name}.")
        return found

    def own_values(self, names: Collection[str]) -> dict[str, Any]:
        """Returns what the named leaves hold before any conversion."""
        if names and self.initialise is not None:
            return self.initialise(names)
        return {name: _own_value(self.leaves[name]) for name in names}

    def concrete_values(self, names: Collection[str]) -> dict[str, Any]:
        """Like `own_values`, with zeros for those that are abstract, so that the model can run."""
        return {
            name: jnp.zeros_like(value) if isinstance(value, jax.ShapeDtypeStruct) else value
            for name, value in self.own_values(names).items()
        }

    def tree(self, values: Mapping[str, Any]) -> Any:
        """Returns the target's containers around `values`; for NNX, its `State`."""
        values = {**self.own_values(self.leaves.keys() - values.keys()), **values}
        nodes = {leaf.node: Constant(values[name]) for name, leaf in self.leaves.items()}
        return assemble(replaced(self.root, nodes), {})

    def build(self, values: Mapping[str, Any]) -> Any:
        """Returns the target in its own form, with `values` in place of the named leaves."""
        return weights.rebuild(self.form, self.tree(values), self.model)


def open_weights(given: Any) -> Target:
    """Takes the weights of a model of any library."""
    model = weights.model_of(given)
    return Target(model.form, flatten(model.tree, "The target"), model.graph)


def open_target(given: Any) -> Target:
    """Takes any target of a conversion but a Linen module, which needs a sample."""
    target = open_weights(given)
    if target.form == "equinox" or (target.form == "tree" and not isinstance(given, Mapping)):
        raise CheckpointError(
            "The target must be Linen variables, a Linen module with sample=, an NNX module or "
            f"Haiku's (params, state), not of type {type(given).__name__}."
        )
    if target.model is not None:
        target.facts = {path: flax_facts(module) for path, module in submodules(given).items()}
    return target


def flax_facts(module: Any) -> Facts:
    from flax import linen, nnx

    stock: Any = {
        (linen.Dense, linen.DenseGeneral, nnx.Linear, nnx.LinearGeneral): "linear",
        (linen.Embed, nnx.Embed): "embedding",
        (linen.Conv, nnx.Conv): "conv",
        (linen.ConvTranspose, nnx.ConvTranspose): "conv_transpose",
    }
    return Facts.of(module, stock)


def _own_value(leaf: Leaf) -> Any:
    value = leaf.node.origin
    if leaf.purpose != "random" or not isinstance(value, jax.ShapeDtypeStruct):
        return value
    # An abstract NNX module cannot be called until its dropout has keys.
    if leaf.node.kind == "key":
        return jax.random.split(jax.random.key(0), leaf.shape)
    return jnp.zeros(leaf.shape, value.dtype)


def replaced(node: Node, nodes: Mapping[Array, Node]) -> Node:
    """Returns a template in which each array is its entry in `nodes`, or else its own value."""
    if isinstance(node, Branch):
        children = {key: replaced(child, nodes) for key, child in node.children.items()}
        return dataclasses.replace(node, children=children)
    return nodes.get(node, Constant(node.origin)) if isinstance(node, Array) else node
