"""Turns nodes and their data into a live tree."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._tree import containers
from jaxckpt._tree.dtypes import HostArray
from jaxckpt._tree.nodes import Array, Constant, Data, Node, arrays


def assemble(root: Node, data: Data, targets: Mapping[Array, Array] | None = None) -> Any:
    """Returns the tree that `root` describes.

    Args:
        root: Stored nodes, or the result of fitting them to a template.
        data: The values of its arrays. The result takes over their memory.
        targets: The template leaf whose kind, dtype and sharding an array takes, if it has one.
    """
    return _build(root, _place(arrays(root), data, targets or {}))


def _build(node: Node, placed: Mapping[Array, Any]) -> Any:
    if isinstance(node, Array):
        return placed[node]
    if isinstance(node, Constant):
        return node.value
    children = {key: _build(child, placed) for key, child in node.children.items()}
    return containers.build(node, children)


def _place(nodes: list[Array], data: Data, targets: Mapping[Array, Array]) -> dict[Array, Any]:
    placed: dict[Array, Any] = {}
    shardings: dict[Array, Any] = {}
    x64 = jax.dtypes.canonicalize_dtype(np.float64) == np.float64
    for node in nodes:
        target = targets.get(node, node)
        value: Any = data[node]
        if node.kind == "key":
            value = jax.random.wrap_key_data(value, impl=node.impl)
        elif target.dtype != node.dtype:
            value = value.astype(target.stored_dtype, copy=False)
        if node.kind == "key" or (target.kind in ("jax", "key") and _jax_holds(value.dtype, x64)):
            weak = node.weak and target.dtype == node.dtype
            value = _weakly_typed(value) if weak else value
            shardings[node] = _sharding(target.origin)
        elif target.kind == "scalar":
            value = value[()]
        placed[node] = value
    # One call for all of them: most of its cost is per call.
    on_device = jax.device_put([placed[node] for node in shardings], list(shardings.values()))
    placed.update(zip(shardings, on_device, strict=True))
    return placed


@functools.lru_cache(maxsize=256)
def _jax_holds(dtype: np.dtype[Any], x64: bool) -> bool:
    """Whether JAX would keep these values as they are. With x64 off it narrows 64-bit types."""
    narrowed = ("int64", "uint64", "float64", "complex128")
    known = dtype.isnative and hasattr(jnp, dtype.name)
    return known and (x64 or dtype.name not in narrowed)


def _sharding(template: Any) -> Any:
    # An array that the user never placed must stay free to follow the other arguments of a jit.
    if isinstance(template, jax.Array) and not template.committed:
        return None
    sharding = getattr(template, "sharding", None)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        # `jax.eval_shape` gives these. They name no devices, so the mesh in force supplies them.
        return sharding.spec if not jax.sharding.get_abstract_mesh().empty else None  # type: ignore[union-attr]
    return sharding


def _weakly_typed(value: HostArray) -> Any:
    # JAX has no public cast to a weak type, but `full_like` takes the weakness of its model.
    zero = np.zeros((), value.dtype).item()
    if jnp.result_type(zero) != value.dtype:
        return value
    return jnp.vectorize(lambda element: jax.lax.full_like(zero, element))(value)
