"""An array as a grid of chunks in TensorStore, each under its own checksum.

A chunk lies within one shard of the array that was saved, so one process writes it. Whoever needs
any of it reads all of it, so the checksums hold whatever the new shardings are.
"""

import asyncio
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxckpt._errors import CorruptError
from jaxckpt._storage.checksums import digest
from jaxckpt._tree import shards
from jaxckpt._tree.dtypes import HostArray, aligned_empty, as_bytes
from jaxckpt._tree.shards import Box, Shape, Shards

_CHUNK_BYTES = 16 << 20
# An axis whose length has no fitting divisor is not cut into many more pieces than were needed.
_MOST_OVERSHOOT = 16


def _chunk_shape(tile: Shape, itemsize: int) -> Shape:
    """Divides a shard evenly. Early axes go first, so that a chunk is one stretch of memory."""
    chunk = list(tile)
    for axis, size in enumerate(tile):
        if (needed := -(-math.prod(chunk) * itemsize // _CHUNK_BYTES)) <= 1:
            break
        fitting = [n for n in range(1, min(size, needed * _MOST_OVERSHOOT) + 1) if size % n == 0]
        chunk[axis] //= next((n for n in fitting if n >= needed), fitting[-1])
    return tuple(chunk)


@dataclasses.dataclass(frozen=True)
class Outgoing:
    """What this process writes of one array."""

    value: Shards
    chunk: Shape

    @staticmethod
    def of(value: Shards, *, divide: bool) -> "Outgoing":
        chunk = _chunk_shape(value.tile, value.dtype.itemsize) if divide else value.tile
        return Outgoing(value, chunk)

    def digests(self) -> list[tuple[int, str]]:
        """Returns the place and the checksum of each chunk."""
        return [
            (place, digest(as_bytes(shards.view(part, box, cell))))
            for box, part in self.value.parts.items()
            for place, cell in shards.cells(box, self.value.shape, self.chunk)
        ]

    def write(self, store: Any) -> list[Any]:
        """Returns the writes, which go on reading the array's memory."""
        return [
            store[shards.slices(box)].write(part, can_reference_source_data_indefinitely=True)
            for box, part in self.value.parts.items()
        ]


def layout_entry(shape: Shape, chunk: Sequence[int], digests: dict[int, str]) -> Any:
    """Returns what the manifest has for an array, from the checksums of all processes."""
    # An array that is stored as flat bytes has more of those than it has elements.
    if (count := math.prod(shape) // math.prod(chunk)) <= 1:
        return digests[0]
    return {"chunk": chunk, "xxh3": [digests[place] for place in range(count)]}


@dataclasses.dataclass(frozen=True)
class Incoming:
    """What this process reads of one array, and where that goes."""

    label: str
    result: Shards
    chunk: Shape
    digests: Sequence[str]
    _accepted: set[int] = dataclasses.field(default_factory=set)

    @staticmethod
    def of(label: str, result: Shards, entry: Any) -> "Incoming":
        if isinstance(entry, str):
            return Incoming(label, result, result.shape, [entry])
        match entry:
            case {"chunk": [*chunk], "xxh3": [*digests]} if (
                len(chunk) == len(result.shape)
                and all(type(size) is int and size > 0 for size in chunk)
                and not any(n % size for n, size in zip(result.shape, chunk, strict=True))
                and len(digests) * math.prod(chunk) == math.prod(result.shape)
            ):
                return Incoming(label, result, tuple(chunk), digests)
        raise CorruptError(f"The manifest has no valid checksums for {label}.")

    def cells(self) -> Iterator[tuple[int, Box]]:
        """Yields the chunks that it needs, each once."""
        found: dict[int, Box] = {}
        for box in self.result.parts:
            found.update(shards.cells(box, self.result.shape, self.chunk))
        yield from found.items()

    async def read(self, store: Any, place: int, cell: Box) -> None:
        import tensorstore

        dtype = self.result.dtype
        direct = self._destination(cell)
        values = aligned_empty(shards.shape_of(cell), dtype) if direct is None else direct
        # A dtype that Orbax lacks is stored as bytes: flat, or in the array's own shape.
        source, target = store, as_bytes(values)
        if store.shape == self.result.shape:
            source = store[shards.slices(cell)].translate_to[0] if cell else store
            is_bytes = store.dtype.numpy_dtype != dtype and dtype.itemsize == 1
            target = values.view(np.uint8) if is_bytes else values
        if (source.shape, source.dtype.numpy_dtype) != (target.shape, target.dtype):
            raise CorruptError(f"{self.label} has another type than the manifest says.")
        await tensorstore.array(target, copy=False, write=True).write(source)
        if values.nbytes < _CHUNK_BYTES // 16:
            self._accept(place, cell, values, is_in_place=direct is not None)
        else:
            await asyncio.to_thread(self._accept, place, cell, values, direct is not None)

    def _destination(self, cell: Box) -> HostArray | None:
        """Returns the memory of the one part that holds all of a chunk, if that is one stretch."""
        for box, part in self.result.parts.items():
            if shards.overlap(box, cell) == cell:
                within = shards.view(part, box, cell)
                return within if within.flags.c_contiguous else None
        return None

    def _accept(self, place: int, cell: Box, values: HostArray, is_in_place: bool) -> None:
        if digest(as_bytes(values)) != self.digests[place]:
            raise CorruptError(f"{self.label} fails its checksum.")
        if not is_in_place:
            self.result.fill(cell, values)
        self._accepted.add(place)

    def check_filled(self) -> None:
        """Orbax passes over an array that it does not have."""
        if any(place not in self._accepted for place, _ in self.cells()):
            raise CorruptError(f"{self.label} is missing.")
