"""Differences between versions of JAX."""

from typing import Any

import jax
import numpy as np


def is_traced_ref(value: Any) -> bool:
    """Whether this stands for a `jax.Ref` under a trace.

    Unnecessary from JAX 0.8.2, where such a value is no longer an instance of `jax.Array`.
    """
    return isinstance(value, jax.core.Tracer) and isinstance(jax.typeof(value), jax.ref.AbstractRef)


def is_ref(value: Any) -> bool:
    """Whether this is a `jax.Ref`, also under a trace. Unnecessary from JAX 0.8.0."""
    return isinstance(value, jax.Ref) or is_traced_ref(value)


def current_mesh() -> Any:
    """Returns the mesh that `jax.set_mesh` has set, with its devices, or None.

    Unnecessary from JAX 0.8.1, which has `get_mesh`.
    """
    if hasattr(jax.sharding, "get_mesh"):
        mesh = jax.sharding.get_mesh()
        return None if mesh.empty else mesh
    try:
        shape: Any = jax.ShapeDtypeStruct((), np.int32, sharding=jax.sharding.PartitionSpec())
    except TypeError:  # No mesh is set, so a bare PartitionSpec means nothing.
        return None
    return shape.sharding.mesh
