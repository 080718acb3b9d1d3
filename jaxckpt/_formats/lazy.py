"""Arrays that are described now and read later."""

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxckpt._formats.parsing import cut_short
from jaxckpt._storage.location import Location, Reader
from jaxckpt._storage.threads import in_threads, shares
from jaxckpt._tree.dtypes import HostArray, aligned_empty, as_bytes, dtype_name
from jaxckpt._tree.nodes import Array, ArrayKind


def lazy_array(
    shape: Sequence[int],
    dtype: np.dtype[Any],
    read: Callable[[], HostArray],
    kind: ArrayKind = "numpy",
) -> Array:
    if (name := dtype_name(dtype)) is None:
        raise ValueError(f"an array has the unsupported dtype {dtype}")
    return Array(tuple(shape), name, kind, origin=read)


def fill_from(reader: Reader) -> Callable[[int, memoryview], None]:
    """Returns a function that copies the file's bytes, from an offset on, into memory."""

    def fill(offset: int, memory: memoryview) -> None:
        jobs = [
            functools.partial(reader.read_into, offset + start, [memory[start:stop]])
            for start, stop in shares(0, memory.nbytes)
        ]
        if not all(in_threads(jobs)):
            raise cut_short(reader.location, "it shrank while it was being read")

    return fill


def read_array(
    reader: Reader, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> HostArray:
    """Reads a C-ordered array into memory that JAX can take without a copy."""
    array = aligned_empty(shape, dtype)
    fill_from(reader)(offset, as_bytes(array).data)
    return array


class MemoryReader(Reader):
    """Bytes that came out of a file, read as if they were one."""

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
