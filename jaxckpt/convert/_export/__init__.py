"""From JAX back to PyTorch."""
