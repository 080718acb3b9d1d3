"""Matching by running both models, and checking that they agree.

`torch_run` records what each PyTorch layer takes and gives. `tracing` turns the Flax model into a
`graph` whose weights can be filled in one layer at a time. `search` does that, trying `options`
until each layer gives what PyTorch's gave, and `diagnosis` explains where none does.
"""
