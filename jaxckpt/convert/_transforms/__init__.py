"""Invertible transforms between the layouts of PyTorch and JAX.

`views` has the four that a mapping stores: `Reshape`, `Transpose`, `Flip` and `Slice`. `view`
applies a sequence of them, and `write` inverts it. `FusedSlice`, `GateOrder`, `RotaryOrder`,
`Layout` and einops `patterns` expand into such sequences, so they are invertible too. `WeightNorm`
changes values, and has its own inverse. `parts` combines transformed tensors into a leaf.
"""
