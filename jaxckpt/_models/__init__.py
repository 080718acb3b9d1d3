"""All that jaxckpt knows of each model library.

`linen`, `nnx`, `haiku`, `equinox` and `stateful` are the adapters. Through them, `flattening`
takes a user's tree apart, `building` puts it together again, and `weights` says what a model's
leaves are for. No adapter imports its library unless the user's program already has.
"""
