"""PyTorch tensors: strided views of a storage in a file."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxckpt._formats.lazy import lazy_array
from jaxckpt._tree.dtypes import HostArray, aligned_empty, as_bytes, checked_shape
from jaxckpt._tree.nodes import Array

# A stride of 0 lets a few bytes stand for a tensor of any size.
MAX_EXPANDED = 1 << 30
_MAX_SPAN = 16 << 20
_DEFERRED = {"conj": np.conjugate, "neg": np.negative}


@dataclasses.dataclass(frozen=True)
class TorchStorage:
    """A run of bytes that the file has been seen to hold.

    Attributes:
        fill: Copies its bytes, from an offset on, into memory.
        swapped: Whether it was written with the other byte order.
    """

    dtype: np.dtype[Any]
    nbytes: int
    fill: Callable[[int, memoryview], None]
    swapped: bool = False


def tensor(
    storage: TorchStorage,
    offset: Any,
    shape: Any,
    strides: Any,
    flags: dict[str, bool] | None = None,
) -> Array:
    """Returns a view of `storage`, not yet read. Raises `ValueError` if it does not lie within it.

    Args:
        flags: `conj` and `neg`, the operations that PyTorch has put off on the stored values.
    """
    shape, size = checked_shape(shape), storage.dtype.itemsize
    if len(strides) != len(shape) or not all(type(n) is int and n >= 0 for n in (offset, *strides)):
        raise ValueError("a tensor has a bad offset or bad strides")
    count = math.prod(shape)
    if count and (offset + _span(shape, strides)) * size > storage.nbytes:
        raise ValueError(f"a tensor of shape {list(shape)} reaches past the end of its storage")
    if count * size > max(storage.nbytes, MAX_EXPANDED):
        raise ValueError(f"a tensor repeats {storage.nbytes:,} bytes to over the limit of 1 GiB")
    steps = tuple(step if length > 1 else 0 for length, step in zip(shape, strides, strict=True))
    pending = tuple(apply for name, apply in _DEFERRED.items() if flags and flags.get(name))
    return lazy_array(shape, storage.dtype, _View(storage, offset, shape, steps, pending))


@dataclasses.dataclass(frozen=True)
class _View:
    """Reads a tensor when called. Those of tied weights are equal."""

    from_torch = True

    storage: TorchStorage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    pending: tuple[np.ufunc, ...]

    def __call__(self) -> HostArray:
        array = aligned_empty(self.shape, self.storage.dtype)
        if array.size:
            _gather(self.storage, self.offset, self.strides, array)
        if self.storage.swapped:
            array.byteswap(inplace=True)
        for operation in self.pending:
            operation(array, out=array)
        return array


def is_torch_tensor(node: Array) -> bool:
    """Whether a node is PyTorch's: any function that reads one from it says so."""
    return getattr(node.origin, "from_torch", False)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Returns how many elements lie from a view's first to its last."""
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def _gather(storage: TorchStorage, offset: int, strides: Sequence[int], into: HostArray) -> None:
    """Fills `into` from a strided view, holding at most `_MAX_SPAN` of the storage at a time."""
    size = into.itemsize
    layout = list(zip(into.shape, strides, into.strides, strict=True))
    if into.flags.c_contiguous and all(
        n == 1 or theirs * size == ours for n, theirs, ours in layout
    ):
        storage.fill(offset * size, as_bytes(into).data)
    elif (span := _span(into.shape, strides) * size) <= _MAX_SPAN:
        buffer = np.empty(span, np.uint8)
        storage.fill(offset * size, buffer.data)
        steps = [stride * size if length > 1 else 0 for length, stride, _ in layout]
        into[...] = np.ndarray(into.shape, into.dtype, buffer, strides=steps)
    else:
        axis = max(range(into.ndim), key=lambda a: (into.shape[a] > 1, strides[a]))
        first, second = np.split(into, [half := into.shape[axis] // 2], axis)
        _gather(storage, offset, strides, first)
        _gather(storage, offset + half * strides[axis], strides, second)
