"""Gives chosen layers fresh weights."""

import math
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._errors import CheckpointError, choices, warn
from jaxckpt.training._layers import BIASES, KERNELS, KernelLayout, last_part, layers_of, parent
from jaxckpt.training._leaves import (
    LeafSelection,
    map_named,
    named_leaves,
    relative,
    selected,
)


def reinitialize(
    params: Any,
    layers: LeafSelection,
    key: jax.Array,
    *,
    kernel: str | Callable[..., Any] = "xavier_uniform",
    std: float | None = None,
    bias: str | float = "zero",
    bound: float | None = None,
) -> Any:
    """Returns `params` with new kernels and biases in some layers, in their dtypes and shardings.

    A chosen norm gets a scale of 1 and a bias of 0. Statistics and bare parameters stay. Each
    layer of a scanned stack is drawn by its own fans.

    Args:
        layers: Regexes for whole parts of a name, or a load report for what it did not load.
        key: With each leaf's name, it decides that leaf's values.
        kernel: `"xavier_uniform"`, `"xavier_normal"`, `"normal"` with `std`, or a JAX initializer.
        bias: `"zero"`, a constant, `"uniform_positive"` or `"uniform_symmetric"`.
        bound: The end of a uniform bias's range. By default, `1 / sqrt(fan_in)`.
    """
    draw, leaves = _kernel_initializer(kernel, std), named_leaves(params)
    lows = {"zero": 0, "uniform_positive": 0, "uniform_symmetric": -1}
    if isinstance(bias, str) and bias not in lows:
        raise CheckpointError(f"There is no bias {bias!r}. {choices(bias, lows)}")
    known = [name for name in leaves if last_part(name) in (*KERNELS, *BIASES, "scale")]
    chosen = selected(known, layers, "layers")
    found = layers_of({name: leaf.shape for name, leaf in leaves.items()}, params)
    for layer in {found[parent(name)] for name in chosen if parent(name) in found}:
        if layer.doubt:
            warn(layer.doubt)

    def fresh(name: str, leaf: Any) -> Any:
        if name not in chosen:
            return leaf
        own = jax.random.fold_in(key, zlib.crc32(relative(name).encode()))
        layer, is_bias = found.get(parent(name)), last_part(name) in BIASES
        if layer is not None and layer.kernel == name:
            values = _drawn(draw, own, layer).reshape(leaf.shape)
        elif last_part(name) in KERNELS and last_part(name) != "weight":
            values = draw(own, (1, leaf.size), jnp.float32).reshape(leaf.shape)
        elif not is_bias or layer is None or bias == "zero":
            values = jnp.full(leaf.shape, float(not is_bias))
        elif isinstance(bias, str):
            high = 1 / math.sqrt(math.prod(layer.fan_shape[:-1])) if bound is None else bound
            values = jax.random.uniform(own, leaf.shape, jnp.float32, lows[bias] * high, high)
        else:
            values = jnp.full(leaf.shape, bias)
        if isinstance(leaf, np.ndarray):
            return np.array(values, leaf.dtype)
        is_placed = not isinstance(leaf, jax.core.Tracer) and getattr(leaf, "committed", True)
        return jax.device_put(values.astype(leaf.dtype), leaf.sharding if is_placed else None)

    return map_named(fresh, params)


def _drawn(draw: Any, key: jax.Array, layer: KernelLayout) -> Any:
    """Returns the values of a kernel, or of each in its stack, in their stored order."""

    def one(key: jax.Array) -> Any:
        values = draw(key, layer.fan_shape, jnp.float32)
        return jnp.moveaxis(values, (-1, -2), (0, 1)) if layer.is_output_first else values

    if not layer.stack:
        return one(key)
    return jnp.stack([one(own) for own in jax.random.split(key, math.prod(layer.stack))])


def _kernel_initializer(kernel: Any, std: float | None) -> Any:
    if (kernel == "normal") != (std is not None):
        raise CheckpointError('kernel="normal" and std= go together.')
    initializers = jax.nn.initializers
    named = {
        "xavier_uniform": initializers.xavier_uniform(),
        # Not truncated, unlike JAX's own, and so the same as PyTorch's.
        "xavier_normal": initializers.variance_scaling(1, "fan_avg", "normal"),
        "normal": initializers.normal(std or 0),
    }
    if not callable(kernel) and kernel not in named:
        raise CheckpointError(f"There is no kernel {kernel!r}. {choices(kernel, named)}")
    return kernel if callable(kernel) else named[kernel]
