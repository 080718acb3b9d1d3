"""The JAX side: the leaves of Linen variables, a Linen or NNX module, or a Haiku pair."""

import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from jaxckpt._errors import CheckpointError
from jaxckpt._tree.assemble import assemble
from jaxckpt._tree.flatten import flatten
from jaxckpt._tree.nodes import Array, Branch, Constant, Node, Path, child_path, path_name
from jaxckpt.convert._facts import Facts
from jaxckpt.convert._views import Shape, Steps

Place: TypeAlias = tuple[str, ...]
Purpose: TypeAlias = Literal["parameter", "statistic", "other", "random"]

_COLLECTIONS: dict[Any, Purpose] = {"params": "parameter", "batch_stats": "statistic"}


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

    form: Literal["variables", "nnx", "pair", "tree"]
    root: Node
    model: Any = None
    facts: dict[Place, Facts] = dataclasses.field(default_factory=dict)
    initialise: Callable[[Collection[str]], dict[str, Any]] | None = None

    @functools.cached_property
    def leaves(self) -> dict[str, Leaf]:
        found: dict[str, Leaf] = {}
        for path, node, box in arrays_of(self.root):
            inner = path[1:] if self.form in ("variables", "pair") else path
            parts = tuple(p for key in inner for p in str(key).split("/") if p != "~")
            purpose = "random" if node.kind == "key" else _purpose(self.form, path, box)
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
        tree = self.tree(values)
        if self.form == "pair":
            return tree["params"], tree["state"]
        if self.form == "nnx" and self.model is not None:
            from flax import nnx

            return nnx.merge(self.model, tree)
        return tree


def is_flax(value: Any, api: Literal["linen", "nnx"], name: str = "Module") -> bool:
    cls = getattr(sys.modules.get(f"flax.{api}"), name, None)
    return cls is not None and isinstance(value, cls)


def open_target(target: Any) -> Target:
    """Takes any target but a Linen module, which needs a sample to show its variables."""
    if is_flax(target, "nnx"):
        from flax import nnx

        graph, state = nnx.split(target)
        facts = {
            tuple(map(str, path)): flax_facts(module) for path, module in nnx.iter_modules(target)
        }
        return Target("nnx", flatten(state, "The target"), graph, facts)
    if is_flax(target, "nnx", "State"):
        return Target("nnx", flatten(target, "The target"))
    if isinstance(target, tuple | list) and [isinstance(t, Mapping) for t in target] == [True] * 2:
        return Target("pair", flatten({"params": target[0], "state": target[1]}, "The target"))
    if not isinstance(target, Mapping):
        raise CheckpointError(
            "The target must be Linen variables, a Linen module with sample=, an NNX module or "
            f"Haiku's (params, state), not of type {type(target).__name__}."
        )
    is_variables = any(isinstance(target.get(name), Mapping) for name in _COLLECTIONS)
    return Target("variables" if is_variables else "tree", flatten(target, "The target"))


def flax_facts(module: Any) -> Facts:
    from flax import linen, nnx

    stock: Any = {
        (linen.Dense, linen.DenseGeneral, nnx.Linear, nnx.LinearGeneral): "linear",
        (linen.Embed, nnx.Embed): "embedding",
        (linen.Conv, nnx.Conv): "conv",
        (linen.ConvTranspose, nnx.ConvTranspose): "conv_transpose",
    }
    return Facts.of(module, stock)


def arrays_of(node: Node, path: Path = (), box: Any = None) -> Iterator[tuple[Path, Array, Any]]:
    """Yields each array with its path, and the NNX variable or Linen metadata that wraps it."""
    if isinstance(node, Array):
        yield path, node, box
    elif isinstance(node, Branch):
        is_box = node.kind == "variable" or (
            len(node.children) == 1 and hasattr(type(node.origin), "replace_boxed")
        )
        for key, child in node.children.items():
            here = path if is_box else child_path(path, node.kind, key)
            yield from arrays_of(child, here, node.origin if is_box else box)


def _purpose(form: str, path: Path, box: Any) -> Purpose:
    if form == "nnx":
        kinds: dict[str, Purpose] = {
            "Param": "parameter",
            "BatchStat": "statistic",
            "RngState": "random",
        }
        return next((kinds[name] for name in kinds if is_flax(box, "nnx", name)), "other")
    if form == "tree":
        return "parameter"
    is_average = form == "pair" and re.search(r"_ema/\w+$|/(mean|var)$", path_name(path))
    return _COLLECTIONS.get(path[0], "statistic" if is_average else "other")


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
