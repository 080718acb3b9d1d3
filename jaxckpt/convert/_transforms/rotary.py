"""Reorders a layer's outputs between the two conventions for rotary position embeddings."""

import dataclasses

from jaxckpt._tree.shards import Shape
from jaxckpt.convert._transforms.views import Reshape, Transform, Transpose


@dataclasses.dataclass(frozen=True)
class RotaryOrder:
    """Moves the features that rotate together, within each head of `head_size` features.

    Attributes:
        interleaves: Whether features `i` and `head_size / 2 + i` go to `2i` and `2i + 1`. If false,
            they move the other way.
    """

    head_size: int
    interleaves: bool

    def transforms(self, shape: Shape) -> list[Transform]:
        """Reorders the first axis of `shape`."""
        half = self.head_size // 2
        head = (2, half) if self.interleaves else (half, 2)
        split = (shape[0] // self.head_size, *head, -1)
        return [Reshape(split), Transpose((0, 2, 1, 3)), Reshape(shape)]
