"""Rearrangements of an array, as data that can be followed in either direction."""

from typing import Literal, TypeAlias

import numpy as np

from jaxckpt._models.model import Shape
from jaxckpt._tree.dtypes import HostArray

Transform: TypeAlias = tuple[Literal["reshape", "transpose", "flip", "slice"], tuple[int, ...]]
"""A name and its arguments: a shape, an order of axes, some axes, or `(axis, start, stop)`."""
Transforms: TypeAlias = tuple[Transform, ...]


def view(array: HostArray, steps: Transforms) -> HostArray:
    """Returns the elements that `steps` pick, with no copy where NumPy can avoid one."""
    for name, arguments in steps:
        match name:
            case "reshape":
                array = array.reshape(arguments)
            case "transpose":
                array = array.transpose(arguments)
            case "flip":
                array = np.flip(array, arguments)
            case "slice":
                axis, start, stop = arguments
                array = array[(*[slice(None)] * range(array.ndim)[axis], slice(start, stop))]
            case _:
                raise ValueError(f"unknown step {name!r}")
    return array


def write(array: HostArray, steps: Transforms, values: HostArray) -> None:
    """Sets the elements that `steps` pick to `values`, both taken in C order."""
    if steps:
        inner = view(array, steps[:1])
        write(inner, steps[1:], values)
        if not np.may_share_memory(inner, array):
            array[...] = inner.reshape(array.shape)
    elif array.flags.c_contiguous:
        array.reshape(values.shape)[...] = values
    else:
        array[...] = values.reshape(array.shape)


def shape_after(shape: Shape, steps: Transforms) -> Shape:
    return tuple(view(np.broadcast_to(np.False_, shape), steps).shape)


def simplified(steps: list[Transform]) -> Transforms:
    """Returns the same rearrangement without its needless steps."""
    result: list[Transform] = []
    for name, arguments in steps:
        if result and name == result[-1][0] and name in ("reshape", "transpose"):
            _, earlier = result.pop()
            if name == "transpose":
                arguments = tuple(earlier[axis] for axis in arguments)
        if name != "transpose" or arguments != tuple(sorted(arguments)):
            result.append((name, arguments))
    while result and result[-1][0] == "reshape":
        result.pop()
    return tuple(result)


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
