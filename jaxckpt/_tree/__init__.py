"""Trees apart from their data: paths, structure, leaves, and fitting one tree to another.

`flatten` turns a live tree into nodes, `fit` lays stored nodes over a template's, and `assemble`
turns nodes and their data back into a live tree.
"""
