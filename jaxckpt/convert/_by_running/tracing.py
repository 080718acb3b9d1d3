"""Traces a Flax model into a graph in which each layer's input and output are marked.

A trace sees inside `jit`, `remat` and `scan`, where a Python hook would see only tracers.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._models.model import CallHook, ModelInputs, Place
from jaxckpt._models.running import run_model
from jaxckpt._models.weights import ModelWeights, WeightLeaf
from jaxckpt._tracing.graph import Graph
from jaxckpt._tracing.jaxprs import call_marked, graph_of
from jaxckpt.convert._by_running.outputs import named_arrays


def trace(
    target: ModelWeights,
    inputs: ModelInputs,
    places: Collection[Place],
    leaves: Sequence[WeightLeaf],
) -> Graph:
    """Returns the graph of one call as a function of `leaves`, marking the modules in `places`."""
    fixed = target.own_values(target.leaves.keys() - {leaf.name for leaf in leaves})
    arguments, structure = jax.tree.flatten((inputs.args, inputs.kwargs))
    arrays = {i: x for i, x in enumerate(arguments) if isinstance(x, np.ndarray | jax.Array)}
    names: list[str] = []

    def function(values: list[Any], traced: dict[int, Any]) -> list[Any]:
        filled = {**fixed, **{leaf.name: x for leaf, x in zip(leaves, values, strict=True)}}
        flat = (dict(enumerate(arguments)) | traced).values()
        given = ModelInputs(*jax.tree.unflatten(structure, flat))
        outputs = run_model(target, filled, given, CallHook(places, call_marked))
        found = dict(named_arrays(outputs))
        names[:] = found
        return list(found.values())

    abstract = [jax.ShapeDtypeStruct(leaf.shape, leaf.node.stored_dtype) for leaf in leaves]
    graph, _ = graph_of(jax.make_jaxpr(function)(abstract, arrays), leaves, len(leaves))
    graph.outputs = dict(zip(names, graph.outputs.values(), strict=True))
    for value, array in zip(graph.inputs, arrays.values(), strict=True):
        graph.pin(value, functools.partial(jnp.asarray, array))
    return graph
