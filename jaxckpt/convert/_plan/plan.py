"""The mapping between tensors and leaves, as data. docs/format.md describes its JSON form."""

import dataclasses
import math
from typing import Any

from jaxckpt._models.model import Form
from jaxckpt._tree.nodes import Path
from jaxckpt._tree.shards import Shape
from jaxckpt.convert._transforms.parts import Part
from jaxckpt.convert._transforms.views import size_after
from jaxckpt.convert._transforms.weight_norm import FoldedWeights


@dataclasses.dataclass(frozen=True)
class Recipe:
    """One leaf of the target, and the parts of tensors that fill it."""

    path: Path
    shape: Shape
    dtype: str
    trainable: bool
    parts: tuple[Part, ...]

    def tensors(self) -> list[str]:
        return list(dict.fromkeys(part.tensor for part in self.parts if part.tensor is not None))

    def is_complete(self) -> bool:
        """Whether the parts have as many elements as the leaf."""
        sizes = [size_after(self.shape, part.into) for part in self.parts if part.mode != "add"]
        return sum(sizes) == math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """A tensor of the source.

    Attributes:
        torch_name: Its name in the module's `state_dict()`, if that has a wrapper's prefix.
        tied_to: Another name of the same tensor.
        constant: If it is not a weight, what `to_torch` needs to make it again.
    """

    shape: Shape
    dtype: str
    torch_name: str | None = None
    tied_to: str | None = None
    constant: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything needed to convert weights in either direction, without the weights.

    Attributes:
        form: How the target holds its weights.
        recipes: The leaves that are filled, by name.
        tensors: Every tensor of the source, used or not, in the source's order.
        folded: The weights that are computed from several stored tensors.
        zeros: Elements of the source that the target has no place for, and that must be zero.
        kept: The target's leaves that keep their own values.
        parameters: The trainable tensors. A PyTorch optimizer refers to them by position.
        ordered: Whether `parameters` is known to be in the module's order.
    """

    form: Form
    recipes: dict[str, Recipe]
    tensors: dict[str, TensorSpec]
    folded: FoldedWeights
    zeros: tuple[Part, ...]
    kept: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    ordered: bool = False

    def shape_of(self, tensor: str) -> Shape:
        return self.tensors[self.folded.shaped_like(tensor)].shape

    def used(self) -> dict[str, float]:
        """Returns the stored tensors that are used, each with the fraction of its elements used."""
        parts = [part for recipe in self.recipes.values() for part in recipe.parts]
        sizes: dict[str, int] = {}
        for name, take in dict.fromkeys((part.tensor, part.take) for part in (*parts, *self.zeros)):
            if name is not None:
                sizes[name] = sizes.get(name, 0) + size_after(self.shape_of(name), take)
        fractions: dict[str, float] = {}
        for name, size in sizes.items():
            whole = math.prod(self.shape_of(name))
            fractions |= dict.fromkeys(self.folded.stored(name), size / whole if whole else 1)
        return fractions
