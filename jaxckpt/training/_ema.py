"""An exponential moving average (EMA) of weights."""

from typing import TypedDict

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxckpt._errors import CheckpointError
from jaxckpt._models.settings import with_settings, without_settings
from jaxckpt._typing import PyTree
from jaxckpt.training._leaves import WeightsT


class EmaState(TypedDict):
    """A plain dict of arrays, so that it passes through `jax.jit` and fits in `State.extras`."""

    average: PyTree
    count: jax.Array


def ema_init(weights: PyTree) -> EmaState:
    """Starts an exponential moving average at `weights`.

    Args:
        weights: Any tree of arrays, such as the parameters together with the model state.

    Returns:
        The dict `{"average": ..., "count": 0}`, with a copy of the weights. Floating-point leaves
        narrower than float32 are widened to float32. To checkpoint it, keep it in `State.extras`.

    Example:
        >>> ema = jaxckpt.training.ema_init({"w": jnp.ones(2, jnp.bfloat16)})
        >>> ema["average"]
        {'w': Array([1., 1.], dtype=float32)}
    """
    # The copy lets the caller donate both the weights and the average.
    average = jax.tree.map(lambda leaf: _widened(leaf).copy(), without_settings(weights))
    return {"average": average, "count": jnp.zeros((), jnp.int32)}


def ema_update(
    ema: EmaState, weights: PyTree, *, decay: float = 0.9999, ramp: float = 2000
) -> EmaState:
    """Moves an exponential moving average toward `weights`.

    Update number `n`, counting from 1, keeps the fraction `decay * (1 - exp(-n / ramp))` of the
    old average. Leaves that are not floating-point are copied from `weights`.

    Args:
        ema: The state from `ema_init`, or from an earlier update.
        weights: The current weights, with the structure that was given to `ema_init`.
        decay: The fraction of the old average that is kept, once the ramp is over.
        ramp: The time constant, in updates, with which that fraction rises from 0 to `decay`, so
            that the initial weights are soon forgotten. With 0, it is `decay` from the start.

    Returns:
        The new state. `ema_weights` turns it back into weights.

    Example:
        >>> ema = jaxckpt.training.ema_init({"w": 0.0})
        >>> ema = jaxckpt.training.ema_update(ema, {"w": 1.0}, decay=0.75, ramp=0)
        >>> float(ema["average"]["w"]), int(ema["count"])
        (0.25, 1)
    """
    if not 0 <= decay <= 1 or ramp < 0:
        raise CheckpointError(
            f"decay must be from 0 to 1, and ramp at least 0, not decay={decay} and ramp={ramp}."
        )
    count = ema["count"] + 1
    # A sum of small terms. Subtracting the kept fraction from 1 in float32 would leave only three
    # correct digits of `1 - 0.9999`.
    step_size = (1 - decay) + (decay * jnp.exp(-count / ramp) if ramp else 0)

    def update(average: jax.Array, leaf: ArrayLike) -> jax.Array:
        if not _is_averaged(leaf):
            return jnp.asarray(leaf).copy()
        return (average + step_size * (_widened(leaf) - average)).astype(average.dtype)

    average = jax.tree.map(update, ema["average"], without_settings(weights))
    return {"average": average, "count": count}


def ema_weights(ema: EmaState, like: WeightsT) -> WeightsT:
    """Turns an exponential moving average into weights that the model can run with.

    Args:
        ema: The state from `ema_init` or `ema_update`.
        like: The current weights. Their values are not used.

    Returns:
        The average, with the structure and dtypes of `like`.

    Example:
        >>> weights = {"w": jnp.ones(2, jnp.bfloat16)}
        >>> jaxckpt.training.ema_weights(jaxckpt.training.ema_init(weights), like=weights)
        {'w': Array([1, 1], dtype=bfloat16)}
    """

    def cast(average: jax.Array, leaf: ArrayLike) -> jax.Array:
        return average.astype(jnp.asarray(leaf).dtype) if _is_averaged(leaf) else average

    arrays = jax.tree.map(cast, ema["average"], without_settings(like))
    weights: WeightsT = with_settings(arrays, like)
    return weights


def _is_averaged(leaf: ArrayLike) -> bool:
    return bool(jnp.issubdtype(jnp.asarray(leaf).dtype, jnp.inexact))


def _widened(leaf: ArrayLike) -> jax.Array:
    """Casts to at least float32. In half precision, a step of `1 - decay` would be rounded away."""
    array = jnp.asarray(leaf)
    return array.astype(jnp.float32) if _is_averaged(array) and array.dtype.itemsize < 4 else array
