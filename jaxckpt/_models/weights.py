"""Tells which library a model is of, and what each of its arrays is for."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from jaxckpt._errors import CheckpointError
from jaxckpt._models import equinox, haiku, linen, nnx
from jaxckpt._models.model import Form, Model, Purpose
from jaxckpt._tree.nodes import Array, Branch, Node, Path, child_path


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
