"""Carries out a plan: tensors into leaves, and leaves back into tensors."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._errors import ConversionError
from jaxckpt._tree.assemble import assemble
from jaxckpt._tree.dtypes import HostArray, aligned_empty, dtype_from_name
from jaxckpt._tree.nodes import Array
from jaxckpt.convert import _constants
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
        weight: HostArray = wide * (gain.astype(np.float64) / _norm(wide, gain.shape))
        return weight.astype(direction.dtype)

    return read_or_fold


def _norm(weight: HostArray, shape: Shape) -> HostArray:
    axes = tuple(axis for axis in range(weight.ndim) if not shape or shape[axis] == 1)
    norm: HostArray = np.sqrt(np.square(weight, dtype=np.float64).sum(axes)).reshape(shape)
    return norm


def compose(
    name: str, shape: Shape, dtype: np.dtype[Any], parts: Sequence[Part], read: Read
) -> HostArray:
    """Returns a leaf's values. They may be a view of what `read` gave."""
    first = parts[0]
    if len(parts) == 1 and first.tensor is not None and not first.into and not first.offset:
        return _cast(view(read(first.tensor), first.take), dtype, name).reshape(shape)
    result = aligned_empty(shape, dtype)
    result.fill(0)
    for part in parts:
        place = shape_after(shape, part.into)
        values = np.zeros(place) if part.tensor is None else view(read(part.tensor), part.take)
        if part.mode == "add" or part.offset:
            earlier = view(result, part.into).astype(np.float64) if part.mode == "add" else 0
            values = values.reshape(place).astype(np.float64) + earlier + part.offset
        write(result, part.into, _cast(np.asarray(values), dtype, name))
    return result


def _cast(values: HostArray, dtype: np.dtype[Any], name: str) -> HostArray:
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(dtype)
    if np.can_cast(values.dtype, dtype):
        return cast
    if jnp.issubdtype(dtype, jnp.inexact):
        lost = not np.isfinite(cast).all() and (np.isfinite(values) & ~np.isfinite(cast)).any()
    else:
        lost = (cast != values).any()
    if lost:
        raise ConversionError(f"{name} is {dtype}, which cannot hold its {values.dtype} values.")
    return cast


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


def to_tensors(plan: Plan, leaves: Mapping[str, Any]) -> Iterable[tuple[str, HostArray]]:
    """Yields each tensor that the leaves, a tie or a constant can give whole."""
    uses: dict[str, list[tuple[str, Part]]] = {}
    for name, recipe in plan.recipes.items():
        for part in recipe.parts:
            if part.tensor is not None and part.mode != "copy":
                uses.setdefault(part.tensor, []).append((name, part))
    used, made = plan.used(), {}
    for tensor, parts in uses.items():
        *gain, stored = plan.stored(tensor)
        if used[stored] >= 1:
            made[stored] = _gathered(plan, stored, parts, leaves)
            for name in gain:
                made[name] = _norm(made[stored], plan.tensors[name].shape)
    for name, spec in plan.tensors.items():
        if spec.tied_to in made and name in made:
            if not np.array_equal(made[name], made[spec.tied_to], equal_nan=True):
                raise ConversionError(
                    f"{name} and {spec.tied_to} are one tensor in PyTorch, but the leaves that "
                    "they became now differ."
                )
        elif spec.tied_to in made:
            made[name] = made[spec.tied_to]
        elif spec.constant is not None:
            made[name] = _constants.rebuild(name, spec)
        if name in made:
            yield name, made[name].astype(dtype_from_name(spec.dtype), copy=False)


def _gathered(
    plan: Plan, tensor: str, parts: list[tuple[str, Part]], leaves: Mapping[str, Any]
) -> HostArray:
    spec = plan.tensors[tensor]
    result, written = np.zeros(spec.shape, dtype_from_name(spec.dtype)), {}
    hosts = {name: np.asarray(leaves[name]) for name, _ in parts}
    # Of two tensors that were summed, the first takes the whole sum.
    for name, part in (use for use in parts if use[1].mode == "set"):
        values = view(hosts[name], part.into)
        values = _cast(values - part.offset if part.offset else values, result.dtype, tensor)
        before = view(result, part.take).reshape(values.shape) if part.take in written else values
        if part.take in written and not np.array_equal(before, values, equal_nan=True):
            raise ConversionError(
                f"{written[part.take]} and {name} both came from {tensor}, but now differ."
            )
        write(result, part.take, values)
        written[part.take] = name
    return result
