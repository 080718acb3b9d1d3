"""Helpers for fine-tuning and training, as small functions on top of optax.

    params, report = jaxckpt.load_pretrained("runs/base", params, skip="head")
    tx = training.freeze(optax.adamw(1e-3), trainable=report)

The functions that take weights accept those of Linen, NNX, Haiku and Equinox.
"""

from jaxckpt.training._average import average
from jaxckpt.training._builders import build_loss, build_optimizer, build_schedule, fill_path
from jaxckpt.training._divergence import DivergenceError, check_loss
from jaxckpt.training._ema import ema_init, ema_update, ema_weights
from jaxckpt.training._freezing import freeze, layer_order, unfreeze_gradually
from jaxckpt.training._plateau import Plateau
from jaxckpt.training._pretrained import load_pretrained
from jaxckpt.training._reinitialize import reinitialize
from jaxckpt.training._summary import (
    LeafSummary,
    ModelSummary,
    ParameterCount,
    count_parameters,
    summary,
)

__all__ = [
    "DivergenceError",
    "LeafSummary",
    "ModelSummary",
    "ParameterCount",
    "Plateau",
    "average",
    "build_loss",
    "build_optimizer",
    "build_schedule",
    "check_loss",
    "count_parameters",
    "ema_init",
    "ema_update",
    "ema_weights",
    "fill_path",
    "freeze",
    "layer_order",
    "load_pretrained",
    "reinitialize",
    "summary",
    "unfreeze_gradually",
]
