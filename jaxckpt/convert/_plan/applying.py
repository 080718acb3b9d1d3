"""Applies a plan: reads the tensors one at a time, and makes the leaves."""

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
from jaxckpt.convert._transforms.parts import ReadTensor, compose
from jaxckpt.convert._transforms.views import view


def to_leaves(
    plan: Plan, read: ReadTensor, templates: Mapping[str, Array], *, borrowed: bool
) -> dict[str, Any]:
    """Returns the leaves that `templates` names, each with its template's dtype and sharding.

    Args:
        borrowed: Whether `read` returns views of the caller's memory, which must be copied.
    """
    # Leaves that come from the same tensor are made in a row, so caching one tensor is enough.
    read = functools.lru_cache(maxsize=1)(read)
    for part in plan.zeros:
        if part.tensor is not None and view(read(part.tensor), part.take).any():
            raise ConversionError(
                f"{part.tensor} has a non-zero bias for the new gate (b_hn), and NNX's GRUCell "
                "has no such bias. Linen's GRUCell has one."
            )

    def largest_tensor(name: str) -> tuple[int, str]:
        tensors = plan.recipes[name].tensors()
        return max(((math.prod(plan.shape_of(t)), t) for t in tensors), default=(0, ""))

    values, in_use = {}, set()
    # A tensor is briefly in memory twice, so the largest go first, while little else is loaded.
    for name in sorted(templates, key=largest_tensor, reverse=True):
        recipe, node = plan.recipes[name], templates[name]
        host = compose(name, node.shape, node.stored_dtype, recipe.parts, read)
        # JAX may use a contiguous buffer without copying it, and a NumPy leaf never copies. The
        # leaf must not share memory with the caller or another leaf, or keep a larger tensor alive.
        if len(recipe.parts) == 1 and (host.flags.c_contiguous or node.kind != "jax"):
            size, tensor = largest_tensor(name)
            if borrowed or tensor in in_use or host.size < size:
                host = _copy(host)
            in_use.add(tensor)
        values[name] = jax.block_until_ready(assemble(node, {node: host}))
        if isinstance(values[name], np.ndarray) and not host.flags.c_contiguous:
            values[name] = _copy(host)
    return values


def _copy(array: HostArray) -> HostArray:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy
