"""Splits a fused layer, such as one projection for the query, key and value, into its parts."""

import dataclasses
import itertools

from jaxckpt._tree.shards import Shape
from jaxckpt.convert._transforms.views import Reshape, Slice, Transform


@dataclasses.dataclass(frozen=True)
class FusedSlice:
    """The output features of a fused layer that belong to one of its parts.

    The features are divided into `groups` equal groups, such as one for each attention head. The
    part has the features from `start` to `stop` of each group.
    """

    start: int
    stop: int
    groups: int = 1

    def __len__(self) -> int:
        return (self.stop - self.start) * self.groups

    def transforms(self, before: int, features: int, after: Shape) -> list[Transform]:
        """Selects the slice from an array whose elements are `(before, features, *after)`."""
        grouped = (before, self.groups, features // self.groups, *after)
        return [Reshape(grouped), Slice(2, self.start, self.stop)]

    def fits(self, features: int) -> bool:
        return features % self.groups == 0 and self.stop * self.groups <= features

    def overlaps(self, other: "FusedSlice | None") -> bool:
        """Whether the two may share a feature. None stands for the whole layer."""
        if other is None or other.groups != self.groups:
            return True
        return self.start < other.stop and other.start < self.stop


def fused_slices(sizes: list[int], groups: int = 1) -> list[FusedSlice]:
    """Returns the slice of each part, for parts of these sizes that are fused in this order."""
    starts = [sum(sizes[:index]) // groups for index in range(len(sizes) + 1)]
    return [FusedSlice(start, stop, groups) for start, stop in itertools.pairwise(starts)]
