"""Carries out a plan: tensors into leaves, one at a time."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxckpt._errors import ConversionError
from jaxckpt._tree.assemble import assemble
from jaxckpt._tree.dtypes import HostArray, aligned_empty
from jaxckpt._tree.nodes import Array
from jaxckpt.convert._plan.plan import Plan
from jaxckpt.convert._transforms.parts import Read, compose
from jaxckpt.convert._transforms.views import view
from jaxckpt.convert._transforms.weight_norm import folding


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
