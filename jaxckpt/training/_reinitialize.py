"""Gives chosen layers fresh weights."""

import math
import zlib
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._errors import CheckpointError, choices
from jaxckpt.training._leaves import (
    Selection,
    map_named,
    named_leaves,
    relative,
    selected,
)

_KERNELS = ("kernel", "w", "embedding", "embeddings")
_BIASES = ("bias", "b", "offset")


def reinitialize(
    params: Any,
    layers: Selection,
    key: jax.Array,
    *,
    kernel: str | Callable[..., Any] = "xavier_uniform",
    std: float | None = None,
    bias: str | float = "zero",
    bound: float | None = None,
) -> Any:
    """Returns `params` with new kernels and biases in some layers, in their dtypes and shardings.

    A chosen norm gets a scale of 1 and a bias of 0. Statistics and bare parameters stay.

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
    known = [name for name in leaves if _last(name) in (*_KERNELS, *_BIASES, "scale")]
    chosen = selected(known, layers, "layers")
    fan_shapes = {
        _parent(name): _fan_shape(name, leaf.shape, leaves)
        for name, leaf in leaves.items()
        if _last(name) in _KERNELS and len(leaf.shape) > 1
    }

    def fresh(name: str, leaf: Any) -> Any:
        if name not in chosen:
            return leaf
        own = jax.random.fold_in(key, zlib.crc32(relative(name).encode()))
        fans = fan_shapes.get(_parent(name))
        if _last(name) in _KERNELS:
            values = draw(own, fans or (1, leaf.size), jnp.float32).reshape(leaf.shape)
        elif _last(name) == "scale" or fans is None or bias == "zero":
            values = jnp.full(leaf.shape, float(_last(name) == "scale"))
        elif isinstance(bias, str):
            high = 1 / math.sqrt(math.prod(fans[:-1])) if bound is None else bound
            values = jax.random.uniform(own, leaf.shape, jnp.float32, lows[bias] * high, high)
        else:
            values = jnp.full(leaf.shape, bias)
        if isinstance(leaf, np.ndarray):
            return np.array(values, leaf.dtype)
        is_placed = not isinstance(leaf, jax.core.Tracer) and getattr(leaf, "committed", True)
        return jax.device_put(values.astype(leaf.dtype), leaf.sharding if is_placed else None)

    return map_named(fresh, params)


def _last(name: str) -> str:
    return name.rpartition("/")[2]


def _parent(name: str) -> str:
    return name.rpartition("/")[0]


def _fan_shape(name: str, shape: tuple[int, ...], names: Collection[str]) -> tuple[int, ...]:
    """Attention's kernels have an axis of heads, which JAX would take for a window."""
    module, _, layer = _parent(name).rpartition("/")
    if len(shape) != 3 or f"{module}/query/kernel".lstrip("/") not in names:
        return shape
    return (shape[0] * shape[1], shape[2]) if layer == "out" else (shape[0], shape[1] * shape[2])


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
