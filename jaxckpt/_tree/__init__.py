"""Describes a tree separately from its array data.

A tree is described by *nodes* (see `nodes`), which hold its structure and each array's shape and
dtype. The array data is kept beside them, in a dict keyed by `Array` node.

To save, `flatten` turns the user's tree into nodes, and `host` copies its arrays to the host. To
restore, `fit` matches the stored nodes to those of a *template*, a tree of the user's that says
what the result should look like. `placing` decides where each array goes, and `assemble` builds the
result.
"""
