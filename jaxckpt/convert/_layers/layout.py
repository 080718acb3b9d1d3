"""The choices in laying one layer's tensors over another's leaves."""

import dataclasses
import math

from jaxckpt._models.model import Shape
from jaxckpt._models.weights import WeightLeaf
from jaxckpt.convert._layers.source import SourceLayer
from jaxckpt.convert._layers.target import TargetLayer
from jaxckpt.convert._transforms.parts import Part
from jaxckpt.convert._transforms.views import Transform

LeafParts = dict[WeightLeaf, list[Part]]


@dataclasses.dataclass(frozen=True)
class FusedSlice:
    """Some of a fused layer's output features: those from `start` to `stop` in each group."""

    start: int
    stop: int
    groups: int = 1

    def __len__(self) -> int:
        return (self.stop - self.start) * self.groups

    def steps(self, before: int, features: int, after: Shape) -> list[Transform]:
        shape = (before, self.groups, features // self.groups, *after)
        return [("reshape", shape), ("slice", (2, self.start, self.stop))]

    def overlaps(self, other: "FusedSlice | None") -> bool:
        if other is None or other.groups != self.groups:
            return True
        return self.start < other.stop and other.start < self.stop


def fused_slices(sizes: list[int], groups: int = 1) -> list[FusedSlice]:
    """Returns the shares of layers of these sizes, packed in this order."""
    starts = [sum(sizes[:index]) // groups for index in range(len(sizes) + 1)]
    return [FusedSlice(starts[index], starts[index + 1], groups) for index in range(len(sizes))]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a weight is rearranged. The default takes `(out, in, *window)` to `(*window, in, out)`.

    Attributes:
        in_first: The tensor is `(in, out, *window)`.
        out_first: The leaf is `(*window, out, in)`.
        flip: The window is reversed.
        flatten: The inputs are this many channels of an image: channels first in PyTorch only.
        unflatten: The same, of the outputs.
        taken: The share of the source's outputs that is used, if not all.
        filled: The share of the target's outputs that they become, if not all.
        axes: For what is no kernel, the order that its axes take.
    """

    in_first: bool = False
    out_first: bool = False
    flip: bool = False
    flatten: int = 0
    unflatten: int = 0
    taken: FusedSlice | None = None
    filled: FusedSlice | None = None
    axes: tuple[int, ...] = ()

    def output_steps(self, shape: Shape) -> tuple[list[Transform], Shape]:
        """Returns the steps that pick and order the first axis, and the shape that they leave."""
        steps: list[Transform] = []
        if self.taken is not None:
            steps += self.taken.steps(1, shape[0], shape[1:])
            shape = (len(self.taken), *shape[1:])
            steps.append(("reshape", shape))
        if self.unflatten:
            steps += channels_last(shape, 0, self.unflatten)
        return steps, shape


def channels_last(shape: Shape, axis: int, channels: int) -> list[Transform]:
    """Returns the steps that reorder an axis from `(channels, rest)` to `(rest, channels)`."""
    split = (math.prod(shape[:axis]), channels, shape[axis] // channels, -1)
    return [("reshape", split), ("transpose", (0, 2, 1, 3)), ("reshape", shape)]


@dataclasses.dataclass(frozen=True)
class LayerMatch:
    """One way to fill a target layer, or a share of it, from a source layer.

    Attributes:
        zeros: Elements of the source that have no place, and must be zero.
    """

    source: SourceLayer
    target: TargetLayer
    layout: Layout
    parts: LeafParts = dataclasses.field(compare=False)
    zeros: tuple[Part, ...] = ()

    def stored(self) -> list[str]:
        """Returns the tensors of the source that it uses."""
        names = {part.tensor for parts in self.parts.values() for part in parts}
        return [*(self.source.gain or ()), *filter(names.__contains__, self.source.stored())]
