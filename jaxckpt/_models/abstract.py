"""Finds the shapes, dtypes and shardings of a function's result without running the function.

The goal is the shardings that an ordinary call would give, which differ from those under `jit`.
Under `jit`, JAX ignores `device_put`, and `zeros_like` does not keep its argument's sharding. With
those shardings, a state that fitted in memory on a fresh start might not fit on a resume. So this
module inspects the jaxpr to correct both cases.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxckpt._models.building import Builder
from jaxckpt._models.flattening import flatten_template
from jaxckpt._tree.nodes import Array, Node, Path, arrays_at
from jaxckpt._tree.placing import default_sharding


def abstract_result(function: Callable[[], Any]) -> Any:
    """Returns the result of `function`, with a `ShapeDtypeStruct` for each array that it computes.

    Unlike `jax.eval_shape`, this accepts leaves of any type, and finds the arrays' shardings.
    """
    roots: list[Node] = []

    def computed_arrays() -> list[Any]:
        roots.append(flatten_template(function(), "What init returned", in_place=True))
        return [node.origin for _, node in arrays_at(roots[0]) if _is_computed(node)]

    traced = jax.jit(computed_arrays).trace()
    jaxpr, paths = traced.jaxpr.jaxpr, {node: path for path, node in arrays_at(roots[0])}
    computed = dict(zip(filter(_is_computed, paths), map(id, jaxpr.outvars), strict=True))
    shardings = dict(zip(computed, _compiled_shardings(traced), strict=True))
    placed, filled = _placed_by_device_put(jaxpr), _constant_filled(jaxpr)
    shardings |= {node: placed[key] for node, key in computed.items() if key in placed}
    moments = [n for n, key in computed.items() if key in filled and _may_be_moment(paths[n])]
    for node in paths.keys() - computed.keys():
        is_placed = isinstance(node.origin, jax.Array) and node.origin.committed
        shardings[node] = node.origin.sharding if is_placed else None
    shardings |= _shardings_from_weights(moments, paths, shardings)
    values = {node: node.origin for node in paths}
    for node in computed:
        values[node] = jax.ShapeDtypeStruct(
            node.shape, node.origin.dtype, sharding=shardings[node], weak_type=node.weak
        )
    return Builder().build(roots[0], values)


def _is_computed(node: Array) -> bool:
    return isinstance(node.origin, jax.core.Tracer)


def _compiled_shardings(traced: Any) -> list[Any]:
    """Returns the sharding of each output under `jit`.

    An output on the default device gets None, so that it is restored uncommitted.
    """
    jaxpr = traced.jaxpr.jaxpr
    is_placing = any(e.primitive.name in ("sharding_constraint", "device_put") for e in jaxpr.eqns)
    # Compiling is expensive. With one device, all it could reveal is an explicit memory kind.
    if not jaxpr.outvars or (jax.device_count() == 1 and not is_placing):
        return [None] * len(jaxpr.outvars)
    default = default_sharding()
    return [None if s == default else s for s in traced.lower().compile().output_shardings]


def _placed_by_device_put(jaxpr: Any) -> dict[int, Any]:
    """Returns the sharding that `device_put` gives to each variable of the jaxpr, by variable id.

    The result of a later operation inherits the sharding of an operand with the same shape.
    """
    placed: dict[int, Any] = {}
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "device_put":
            for output, place in zip(equation.outvars, params["devices"], strict=True):
                if isinstance(place, jax.Device):
                    placed[id(output)] = jax.device_put(0, place).sharding
                elif isinstance(place, jax.sharding.Sharding):
                    placed[id(output)] = place
        elif name not in ("sharding_constraint", "reshard", "transpose"):
            for output, operand in itertools.product(equation.outvars, equation.invars):
                if id(operand) in placed and operand.aval.shape == output.aval.shape:
                    placed.setdefault(id(output), placed[id(operand)])
    return placed


def _constant_filled(jaxpr: Any) -> set[int]:
    """Returns the ids of the variables that are a broadcast scalar, such as `zeros_like(x)`."""
    return {
        id(equation.outvars[0])
        for equation in jaxpr.eqns
        if equation.primitive.name == "broadcast_in_dim" and not equation.invars[0].aval.shape
    }


def _may_be_moment(path: Path) -> bool:
    """Whether the array at this path of a `State` could be part of an optimizer's state."""
    return path[:1] != ("params",) or "opt_state" in path


def _shardings_from_weights(
    moments: list[Array], paths: Mapping[Array, Path], shardings: Mapping[Array, Any]
) -> dict[Array, Any]:
    """Returns for each optimizer moment the sharding of the weight that it belongs to.

    That weight is the array with the same shape whose path shares the longest suffix with the
    moment's.
    """
    by_ending: dict[tuple[Path, tuple[int, ...]], list[Array]] = {}
    is_moment = set(moments).__contains__
    for node in itertools.filterfalse(is_moment, paths):
        # If `params` is a single array, it has no key to match, so it gets the empty suffix too.
        last = len(paths[node]) + (paths[node] == ("params",))
        for start in range(last):
            by_ending.setdefault((paths[node][start:], node.shape), []).append(node)
    result = {}
    for node in moments:
        own, path = shardings[node], paths[node]
        endings = [(path[start:], node.shape) for start in range(len(path) + 1)]
        weights = next((by_ending[ending] for ending in endings if ending in by_ending), None)
        if weights and node.shape and (own is None or own.is_fully_replicated):
            closest = max(weights, key=lambda weight: len({*paths[weight]} & {*path}))
            result[node] = shardings[closest] or own
    return result
