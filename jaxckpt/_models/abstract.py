"""The shapes, dtypes and shardings that a function would give, found without running it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxckpt._models.building import Builder
from jaxckpt._models.flattening import flatten_template
from jaxckpt._tree.nodes import Array, Node, Path, arrays, arrays_at
from jaxckpt._tree.placing import default_sharding


@dataclasses.dataclass(frozen=True)
class _Output:
    """An array that the function computes.

    Attributes:
        is_filled: Whether it is a constant everywhere, as `jnp.zeros_like` gives.
    """

    path: Path
    node: Array
    is_filled: bool


def abstract_result(function: Callable[[], Any], weights: Path) -> Any:
    """Returns `function()` with a `jax.ShapeDtypeStruct` for each array that it computes.

    Unlike `jax.eval_shape`, this takes any leaves, and follows sharding constraints.

    Args:
        weights: The path of the model's weights within the result. Optimizer moments take their
            shardings.
    """
    roots: list[Node] = []

    def computed_arrays() -> list[Any]:
        roots.append(flatten_template(function(), "What init returned", in_place=True))
        return [node.origin for _, node in _computed(roots[0])]

    traced = jax.jit(computed_arrays).trace()
    (root,) = roots
    jaxpr = traced.jaxpr.jaxpr
    filled = {
        id(equation.outvars[0])
        for equation in jaxpr.eqns
        if equation.primitive.name == "broadcast_in_dim" and not equation.invars[0].aval.shape
    }
    outputs = [
        _Output(path, node, id(variable) in filled)
        for (path, node), variable in zip(_computed(root), jaxpr.outvars, strict=True)
    ]
    shardings = _follow_weights(outputs, _shardings(traced, outputs), weights)
    values = {node: node.origin for node in arrays(root)}
    for output in outputs:
        node = output.node
        values[node] = jax.ShapeDtypeStruct(
            node.shape, node.origin.dtype, sharding=shardings[node], weak_type=node.weak
        )
    return Builder().build(root, values)


def _computed(root: Node) -> list[tuple[Path, Array]]:
    return [item for item in arrays_at(root) if isinstance(item[1].origin, jax.core.Tracer)]


def _shardings(traced: Any, outputs: list[_Output]) -> dict[Array, Any]:
    """Returns None for an array on the default device, which then stays free to move."""
    nodes = [output.node for output in outputs]
    text = str(traced.jaxpr)
    has_placement = "sharding_constraint" in text or "device_put" in text
    if not nodes or (jax.device_count() == 1 and not has_placement):
        return dict.fromkeys(nodes)
    default = default_sharding()
    found = traced.lower().compile().output_shardings
    return {
        node: None if sharding == default else sharding
        for node, sharding in zip(nodes, found, strict=True)
    }


def _follow_weights(
    outputs: list[_Output], shardings: dict[Array, Any], weights: Path
) -> dict[Array, Any]:
    """Gives each optimizer moment the sharding of the weight that it is named after.

    Outside `jit`, `zeros_like` keeps a sharding. Under it, the compiler would replicate the zeros,
    and a run that fitted in memory when it began would not fit when it resumes.
    """
    named = {
        (output.path[len(weights) :], output.node.shape): shardings[output.node]
        for output in outputs
        if output.path[: len(weights)] == weights
    }
    result = dict(shardings)
    for output in outputs:
        own = shardings[output.node]
        is_weight = output.path[: len(weights)] == weights
        if output.is_filled and not is_weight and own is not None and own.is_fully_replicated:
            endings = [(output.path[n:], output.node.shape) for n in range(len(output.path) + 1)]
            result[output.node] = next((named[e] for e in endings if e in named), own)
    return result
