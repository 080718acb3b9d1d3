"""Applies a plan backwards, to make PyTorch's tensors from the leaves."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxckpt._errors import ConversionError
from jaxckpt._tree.dtypes import HostArray, dtype_from_name
from jaxckpt.convert._plan.plan import Plan
from jaxckpt.convert._sources.constants import rebuild_constant
from jaxckpt.convert._transforms.parts import Part
from jaxckpt.convert._transforms.views import Transforms, view, write


def to_tensors(plan: Plan, leaves: Mapping[str, Any]) -> Iterator[tuple[str, HostArray]]:
    """Yields every tensor that the leaves, a tie or a stored constant determine completely."""
    used = plan.used()
    made: dict[str, HostArray] = {}
    for tensor, parts in _uses(plan, leaves).items():
        stored = plan.folded.shaped_like(tensor)
        if used[stored] >= 1:
            values, norm = _gathered(plan, stored, parts, leaves), plan.folded.get(tensor)
            made |= norm.invert(values, plan.shape_of(norm.gain)) if norm else {tensor: values}
    for name, spec in plan.tensors.items():
        if spec.tied_to is not None and spec.tied_to in made:
            other = made[spec.tied_to]
            if not np.array_equal(made.setdefault(name, other), other, equal_nan=True):
                raise ConversionError(
                    f"{name} and {spec.tied_to} are one tensor in PyTorch, but the leaves that "
                    "they became now differ."
                )
        elif spec.constant is not None:
            dtype = dtype_from_name(spec.dtype)
            made[name] = rebuild_constant(name, spec.shape, dtype, spec.constant)
        if name in made:
            yield name, made[name]


def _uses(plan: Plan, leaves: Mapping[str, Any]) -> dict[str, list[tuple[str, Part]]]:
    """Returns, for each tensor, the parts that can restore it, each with its leaf's name."""
    uses: dict[str, list[tuple[str, Part]]] = {}
    for name, recipe in plan.recipes.items():
        for part in recipe.parts:
            if part.tensor is not None:
                # If two tensors were summed, the first gets the whole sum and the second zeros.
                uses.setdefault(part.tensor, []).extend([(name, part)] * (part.mode == "set"))
            elif recipe.trainable and _has_changed(leaves[name], part):
                raise ConversionError(f"{name} has been trained, and PyTorch's layer has no bias.")
    return uses


def _has_changed(leaf: Any, constant: Part) -> bool:
    return bool((view(np.asarray(leaf), constant.into) != constant.offset).any())


def _gathered(
    plan: Plan, tensor: str, parts: list[tuple[str, Part]], leaves: Mapping[str, Any]
) -> HostArray:
    """Returns a tensor in its PyTorch dtype, or in a wider one if that dtype would round it."""
    spec, hosts = plan.tensors[tensor], {name: np.asarray(leaves[name]) for name, _ in parts}
    own = dtype_from_name(spec.dtype)
    dtypes = [own, *(host.dtype for host in hosts.values())]
    widest = max([*dtypes, np.dtype("f4")], key=lambda dtype: dtype.itemsize)
    wide = own if len(set(dtypes)) == 1 else widest
    result = np.zeros(spec.shape, wide)
    written: dict[Transforms, str] = {}
    for name, part in parts:
        values = view(hosts[name], part.into).astype(wide, copy=False)
        values = values - wide.type(part.offset) if part.offset else values
        first = written.setdefault(part.take, name)
        if first == name:
            write(result, part.take, values)
        elif not np.array_equal(view(result, part.take).ravel(), values.ravel(), equal_nan=True):
            raise ConversionError(f"{first} and {name} both came from {tensor}, but now differ.")
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = result.astype(own, copy=False)
    return narrow if wide == own or np.array_equal(narrow, result, equal_nan=True) else result
