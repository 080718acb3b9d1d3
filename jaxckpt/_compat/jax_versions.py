"""Differences between versions of JAX."""

from typing import Any

import jax
import numpy as np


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
