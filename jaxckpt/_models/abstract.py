"""The shapes, dtypes and shardings that a function would give, found without running it.

The shardings are those of a plain call. Under `jit`, JAX ignores `device_put`, and `zeros_like` no
longer keeps a sharding. A run that fitted in memory when it began would then not fit on a resume.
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
    """Returns the `State` from `function`, with a `ShapeDtypeStruct` for each computed array.

    Unlike `jax.eval_shape`, this takes any leaves, and finds their shardings.
    """
    roots: list[Node] = []

    def computed_arrays() -> list[Any]:
        roots.append(flatten_template(function(), "What init returned", in_place=True))
        return [node.origin for _, node in arrays_at(roots[0]) if _is_computed(node)]

    traced = jax.jit(computed_arrays).trace()
    jaxpr, paths = traced.jaxpr.jaxpr, {node: path for path, node in arrays_at(roots[0])}
    computed = dict(zip(filter(_is_computed, paths), map(id, jaxpr.outvars), strict=True))
    shardings = dict(zip(computed, _compiled_shardings(traced), strict=True))
    placed, filled = _placed_by_device_put(jaxpr), _filled(jaxpr)
    shardings |= {node: placed[key] for node, key in computed.items() if key in placed}
    moments = [n for n, key in computed.items() if key in filled and _may_be_moment(paths[n])]
    for node in paths.keys() - computed.keys():
        is_placed = isinstance(node.origin, jax.Array) and node.origin.committed
        shardings[node] = node.origin.sharding if is_placed else None
    shardings |= _as_their_weights(moments, paths, shardings)
    values = {node: node.origin for node in paths}
    for node in computed:
        values[node] = jax.ShapeDtypeStruct(
            node.shape, node.origin.dtype, sharding=shardings[node], weak_type=node.weak
        )
    return Builder().build(roots[0], values)


def _is_computed(node: Array) -> bool:
    return isinstance(node.origin, jax.core.Tracer)


def _compiled_shardings(traced: Any) -> list[Any]:
    """Returns None for an array on the default device, which then stays free to move."""
    jaxpr = traced.jaxpr.jaxpr
    is_placing = any(e.primitive.name in ("sharding_constraint", "device_put") for e in jaxpr.eqns)
    # Compiling takes time and memory, and with one device it could only find a memory kind.
    if not jaxpr.outvars or (jax.device_count() == 1 and not is_placing):
        return [None] * len(jaxpr.outvars)
    default = default_sharding()
    return [None if s == default else s for s in traced.lower().compile().output_shardings]


def _placed_by_device_put(jaxpr: Any) -> dict[int, Any]:
    """Returns, by the id of each variable, the sharding that it has from a `device_put`.

    The result of an operation inherits that of an operand with the same shape.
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


def _filled(jaxpr: Any) -> set[int]:
    """Returns the ids of the variables that are one constant everywhere, as from `zeros_like`."""
    return {
        id(equation.outvars[0])
        for equation in jaxpr.eqns
        if equation.primitive.name == "broadcast_in_dim" and not equation.invars[0].aval.shape
    }


def _may_be_moment(path: Path) -> bool:
    return path[:1] != ("params",) or "opt_state" in path


def _as_their_weights(
    moments: list[Array], paths: Mapping[Array, Path], shardings: Mapping[Array, Any]
) -> dict[Array, Any]:
    """Gives each moment the sharding of the array of its shape whose path ends most alike."""
    by_ending: dict[tuple[Path, tuple[int, ...]], list[Array]] = {}
    is_moment = set(moments).__contains__
    for node in itertools.filterfalse(is_moment, paths):
        # A lone array in `params` has no name of its own, so any path ends like it.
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
