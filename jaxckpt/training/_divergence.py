"""Stops a run whose loss has diverged."""

import math
from typing import SupportsFloat

import jax

from jaxckpt._errors import CheckpointError


class DivergenceError(CheckpointError):
    """`check_loss` found a loss that is not finite, or is over its limit."""


def check_loss(
    loss: SupportsFloat, limit: float | None = None, *, step: int | jax.Array | None = None
) -> float:
    """Raises if the loss has diverged. Call it outside `jax.jit`, before you save.

    It blocks until the device has computed the loss.

    Args:
        loss: A scalar.
        limit: The highest loss that is accepted. By default, any finite loss is.
        step: The training step, for the error message.

    Returns:
        The loss, as a Python float.

    Raises:
        DivergenceError: If the loss is NaN, infinite or over `limit`.

    Example:
        >>> jaxckpt.training.check_loss(jnp.float32(0.5), limit=10)
        0.5
    """
    value, where = float(loss), "" if step is None else f" at step {step}"
    if not math.isfinite(value):
        raise DivergenceError(f"The loss is {value}{where}. Resume with a lower learning rate.")
    if limit is not None and value > limit:
        raise DivergenceError(f"The loss is {value:g}{where}, over the limit of {limit:g}.")
    return value
