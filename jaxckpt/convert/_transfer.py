"""Carries out a plan: tensors into leaves, one at a time."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt._errors import ConversionError
from jaxckpt._tree.assemble import assemble
from jaxckpt._tree.dtypes import HostArray, aligned_empty, converted
from jaxckpt._tree.nodes import Array
from jaxckpt.convert._plan import Part, Plan
from jaxckpt.convert._views import Shape, shape_after, view, write

Read = Callable[[str], HostArray]


def folding(read: Read, folded: Mapping[str, tuple[str, str]]) -> Read:
    """Returns a reader that also gives the weights that `weight_norm` stores in two pieces."""

    def read_or_fold(name: str) -> HostArray:
        if name not in folded:
            return read(name)
        gain, direction = map(read, folded[name])
        wide = direction.astype(np.float64)
        weight: HostArray = wide * (gain.astype(np.float64) / norm_like(wide, gain.shape))
        return weight.astype(direction.dtype)

    return read_or_fold


def norm_like(weight: HostArray, shape: Shape) -> HostArray:
    axes = tuple(axis for axis in range(weight.ndim) if not shape or shape[axis] == 1)
    norm: HostArray = np.sqrt(np.square(weight, dtype=np.float64).sum(axes)).reshape(shape)
    return norm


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


def cast(values: HostArray, dtype: np.dtype[Any], name: str) -> HostArray:
    result, lost = converted(values, dtype)
    if lost:
        raise ConversionError(f"{name} is {dtype}, which cannot hold its {values.dtype} values.")
    return result


def to_leaves(
    plan: Plan, read: Read, templates: Mapping[str, Array], *, borrowed: bool
) -> dict[str, Any]:
    """Returns the leaves that `templates` names, each on its template's sharding.

    Args:
        borrowed: Whether `read` gives views of memory that is someone else's.
    """
    # Leaves cut from one tensor come in a row, so one tensor in hand is enough.
    read = functools.lru_cache(maxsize=1)(folding(read, plan.folded))
    for part in plan.zeros:
        if part.tensor is not None and view(read(part.tensor), part.take).any():
            raise ConversionError(
                f"{part.tensor} has a non-zero bias for the new gate (b_hn), which NNX's GRUCell "
                "has no place for. Linen's GRUCell has."
            )

    def largest(name: str) -> tuple[int, str]:
        tensors = plan.recipes[name].tensors()
        return max(((math.prod(plan.shape_of(t)), t) for t in tensors), default=(0, ""))

    values, adopted = {}, set()
    # The largest first: each needs room twice for a moment, and at first there is room to spare.
    for name in sorted(templates, key=largest, reverse=True):
        recipe, node = plan.recipes[name], templates[name]
        host = compose(name, node.shape, node.stored_dtype, recipe.parts, read)
        # JAX may adopt a contiguous buffer, and a NumPy leaf keeps whichever it is given.
        if len(recipe.parts) == 1 and (host.flags.c_contiguous or node.kind != "jax"):
            if borrowed or largest(name) in adopted or host.size < largest(name)[0]:
                host = _copy(host)
            adopted.add(largest(name))
        values[name] = jax.block_until_ready(assemble(node, {node: host}))
        if isinstance(values[name], np.ndarray) and not host.flags.c_contiguous:
            values[name] = _copy(host)
    return values


def _copy(array: HostArray) -> HostArray:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy
