"""A sample of zeros or ones serves to initialise a model, and to prove almost nothing of it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

DOUBT = "The sample is one value throughout, so the outputs can agree by chance. Use a random one."


def _arrays(sample: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(sample) if isinstance(leaf, np.ndarray | jax.Array)]


def is_dummy(sample: Any) -> bool:
    arrays = [np.asarray(array) for array in _arrays(sample) if array.size > 1]
    return bool(arrays) and all((array == array.flat[0]).all() for array in arrays)


def enlivened(sample: Any) -> Any | None:
    """Returns the sample with noise in its largest floating array; None if it has no such array."""
    floating = [array for array in _arrays(sample) if jnp.issubdtype(array.dtype, jnp.floating)]
    if not floating:
        return None
    largest = max(floating, key=lambda array: array.size)
    noise = np.random.default_rng(0).standard_normal(largest.shape).astype(largest.dtype)
    return jax.tree.map(lambda leaf: noise if leaf is largest else leaf, sample)
