"""Flax NNX, whose modules are graphs of mutable objects that may share their variables."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jaxckpt._compat import flax_versions
from jaxckpt._models.model import Model, Purpose, is_instance
from jaxckpt._tree import containers
from jaxckpt._tree.nodes import Path

_BOOKKEEPING = "_pytree__state"
"""The attribute in which NNX notes the trace that an object was made under. It holds no data."""

_PURPOSES: dict[str, Purpose] = {
    "Param": "parameter",
    "BatchStat": "statistic",
    "RngState": "random",
}


def is_a(value: Any, name: str) -> bool:
    """Whether `value` is an instance of the class `nnx.<name>`."""
    return is_instance(value, "flax.nnx", name)


def is_graph_node(value: Any) -> bool:
    """Whether this is a module, an optimizer, `Rngs`, a metric or another such object."""
    return is_a(value, "Pytree")


def recognise(value: Any) -> Model | None:
    if is_a(value, "Module"):
        from flax import nnx

        graph, state = nnx.split(value)
        return Model("nnx", state, graph)
    return Model("nnx", value) if is_a(value, "State") else None


def purpose(path: Path, box: Any) -> Purpose:
    return next((_PURPOSES[name] for name in _PURPOSES if is_a(box, name)), "other")


def rebuild(tree: Any, graph: Any) -> Any:
    if graph is None:
        return tree
    from flax import nnx

    return nnx.merge(graph, tree)


def arrays_of_type(node: Any, variable: str) -> list[Any]:
    """Returns the arrays of a graph node's variables of the class `nnx.<variable>`."""
    from flax import nnx

    return jax.tree.leaves(nnx.state(node, getattr(nnx, variable)))


def submodules(model: Any) -> dict[tuple[str, ...], Any]:
    """Returns a module and every module within it, each by the first path that leads to it."""
    from flax import nnx

    nodes = nnx.iter_graph(model)
    return {tuple(map(str, path)): node for path, node in nodes if isinstance(node, nnx.Module)}


def attributes(node: Any) -> list[tuple[Hashable, Any]]:
    """Returns the attributes of a graph node that are data, in the order of `nnx.state`."""
    if not containers.is_pytree_node(node):
        return [(name, value) for name, value in sorted(vars(node).items()) if _holds_data(value)]
    data = dict(containers.children_of(node, "object"))
    data.pop(_BOOKKEEPING, None)
    if not flax_versions.static_attributes_may_hold_data():
        return list(data.items())
    return [
        (name, value)
        for name, value in sorted(vars(node).items())
        if name in data or (isinstance(value, list | dict | tuple) and _holds_data(value))
    ]


def _holds_data(value: Any) -> bool:
    return any(map(_is_data, jax.tree.leaves(value, is_leaf=_is_data)))


def traced_attributes(node: Any) -> dict[Hashable, Any]:
    """Returns the bare arrays that were assigned under a trace, which NNX takes for static."""
    data = dict(attributes(node))
    return {
        name: value
        for name, value in vars(node).items()
        if isinstance(value, jax.core.Tracer) and name not in data
    }


def _is_data(value: Any) -> bool:
    is_array = isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct | jax.Ref)
    return is_array or is_graph_node(value) or is_a(value, "Variable")


def shallow_copy(node: Any) -> Any:
    """Returns a copy that belongs to the present trace, with the same attributes."""
    from flax import nnx

    copy = object.__new__(type(node))
    vars(copy).update(vars(node))
    vars(copy)[_BOOKKEEPING] = jax.tree.map(lambda leaf: leaf, vars(node)[_BOOKKEEPING])
    for name in traced_attributes(node):
        setattr(copy, str(name), nnx.data(None))
    return copy


def get_attribute(node: Any, key: Hashable) -> Any:
    return vars(node)[flax_versions.attribute_key(node, key)]


def set_attributes(node: Any, values: Mapping[Hashable, Any]) -> None:
    """Sets attributes that exist. `setattr` would decide anew whether each is data or static."""
    vars(node).update({flax_versions.attribute_key(node, k): v for k, v in values.items()})


def plain_variable(variable: Any) -> Any:
    """Returns a copy of a hijax variable as an ordinary one, which is a pytree."""
    metadata = {**variable.get_metadata(), "hijax": False}
    return flax_versions.variable_type(variable).from_metadata(value_of(variable), metadata)


def variable_like(variable: Any, value: Any) -> Any:
    """Returns a new variable with the class and metadata of `variable`."""
    return flax_versions.variable_type(variable).from_metadata(value, dict(variable.get_metadata()))


def value_of(variable: Any) -> Any:
    """Returns what a variable holds, without running its hooks."""
    return flax_versions.raw_value(variable)


def set_value(variable: Any, value: Any) -> None:
    """Sets what a variable holds, without running its hooks."""
    flax_versions.set_raw_value(variable, value)
