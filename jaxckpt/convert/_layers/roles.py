"""Tells from its name what a tensor or a leaf does in its layer.

The standard roles are "weight", "bias", "mean" and "var". A name has the same role on both sides,
since models ported from one library to another often keep their names.
"""

from collections.abc import Mapping

from jaxckpt._models.weights import ALL_CONVENTIONS
from jaxckpt._tree.shards import Shape

WEIGHT_KINDS = {"weight": "kernel", "gamma": "norm"} | {
    name: kind for library in ALL_CONVENTIONS for name, kind in library.weight_kinds.items()
}
"""The names of a layer's main weight, each with the kind of layer that it suggests."""

ROLES = (
    dict.fromkeys(WEIGHT_KINDS, "weight")
    | {"beta": "bias", "running_mean": "mean", "running_var": "var"}
    | {name: role for library in ALL_CONVENTIONS for name, role in library.other_roles.items()}
)


def kind_from_shapes(shapes: Mapping[str, Shape]) -> str | None:
    """Returns "kernel" or "norm" from the shape in each role, or None if there is no layer."""
    if {"mean", "var"} <= shapes.keys():
        return "norm"
    if "weight" not in shapes:
        return None
    is_elementwise = len(shapes["weight"]) < 2 or shapes.get("bias") == shapes["weight"]
    return "norm" if is_elementwise else "kernel"
