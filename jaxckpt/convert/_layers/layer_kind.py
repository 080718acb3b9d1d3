"""What the module for each kind of layer provides."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import TypeAlias

from jaxckpt._models.layers import LeavesByModule
from jaxckpt._models.weights import WeightLeaf
from jaxckpt.convert._layers.source import SourceLayer, SourceModule
from jaxckpt.convert._layers.target import TargetLayer
from jaxckpt.convert._transforms.layout import Layout
from jaxckpt.convert._transforms.parts import Part

LeafParts: TypeAlias = dict[WeightLeaf, list[Part]]


@dataclasses.dataclass(frozen=True)
class LayerMatch:
    """One way to fill a target layer, or a slice of a fused one, from a source layer.

    Attributes:
        parts: The parts that fill each leaf.
        zeros: Elements of the source that the target has no place for, and that must be zero.
    """

    source: SourceLayer
    target: TargetLayer
    layout: Layout
    parts: LeafParts = dataclasses.field(compare=False)
    zeros: tuple[Part, ...] = ()


class LayerKind:
    """How to recognise and convert one kind of layer. Subclasses override what they need."""

    def take_source_layers(self, module: SourceModule) -> Iterable[SourceLayer]:
        """Returns this kind's layers, and removes their tensors from `module.ungrouped`.

        A layer that is just a weight and a bias, or a norm, is found without this.
        """
        return ()

    def take_target_layers(
        self, modules: LeavesByModule, source_kinds: Collection[str]
    ) -> Iterable[TargetLayer]:
        """Returns this kind's layers, and removes their leaves from `modules`."""
        return ()

    def handles(self, source: SourceLayer, target: TargetLayer) -> bool:
        """Whether this kind decides how `source` can fill `target`."""
        return False

    def matches(
        self, source: SourceLayer, target: TargetLayer, given: Layout, loose: bool
    ) -> Iterable[LayerMatch]:
        """Returns every way to fill `target` from `source`. See `layer_matches`."""
        return ()

    def refusal(self, source: SourceLayer, target: TargetLayer) -> str | None:
        """Returns why no layer like `target` can hold `source`, to follow `<layer> is`."""
        return None
