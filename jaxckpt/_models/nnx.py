"""Flax NNX, whose modules are graphs of mutable objects that may share their variables."""

import functools
import json
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jaxckpt._compat import flax_versions
from jaxckpt._models.layers import (
    CellLayout,
    LayerConfig,
    LayerConventions,
    LeavesByModule,
    Operation,
    move_gain,
)
from jaxckpt._models.model import CallHook, Model, ModelInputs, Place, Purpose, is_instance
from jaxckpt._tree import containers
from jaxckpt._tree.nodes import Path

_BOOKKEEPING = "_pytree__state"
"""The attribute in which NNX notes the trace that an object was made under. It holds no data."""

LORA_BASE = "base_module"
"""The attribute in which `nnx.LoRA` holds the layer that it wraps."""

_PURPOSES: dict[str, Purpose] = {
    "Param": "parameter",
    "BatchStat": "statistic",
    "RngState": "random",
}


def is_a(value: Any, name: str) -> bool:
    """Whether `value` is an instance of the class `nnx.<name>`."""
    return is_instance(value, "flax.nnx", name)


def is_graph_node(value: Any) -> bool:
    """Whether `value` is a module, an optimizer, `Rngs`, a metric or another `nnx.Pytree`."""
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


def split_for_training(weights: Any, trainable: Collection[Path]) -> tuple[Any, Any]:
    from flax import nnx

    state = nnx.state(weights) if isinstance(weights, nnx.Module) else nnx.State(weights)
    # A plain dict has no `Param` variables, so there the paths identify the parameters.
    params, rest = nnx.split_state(state, (nnx.Param, lambda path, _: path in trainable), ...)
    return params, rest


def _regroup_weight_norms(modules: LeavesByModule) -> None:
    """`WeightNorm` holds its layer as `layer_instance`, and its gains by path in `scales`."""
    for place, leaves in modules.items():
        if place[-1:] == ("scales",):
            move_gain(leaves, str(("kernel",)), modules.get((*place[:-1], "layer_instance"), {}))


# NNX names its leaves as Linen does. Only the differences are listed.
CONVENTIONS = LayerConventions(
    cells=(
        # `if` is a keyword, so the input side of the forget gate is `if_`.
        CellLayout({r.replace("if", "if_"): r for r in CellLayout.per_gate("ifgo").roles}),
        CellLayout({"dense_i": "i", "dense_h": "h"}),
    ),
    regroup=_regroup_weight_norms,
    # `WeightNorm` overwrites its kernel, so a negative gain flips the sign on every call.
    keeps_negative_gains=False,
)


def layer_configs(model: Any) -> dict[Place, LayerConfig]:
    """Returns the settings of a module and of every module within it, in order of definition."""
    from flax import nnx

    standard: dict[Any, Operation] = {
        (nnx.Linear, nnx.LinearGeneral): "linear",
        nnx.Embed: "embedding",
        nnx.Conv: "conv",
        nnx.ConvTranspose: "conv_transpose",
    }
    modules = _submodules(model)

    def position(place: Place) -> list[int]:
        """Sorts modules in the order in which their parents assigned them."""
        found = []
        for length, name in enumerate(place):
            parent = modules.get(place[:length])
            names = [] if parent is None else [*map(str, vars(parent))]
            found.append(int(name) if name.isdecimal() else [*names, name].index(name))
        return found

    return {at: LayerConfig.of(modules[at], standard) for at in sorted(modules, key=position)}


def lora_factors(leaves: Collection[str], model: Any) -> dict[str, tuple[str, str]]:
    """Returns, for each kernel to which a LoRA layer adds `a @ b`, the names of `a` and `b`.

    Args:
        leaves: The names of a model's leaves.
        model: The module, if it is known. A layer that it has counts only if it computes as NNX's
            own classes do, because another class may scale the product.
    """
    modules = _submodules(model) if is_a(model, "Module") else {}

    def computes_as(place: Place, class_name: str) -> bool:
        from flax import nnx

        return type(modules.get(place)).__call__ is getattr(nnx, class_name).__call__

    found = {}
    for *keys, last in (name.split("/") for name in leaves):
        lora = tuple(keys)
        a, b = ("/".join([*lora, factor]) for factor in ("lora_a", "lora_b"))
        if last != "lora_a" or b not in leaves:
            continue
        wrapped, beside = (*lora, LORA_BASE), lora[:-1]
        for layer, class_name in ((wrapped, "Linear"), (beside, "LoRALinear")):
            kernel, fits = "/".join([*layer, "kernel"]), layer is wrapped or lora[-1:] == ("lora",)
            if hasattr(modules.get(lora), "lora_a"):
                fits &= computes_as(lora, "LoRA") and computes_as(layer, class_name)
            if fits and kernel in leaves:
                found[kernel] = a, b
                break
    # A `LoRA` that several layers share has its leaves under the first of them only.
    factors = {id(modules.get(tuple(a.split("/")[:-1]))): (a, b) for a, b in found.values()}
    for place, module in modules.items():
        kernel, shared = "/".join([*place, "kernel"]), getattr(module, "lora", module)
        if kernel in leaves and computes_as(place, "LoRALinear") and id(shared) in factors:
            found[kernel] = factors[id(shared)]
    return found


def call(model: Any, weights: Any, inputs: ModelInputs, hook: CallHook | None) -> Any:
    weights.eval()
    if hook is not None:
        for place, module in _submodules(weights).items():
            if place in hook.places and callable(module):
                # A subclass and an attribute survive the split and merge that NNX transforms do.
                module.jaxckpt_place = json.dumps(place)
                object.__setattr__(module, "__class__", _hooked_class(module.__class__, hook.wrap))
    return weights(*inputs.args, **inputs.kwargs)


@functools.cache
def _hooked_class(cls: Any, wrap: Callable[..., Any]) -> Any:
    def hooked_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        place = tuple(json.loads(self.jaxckpt_place))
        return wrap(place, functools.partial(cls.__call__, self), args, kwargs)

    return type(cls)(cls.__name__, (cls,), {"__call__": hooked_call})


def map_state(node: Any, function: Callable[[Any], Any]) -> Any:
    """Returns a copy of a graph node whose state is `function(state)`."""
    from flax import nnx

    graph, state = nnx.split(node)
    return nnx.merge(graph, function(state))


def arrays_of_type(node: Any, variable: str) -> list[Any]:
    """Returns the arrays of a graph node's variables of the class `nnx.<variable>`."""
    from flax import nnx

    return jax.tree.leaves(nnx.state(node, getattr(nnx, variable)))


def _submodules(model: Any) -> dict[Place, Any]:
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
    """Returns the bare arrays that were assigned under a trace. NNX treats them as static."""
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
    """Returns a copy with the same attributes, which the current trace may mutate."""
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
    """Sets existing attributes. `setattr` would decide again whether each is data or static."""
    vars(node).update({flax_versions.attribute_key(node, k): v for k, v in values.items()})


def variable_like(variable: Any, value: Any, **changed_metadata: Any) -> Any:
    """Returns a new variable with the class and metadata of `variable`."""
    metadata = {**variable.get_metadata(), **changed_metadata}
    return flax_versions.variable_type(variable).from_metadata(value, metadata)
