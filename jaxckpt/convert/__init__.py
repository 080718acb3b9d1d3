"""PyTorch weights to Flax and back."""

from jaxckpt.convert._conversion import Conversion
from jaxckpt.convert._from_torch import from_torch
from jaxckpt.convert._weights import read_torch

__all__ = ["Conversion", "from_torch", "read_torch"]
