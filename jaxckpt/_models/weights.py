"""Tells which library a model is of, and what each of its arrays is for."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxckpt._errors import CheckpointError
from jaxckpt._models import equinox, haiku, linen, nnx
from jaxckpt._models.layers import LayerConfig
from jaxckpt._models.model import Form, Model, Place, Purpose, Shape
from jaxckpt._tree.assemble import assemble
from jaxckpt._tree.flatten import flatten
from jaxckpt._tree.nodes import Array, Branch, Constant, Node, Path, child_path, path_name


class Adapter(Protocol):
    """What the module for each model library provides."""

    def recognise(self, value: Any) -> Model | None:
        """Returns the weights of `value`, if it is a model of this library."""

    def purpose(self, path: Path, box: Any) -> Purpose:
        """Returns what the array at `path` is for. `box` is the variable around it, if any."""

    def rebuild(self, tree: Any, graph: Any) -> Any:
        """The inverse of `recognise`."""


_ADAPTERS: dict[Form, Adapter] = {"nnx": nnx, "equinox": equinox, "pair": haiku, "variables": linen}


def model_of(value: Any) -> Model:
    """Returns the weights of a model of any library. Other containers hold bare parameters."""
    for adapter in _ADAPTERS.values():
        if (model := adapter.recognise(value)) is not None:
            return model
    if isinstance(value, Mapping | list | tuple):
        return Model("tree", value)
    raise CheckpointError(
        "The target must be parameters, Linen variables, a Linen module with sample=, an NNX or "
        f"Equinox module, or Haiku's (params, state), not of type {type(value).__name__}."
    )


def purpose_of(form: Form, path: Path, array: Array, box: Any) -> Purpose:
    if array.kind == "key":
        return "random"
    if form == "equinox" and not array.is_inexact:
        # Equinox takes gradients for floating arrays only.
        return "other"
    return "parameter" if form == "tree" else _ADAPTERS[form].purpose(path, box)


def rebuild(form: Form, tree: Any, graph: Any) -> Any:
    """Returns the model that `model_of` took apart, with the weights `tree`."""
    return tree if form == "tree" else _ADAPTERS[form].rebuild(tree, graph)


def arrays_of(node: Node, path: Path = (), box: Any = None) -> Iterator[tuple[Path, Array, Any]]:
    """Yields each array with its path, and the NNX variable or Linen metadata that wraps it."""
    if isinstance(node, Array):
        yield path, node, box
    elif isinstance(node, Branch):
        is_box = node.kind == "variable" or linen.is_box(node)
        for key, child in node.children.items():
            here = path if is_box else child_path(path, node.kind, key)
            yield from arrays_of(child, here, node.origin if is_box else box)


@dataclasses.dataclass(frozen=True, eq=False)
class WeightLeaf:
    """An array of the target, or one layer's slice of an array that stacks several.

    Attributes:
        parts: Its module's path and its own name, without the collection.
        axes, index: For a slice, the axis and the index of each cut, in the order they were made.
    """

    path: Path
    node: Array
    parts: Place
    purpose: Purpose
    shape: Shape
    axes: tuple[int, ...] = ()
    index: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return path_name(self.path)

    def slice(self, axis: int, index: int) -> "WeightLeaf":
        shape = self.shape[:axis] + self.shape[axis + 1 :]
        return dataclasses.replace(
            self, shape=shape, axes=(*self.axes, axis), index=(*self.index, index)
        )


@dataclasses.dataclass
class ModelWeights:
    """A tree of weights to fill.

    Attributes:
        model: The Linen module, or the NNX module's graph. Without one it cannot be run.
        facts: Those of each submodule, by path.
        initialise: Computes the named leaves of a Linen module, which starts with no values.
    """

    form: Form
    root: Node
    model: Any = None
    facts: dict[Place, LayerConfig] = dataclasses.field(default_factory=dict)
    initialise: Callable[[Collection[str]], dict[str, Any]] | None = None

    @functools.cached_property
    def leaves(self) -> dict[str, WeightLeaf]:
        found: dict[str, WeightLeaf] = {}
        for path, node, box in arrays_of(self.root):
            inner = path[1:] if self.form in ("variables", "pair") else path
            parts = tuple(p for key in inner for p in str(key).split("/") if p != "~")
            purpose = purpose_of(self.form, path, node, box)
            leaf = WeightLeaf(path, node, parts, purpose, node.shape)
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
        return rebuild(self.form, self.tree(values), self.model)


def open_weights(given: Any) -> ModelWeights:
    """Takes the weights of a model of any library."""
    model = model_of(given)
    return ModelWeights(model.form, flatten(model.tree, "The target"), model.graph)


def _own_value(leaf: WeightLeaf) -> Any:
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
