"""Opens the inputs of a conversion: the PyTorch tensors, and the JAX model that they will fill."""
