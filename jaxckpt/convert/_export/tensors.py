"""Carries out a plan backwards: leaves into PyTorch's tensors."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxckpt._errors import ConversionError
from jaxckpt._tree.dtypes import HostArray, dtype_from_name
from jaxckpt.convert._plan.plan import Plan
from jaxckpt.convert._sources.constants import rebuild_constant
from jaxckpt.convert._transforms.parts import Part
from jaxckpt.convert._transforms.views import Transforms, view, write
from jaxckpt.convert._transforms.weight_norm import norm_like


def to_tensors(plan: Plan, leaves: Mapping[str, Any]) -> Iterator[tuple[str, HostArray]]:
    """Yields each tensor that the leaves, a tie or a constant can give whole."""
    used, made = plan.used(), {}
    for tensor, parts in _uses(plan, leaves).items():
        *gain, stored = plan.stored(tensor)
        if used[stored] >= 1:
            made[stored] = whole = _gathered(plan, stored, parts, leaves)
            made |= {n: norm_like(whole, plan.tensors[n].shape).astype(whole.dtype) for n in gain}
    for name, spec in plan.tensors.items():
        if spec.tied_to is not None and spec.tied_to in made:
            other = made[spec.tied_to]
            if not np.array_equal(made.setdefault(name, other), other, equal_nan=True):
                raise ConversionError(
                    f"{name} and {spec.tied_to} are one tensor in PyTorch, but the leaves that "
                    "they became now differ."
                )
        elif spec.constant is not None:
            made[name] = rebuild_constant(
                name, spec.shape, dtype_from_name(spec.dtype), spec.constant
            )
        if name in made:
            yield name, made[name]


def _uses(plan: Plan, leaves: Mapping[str, Any]) -> dict[str, list[tuple[str, Part]]]:
    uses: dict[str, list[tuple[str, Part]]] = {}
    for name, recipe in plan.recipes.items():
        for part in recipe.parts:
            if part.tensor is not None:
                # Of two tensors that were summed, the first takes the whole sum.
                uses.setdefault(part.tensor, []).extend([(name, part)] * (part.mode == "set"))
            elif (
                recipe.trainable
                and (view(np.asarray(leaves[name]), part.into) != part.offset).any()
            ):
                raise ConversionError(f"{name} has been trained, and PyTorch's layer has no bias.")
    return uses


def _gathered(
    plan: Plan, tensor: str, parts: list[tuple[str, Part]], leaves: Mapping[str, Any]
) -> HostArray:
    """Returns a tensor in its own dtype, or in a wider one if that would round what was learnt."""
    spec, hosts = plan.tensors[tensor], {name: np.asarray(leaves[name]) for name, _ in parts}
    own = dtype_from_name(spec.dtype)
    dtypes = [own, *(host.dtype for host in hosts.values())]
    wide = (
        own if len(set(dtypes)) == 1 else max([*dtypes, np.dtype("f4")], key=lambda d: d.itemsize)
    )
    result = np.zeros(spec.shape, wide)
    written: dict[Transforms, str] = {}
    for name, part in parts:
        values = view(hosts[name], part.into).astype(wide, copy=False)
        values = values - wide.type(part.offset) if part.offset else values
        if (first := written.setdefault(part.take, name)) == name:
            write(result, part.take, values)
        elif not np.array_equal(view(result, part.take).ravel(), values.ravel(), equal_nan=True):
            raise ConversionError(f"{first} and {name} both came from {tensor}, but now differ.")
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = result.astype(own, copy=False)
    return narrow if wide == own or np.array_equal(narrow, result, equal_nan=True) else result
