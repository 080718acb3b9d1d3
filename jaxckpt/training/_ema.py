"""An exponential moving average of weights. It is a dict of arrays, to keep in `extras`."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._errors import CheckpointError
from jaxckpt._models.settings import with_settings, without_settings


def _is_averaged(leaf: Any) -> bool:
    return bool(jnp.issubdtype(jnp.asarray(leaf).dtype, jnp.inexact))


def _widened(leaf: Any) -> Any:
    """In half precision, a step of `1 - decay` would round to nothing."""
    leaf = jnp.asarray(leaf)
    return leaf.astype(jnp.float32) if _is_averaged(leaf) and leaf.dtype.itemsize < 4 else leaf


def ema_init(weights: Any) -> dict[str, Any]:
    """Returns `{"average": ..., "count": 0}` for any tree, such as parameters and model state."""
    # Copies, so that both can be donated.
    average = jax.tree.map(lambda leaf: _widened(leaf).copy(), without_settings(weights))
    return {"average": average, "count": jnp.zeros((), jnp.int32)}


def ema_update(
    ema: dict[str, Any], weights: Any, *, decay: float = 0.9999, ramp: float = 2000
) -> dict[str, Any]:
    """Returns the average after one more update. Leaves that are not floating are copied.

    Update number `n`, from 1, keeps `decay * (1 - exp(-n / ramp))` of the average, so that the
    first weights are soon forgotten. With `ramp=0` it keeps `decay` from the start.
    """
    if not 0 <= decay <= 1 or ramp < 0:
        raise CheckpointError(f"decay must be 0 to 1, and ramp at least 0, not {decay} and {ramp}.")
    count = ema["count"] + 1
    # As a sum of small terms, since float32 holds `1 - 0.9999` to only three digits.
    taken = (1 - decay) + (decay * jnp.exp(-count / ramp) if ramp else 0)

    def step(average: Any, leaf: Any) -> Any:
        if not _is_averaged(leaf):
            return jnp.asarray(leaf).copy()
        return (average + taken * (_widened(leaf) - average)).astype(average.dtype)

    average = jax.tree.map(step, ema["average"], without_settings(weights))
    return {"average": average, "count": count}


def ema_weights(ema: dict[str, Any], like: Any) -> Any:
    """Returns the average in the dtypes of the weights `like`."""
    average = jax.tree.map(
        lambda average, leaf: (
            average.astype(jnp.asarray(leaf).dtype) if _is_averaged(leaf) else average
        ),
        ema["average"],
        without_settings(like),
    )
    return with_settings(average, like)
