"""Everything that jaxckpt knows about each model library.

`linen`, `nnx`, `haiku`, `equinox`, `pytorch` and `stateful` each cover one library or kind of
object. Using them, `flattening` turns a user's tree into nodes, `building` turns nodes back into a
tree, and `weights` tells a model's parameters from its other leaves. To recognise an object, these
modules look only at libraries that the user's program has already imported.
"""
