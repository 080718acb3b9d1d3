"""Builds one leaf from parts of tensors."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from jaxckpt._loading.casting import cast
from jaxckpt._models.model import Shape
from jaxckpt._tree.dtypes import HostArray, aligned_empty
from jaxckpt.convert._transforms.views import Transforms, shape_after, view, write

Read = Callable[[str], HostArray]


@dataclasses.dataclass(frozen=True)
class Part:
    """Some elements of a tensor, which are some elements of a leaf.

    Attributes:
        tensor: Its name. With none, the leaf's elements are just `offset`.
        take: The steps that pick them from the tensor.
        into: The steps that pick them from the leaf.
        mode: `"add"` adds them to an earlier part. `"copy"` marks a duplicate that training
            changes apart from the original, and that does not go back to PyTorch.
    """

    tensor: str | None
    take: Transforms = ()
    into: Transforms = ()
    mode: Literal["set", "add", "copy"] = "set"
    offset: float = 0


def compose(
    name: str, shape: Shape, dtype: np.dtype[Any], parts: Sequence[Part], read: Read
) -> HostArray:
    """Returns a leaf's values. They may be a view of what `read` gave."""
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
