"""Replaces a sample of all zeros or ones, on which wrong weights can give the right outputs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._errors import warn


def replace_constant_sample(sample: Any, may_replace: bool) -> tuple[Any, list[str]]:
    """Returns the sample to run, and notes for the report.

    If each array of `sample` repeats one value, the largest floating array is replaced with noise.
    If that is not allowed, or there is no floating array, it warns instead.
    """
    arrays = [leaf for leaf in jax.tree.leaves(sample) if isinstance(leaf, np.ndarray | jax.Array)]
    values = [np.asarray(array) for array in arrays if array.size > 1]
    if not values or not all((array == array.flat[0]).all() for array in values):
        return sample, []
    floating = [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
    if not (floating and may_replace):
        warn(
            "The sample is one value throughout, so the outputs can agree by chance. Use a random "
            "sample."
        )
        return sample, []
    largest = max(floating, key=lambda array: array.size)
    noise = np.random.default_rng(0).standard_normal(largest.shape).astype(largest.dtype)
    note = "The sample was one value throughout, so it was replaced with noise."
    return jax.tree.map(lambda leaf: noise if leaf is largest else leaf, sample), [note]
