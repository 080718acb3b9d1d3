"""Arrays in parts: boxes within an array, and the parts of one that a process has on its host."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxckpt._tree.dtypes import HostArray, aligned_empty
from jaxckpt._tree.nodes import Array

Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[tuple[int, int], ...]
"""The start and the stop along each axis."""
Boxes: TypeAlias = Mapping[Array, Sequence[Box]]
"""What a process needs of those arrays that it does not need in one piece."""


@dataclasses.dataclass(frozen=True)
class Shards:
    """Some of the equal parts of an array.

    Attributes:
        tile: The shape of each part.
    """

    shape: Shape
    dtype: np.dtype[Any]
    tile: Shape
    parts: Mapping[Box, HostArray]

    @staticmethod
    def of(value: "HostArray | Shards") -> "Shards":
        if isinstance(value, Shards):
            return value
        return Shards(value.shape, value.dtype, value.shape, {whole_box(value.shape): value})

    @staticmethod
    def empty(node: Array, boxes: Sequence[Box]) -> "Shards":
        parts = {box: aligned_empty(shape_of(box), node.stored_dtype) for box in boxes}
        return Shards(node.stored_shape, node.stored_dtype, shape_of(boxes[0]), parts)

    def map(self, change: Callable[[HostArray], HostArray]) -> "Shards":
        """Returns the result of a change of dtype."""
        dtype = change(np.empty(0, self.dtype)).dtype
        return Shards(self.shape, dtype, self.tile, {b: change(p) for b, p in self.parts.items()})

    def fill(self, box: Box, values: HostArray) -> None:
        """Copies what they share from a box of the array into the parts."""
        for own, part in self.parts.items():
            if (shared := overlap(own, box)) is not None:
                view(part, own, shared)[...] = view(values, box, shared)


HostValues: TypeAlias = Mapping[Array, HostArray | Shards]


def joined(value: HostArray | Shards) -> HostArray:
    """Returns an array whose parts are all there, in one piece."""
    if not isinstance(value, Shards):
        return value
    result = aligned_empty(value.shape, value.dtype)
    for box, part in value.parts.items():
        view(result, whole_box(value.shape), box)[...] = part
    return result


def whole_box(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def shape_of(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def box_of(index: Sequence[slice] | None, shape: Shape) -> Box:
    """Returns the box of one of JAX's indices. Axes that the index lacks are whole."""
    given = [part.indices(size)[:2] for part, size in zip(index or (), shape, strict=False)]
    return (*given, *whole_box(shape[len(given) :]))


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(itertools.starmap(slice, box))


def overlap(first: Box, second: Box) -> Box | None:
    shared = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return shared if all(start < stop for start, stop in shared) else None


def view(values: HostArray, holds: Box, wanted: Box) -> HostArray:
    """Returns the box `wanted` of an array, from `values`, which are its box `holds`."""
    index: Any = [slice(a - at, b - at) for (a, b), (at, _) in zip(wanted, holds, strict=True)]
    result: HostArray = values[(*index, ...)]
    return result


def cells(box: Box, shape: Shape, cell: Shape) -> Iterator[tuple[int, Box]]:
    """Yields the cells of a grid over `shape` that meet `box`, each with its place in C order."""
    strides = [math.prod(shape[k:]) // math.prod(cell[k:]) for k in range(1, len(shape) + 1)]
    spans = [range(a // size, -(-b // size)) for (a, b), size in zip(box, cell, strict=True)]
    for at in itertools.product(*spans):
        place = sum(i * stride for i, stride in zip(at, strides, strict=True))
        yield place, tuple((i * size, (i + 1) * size) for i, size in zip(at, cell, strict=True))


def boxes_by_process(array: jax.Array) -> list[tuple[int, Box]]:
    """Returns the process and the box of each of the array's shards, in any process."""
    indices: Mapping[Any, Any] = array.sharding.devices_indices_map(array.shape)
    return [(device.process_index, box_of(index, array.shape)) for device, index in indices.items()]


def is_spread(value: Any) -> bool:
    """Whether a JAX array has no one device of this process that holds all of it."""
    return not (value.is_fully_addressable and value.is_fully_replicated)


class ShardAssigner:
    """Picks the one process that takes each distinct shard, so that their loads come out even.

    Every process makes the same picks, if it asks about the same arrays in the same order.
    """

    def __init__(self) -> None:
        self._load: collections.Counter[int] = collections.Counter()

    def take(self, array: jax.Array) -> dict[Box, jax.Array]:
        """Returns this process's share of the array, still on its devices."""
        holders = collections.defaultdict(set)
        for process, box in boxes_by_process(array):
            holders[box].add(process)
        here = {box_of(shard.index, array.shape): shard for shard in array.addressable_shards}
        taken = {}
        for box, processes in sorted(holders.items()):
            taker = min(sorted(processes), key=self._load.__getitem__)
            self._load[taker] += math.prod(shape_of(box)) * array.dtype.itemsize
            if taker == jax.process_index():
                taken[box] = here[box].data
        return taken
