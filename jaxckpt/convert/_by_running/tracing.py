"""Traces a Flax model into a graph, with the edges of its layers marked.

A trace sees through `jit`, `remat` and `scan`, which hide values from any hook, and it serves Linen
and NNX alike.
"""

import contextlib
import functools
import json
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._models.model import Place
from jaxckpt._models.nnx import submodules
from jaxckpt._models.weights import ModelWeights, WeightLeaf
from jaxckpt._tracing.graph import Graph
from jaxckpt._tracing.jaxprs import call_marked, graph_of
from jaxckpt.convert._by_running.outputs import named_arrays
from jaxckpt.convert._sources.target import ModelInputs, run_flax


def trace(
    target: ModelWeights, call: ModelInputs, places: Collection[Place], leaves: Sequence[WeightLeaf]
) -> Graph:
    """Returns the graph of one call as a function of `leaves`, with a tap on each of `places`."""
    fixed = target.own_values(target.leaves.keys() - {leaf.name for leaf in leaves})
    arguments, structure = jax.tree.flatten((call.args, call.kwargs))
    arrays = {i: x for i, x in enumerate(arguments) if isinstance(x, np.ndarray | jax.Array)}
    names: list[str] = []

    def function(values: list[Any], inputs: dict[int, Any]) -> list[Any]:
        filled = {**fixed, **{leaf.name: x for leaf, x in zip(leaves, values, strict=True)}}
        given = ModelInputs(
            *jax.tree.unflatten(structure, (dict(enumerate(arguments)) | inputs).values())
        )
        with _tapping_linen(places) if target.form != "nnx" else contextlib.nullcontext():
            outputs = run_flax(target, filled, given, functools.partial(_tap_nnx, places))
        found = dict(named_arrays(outputs))
        names[:] = found
        return list(found.values())

    abstract = [jax.ShapeDtypeStruct(leaf.shape, leaf.node.stored_dtype) for leaf in leaves]
    graph, _ = graph_of(jax.make_jaxpr(function)(abstract, arrays), leaves, len(leaves))
    graph.outputs = dict(zip(names, graph.outputs.values(), strict=True))
    for value, array in zip(graph.inputs, arrays.values(), strict=True):
        graph.pin(value, functools.partial(jnp.asarray, array))
    return graph


def _tapping_linen(places: Collection[Place]) -> Any:
    from flax import linen

    inside = set()

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        place: Any = context.module.path if context.module.scope is not None else None
        if context.method_name != "__call__" or place not in places or place in inside:
            return method(*args, **kwargs)
        inside.add(place)
        try:
            return call_marked(place, method, args, kwargs)
        finally:
            inside.remove(place)

    return linen.intercept_methods(intercept)


def _tap_nnx(places: Collection[Place], model: Any) -> None:
    for place, module in submodules(model).items():
        if place in places and callable(module):
            # A subclass and an attribute outlive the splitting and merging that transforms do.
            module.jaxckpt_place = json.dumps(place)
            object.__setattr__(module, "__class__", _tapped_class(module.__class__))


@functools.cache
def _tapped_class(cls: Any) -> Any:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        method = functools.partial(cls.__call__, self)
        return call_marked(json.loads(self.jaxckpt_place), method, args, kwargs)

    return type(cls)(cls.__name__, (cls,), {"__call__": call})
