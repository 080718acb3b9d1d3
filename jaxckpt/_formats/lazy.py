"""Lazy arrays: `Array` nodes whose `origin` is a function that reads their data from a file."""

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxckpt._formats.parsing import cut_short
from jaxckpt._storage.location import Location, Reader
from jaxckpt._storage.threads import in_threads, shares
from jaxckpt._tree.dtypes import HostArray, aligned_empty, as_bytes, dtype_name
from jaxckpt._tree.nodes import Array, ArrayKind

Fill: TypeAlias = Callable[[int, memoryview], None]
"""A function `fill(offset, memory)` that fills `memory` with the bytes that start at `offset`."""


def lazy_array(
    shape: Sequence[int],
    dtype: np.dtype[Any],
    read: Callable[[], HostArray],
    kind: ArrayKind = "numpy",
) -> Array:
    """Returns a node for an array that `read` will load when its data is needed."""
    name = dtype_name(dtype)
    if name is None:
        raise ValueError(f"an array has the unsupported dtype {dtype}")
    return Array(tuple(shape), name, kind, origin=read)


def fill_from(reader: Reader) -> Fill:
    """Returns a `Fill` that reads from a file, using several threads for a large read."""

    def fill(offset: int, memory: memoryview) -> None:
        jobs = [
            functools.partial(reader.read_into, offset + start, [memory[start:stop]])
            for start, stop in shares(0, memory.nbytes)
        ]
        if not all(in_threads(jobs)):
            raise cut_short(reader.location, "it shrank while it was being read")

    return fill


def contiguous_array(
    fill: Fill, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], *, fortran: bool = False
) -> Array:
    """Returns a lazy array whose bytes start at `offset`, in C order or in Fortran order.

    It is read into aligned memory, which JAX can use without copying.
    """

    def read() -> HostArray:
        array = aligned_empty(shape[::-1] if fortran else shape, dtype)
        fill(offset, as_bytes(array).data)
        return array.T if fortran else array

    return lazy_array(shape, dtype, read)


class MemoryReader(Reader):
    """A `Reader` over bytes in memory, such as a pickle that was taken out of a zip archive."""

    def __init__(self, location: Location, data: bytes) -> None:
        self.location, self.stream, self.size = location, io.BytesIO(data), len(data)
        self._data = memoryview(data)

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> bool:
        for buffer in buffers:
            if buffer.nbytes and offset + buffer.nbytes > self.size:
                return False
            buffer[:] = self._data[offset : offset + buffer.nbytes]
            offset += buffer.nbytes
        return True
