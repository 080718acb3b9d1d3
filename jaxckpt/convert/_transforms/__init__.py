"""Invertible transforms between the layouts of PyTorch and JAX."""
