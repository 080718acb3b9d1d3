"""The mapping between tensors and leaves, as data."""

import dataclasses
import math
from typing import Any

from jaxckpt._models.model import Shape
from jaxckpt._tree.nodes import Path
from jaxckpt.convert._transforms.parts import Part
from jaxckpt.convert._transforms.views import shape_after


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How one leaf is made."""

    path: Path
    shape: Shape
    dtype: str
    trainable: bool
    parts: tuple[Part, ...]

    def tensors(self) -> list[str]:
        return list(dict.fromkeys(part.tensor for part in self.parts if part.tensor is not None))


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """A tensor of the source.

    Attributes:
        torch_name: What the module's `state_dict()` calls it, if that has a wrapper's prefix.
        tied_to: Another name of the same tensor.
        constant: For one that is no weight, what `to_torch` needs to make it again.
    """

    shape: Shape
    dtype: str
    torch_name: str | None = None
    tied_to: str | None = None
    constant: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """The whole mapping.

    Attributes:
        form: That of the target.
        tensors: Every tensor of the source, used or not, in its order.
        folded: For a weight under `weight_norm`, the names of its gain and its direction.
        zeros: Elements that the target has no place for, which must be zero.
        kept: The target's leaves that keep their values.
        parameters: The trainable tensors, which an optimizer knows by position.
        ordered: Whether `parameters` is known to be in the module's order.
    """

    form: str
    recipes: dict[str, Recipe]
    tensors: dict[str, TensorSpec]
    folded: dict[str, tuple[str, str]]
    zeros: tuple[Part, ...]
    kept: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    ordered: bool = False

    def stored(self, name: str) -> tuple[str, ...]:
        """Returns the tensors of the source that a part's tensor stands for."""
        return self.folded.get(name, (name,))

    def shape_of(self, name: str) -> Shape:
        return self.tensors[self.stored(name)[-1]].shape

    def used(self) -> dict[str, float]:
        """Returns each tensor of the source that is used, and how much of it: 1 for all."""
        parts = [part for recipe in self.recipes.values() for part in recipe.parts]
        taken: dict[str, int] = {}
        for name, take in dict.fromkeys((part.tensor, part.take) for part in (*parts, *self.zeros)):
            if name is not None:
                taken[name] = taken.get(name, 0) + math.prod(shape_after(self.shape_of(name), take))
        return {
            stored: size / whole if (whole := math.prod(self.shape_of(name))) else 1
            for name, size in taken.items()
            for stored in self.stored(name)
        }
