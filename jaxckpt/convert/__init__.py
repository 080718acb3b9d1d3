"""PyTorch weights, read without PyTorch."""

from jaxckpt.convert._weights import read_torch

__all__ = ["read_torch"]
