"""Arrays that are described now and read later."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxckpt._errors import CorruptError
from jaxckpt._storage.location import Reader
from jaxckpt._tree.dtypes import HostArray, aligned_empty, as_bytes, dtype_name
from jaxckpt._tree.nodes import Array, ArrayKind

_MAX_RANK = 64


def checked_shape(shape: Any) -> tuple[int, ...]:
    """Returns a shape from a file's header. Raises `ValueError` if no array can have it."""
    if not isinstance(shape, list | tuple) or len(shape) > _MAX_RANK:
        raise ValueError("an array's shape is not a short list of sizes")
    if not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise ValueError("an array's shape has a size that is not a natural number")
    if math.prod(size or 1 for size in shape) >= 2**56:
        raise ValueError(f"an array has the impossible shape {tuple(shape)}")
    return tuple(shape)


def lazy_array(
    shape: Sequence[int],
    dtype: np.dtype[Any],
    read: Callable[[], HostArray],
    kind: ArrayKind = "numpy",
) -> Array:
    if (name := dtype_name(dtype)) is None:
        raise ValueError(f"an array has the unsupported dtype {dtype}")
    return Array(tuple(shape), name, kind, origin=read)


def read_array(
    reader: Reader, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> HostArray:
    """Reads a C-ordered array into memory that JAX can take without a copy."""
    array = aligned_empty(shape, dtype)
    if not reader.read_into(offset, [as_bytes(array).data]):
        raise CorruptError(f"{reader.location} was cut short while it was being read.")
    return array
