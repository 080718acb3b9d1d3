"""Builds one leaf from parts of tensors."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from jaxckpt._loading.casting import cast
from jaxckpt._tree.dtypes import HostArray, aligned_empty
from jaxckpt._tree.shards import Shape
from jaxckpt.convert._transforms.views import Transforms, shape_after, view, write

ReadTensor = Callable[[str], HostArray]


@dataclasses.dataclass(frozen=True)
class Part:
    """A copy of some elements of a tensor into some elements of a leaf.

    Attributes:
        tensor: The tensor's name. If it is None, the leaf's elements are set to `offset`.
        take: The transforms that select the elements from the tensor.
        into: The transforms that select their places in the leaf.
        mode: `"set"` writes the elements, and `"add"` adds them to an earlier part. `"copy"` writes
            a second copy, which training may change separately and which `to_torch` ignores.
        offset: A number that is added to each element.
    """

    tensor: str | None
    take: Transforms = ()
    into: Transforms = ()
    mode: Literal["set", "add", "copy"] = "set"
    offset: float = 0


def compose(
    name: str, shape: Shape, dtype: np.dtype[Any], parts: Sequence[Part], read: ReadTensor
) -> HostArray:
    """Returns the values of the leaf `name`. They may be a view of an array that `read` gave."""
    first = parts[0]
    if len(parts) == 1 and first.tensor is not None and not first.into and not first.offset:
        return cast(view(read(first.tensor), first.take), dtype, name).reshape(shape)
    result = aligned_empty(shape, dtype)
    result.fill(0)
    for part in parts:
        place = shape_after(shape, part.into)
        values = np.zeros(place) if part.tensor is None else view(read(part.tensor), part.take)
        if part.mode == "add" or part.offset:
            earlier = view(result, part.into).astype(np.float64) if part.mode == "add" else 0
            values = values.reshape(place).astype(np.float64) + earlier + part.offset
        write(result, part.into, cast(np.asarray(values), dtype, name))
    return result
