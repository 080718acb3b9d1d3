"""Stops a run whose loss has diverged. `Checkpoint(check_finite=True)` guards its saves."""

import math
from typing import Any

from jaxckpt._errors import CheckpointError


class DivergenceError(CheckpointError):
    """The loss is not finite, or is over its limit."""


def check_loss(loss: Any, limit: float | None = None, *, step: Any = None) -> float:
    """Returns the loss as a float, which waits for it. Call it outside `jit`, before saving."""
    value, where = float(loss), "" if step is None else f" at step {step}"
    if not math.isfinite(value):
        raise DivergenceError(f"The loss is {value}{where}. Resume with a lower learning rate.")
    if limit is not None and value > limit:
        raise DivergenceError(f"The loss is {value:g}{where}, over the limit of {limit:g}.")
    return value
