"""Reads from the names and shapes of a layer's weights how its kernel is laid out."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxckpt._models import equinox

KERNELS = ("kernel", "w", "embedding", "embeddings", "weight")
BIASES = ("bias", "b", "offset")

_Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class KernelLayout:
    """A layer that has a kernel.

    Attributes:
        kernel: That leaf's name.
        stack: Its leading axes, if it holds several layers, as under `scan`.
        fan_shape: One layer's kernel as JAX's initializers take it: windows, inputs, outputs.
        is_output_first: Whether it is stored as outputs, inputs, windows, as Equinox does.
        doubt: A warning, if the shapes could be read in another way.
    """

    kernel: str
    stack: _Shape
    fan_shape: _Shape
    is_output_first: bool = False
    doubt: str = ""


def last_part(name: str) -> str:
    return name.rpartition("/")[2]


def parent(name: str) -> str:
    return name.rpartition("/")[0]


def layers_of(shapes: Mapping[str, _Shape], weights: Any) -> dict[str, KernelLayout]:
    """Returns the layers that have a kernel, by their paths. A norm has none."""
    layers = {}
    for name, shape in shapes.items():
        if last_part(name) in KERNELS and len(shape) > 1:
            layer = _layer(name, shapes, equinox.is_module(weights))
            if layer is not None:
                layers[parent(name)] = layer
    return layers


def _layer(name: str, shapes: Mapping[str, _Shape], is_equinox: bool) -> KernelLayout | None:
    shape, bias = shapes[name], _bias_shape(parent(name), shapes)
    is_weight = last_part(name) == "weight"
    if is_weight and (bias == shape or _is_named_norm(name)):
        return None
    is_attention = _is_attention(name, shapes)
    depth = _stack_depth(name, shapes)
    stack, own = shape[: depth or 0], shape[depth or 0 :]
    if is_attention and len(own) == 3:
        # The axis of heads would be taken for a window.
        is_out = last_part(parent(name)) == "out"
        own = (own[0] * own[1], own[2]) if is_out else (own[0], own[1] * own[2])
    # A leaf called `weight` is PyTorch's way round, unless its bias says otherwise.
    is_output_first = is_weight and (is_equinox or bias is None or bias[len(stack)] == own[0])
    doubt = ""
    if depth is None and len(shape) == 3 and "conv" not in parent(name).lower():
        doubt = (
            f"{name} has the shape {shape} and no bias. It is drawn as a convolution's kernel. If "
            "it is a stack of layers, pass kernel=jax.nn.initializers.xavier_uniform(batch_axis=0)."
        )
    fan_shape = (*own[2:], own[1], own[0]) if is_output_first else own
    return KernelLayout(name, stack, fan_shape, is_output_first, doubt)


def _is_named_norm(name: str) -> bool:
    layer = last_part(parent(name)).lower()
    return "norm" in layer or layer.startswith(("ln", "bn"))


def _bias_shape(layer: str, shapes: Mapping[str, _Shape]) -> _Shape | None:
    names = (f"{layer}/{bias}".lstrip("/") for bias in BIASES)
    return next((shapes[name] for name in names if name in shapes), None)


def _is_attention(name: str, shapes: Mapping[str, _Shape]) -> bool:
    return f"{parent(parent(name))}/query/kernel".lstrip("/") in shapes


def _stack_depth(name: str, shapes: Mapping[str, _Shape]) -> int | None:
    """Returns how many leading axes stack layers, or None if nothing shows it."""
    shape, bias = shapes[name], _bias_shape(parent(name), shapes)
    if _is_attention(name, shapes):
        query = shapes[f"{parent(parent(name))}/query/kernel".lstrip("/")]
        if len(query) > 3 or (len(query) == 3 and bias is None):
            return len(query) - 3
    if bias is not None:
        # A bias has the axes of the stack, and then the outputs. Equinox gives it windows of 1.
        while len(bias) > 1 and bias[-1] == 1 and last_part(name) == "weight":
            bias = bias[:-1]
        is_heads = _is_attention(name, shapes) and bias == shape[1:]
        depth = len(bias) - 1
        return (
            depth
            if bias[:depth] == shape[:depth] and depth <= len(shape) - 2 and not is_heads
            else 0
        )
    return _depth_from_neighbours(name, shapes)


def _depth_from_neighbours(name: str, shapes: Mapping[str, _Shape]) -> int | None:
    """Within a stack, every leaf has its axis, and a norm's scale or a bias has one more."""
    shape, block = shapes[name], parent(parent(name))
    weights = {n: s for n, s in shapes.items() if last_part(n) in (*KERNELS, *BIASES, "scale")}
    while True:
        near = {n: s for n, s in weights.items() if not block or n.startswith(f"{block}/")}
        if not all(s[:1] == shape[:1] and len(s) > 1 for s in near.values()):
            return None
        vectors = [s for n, s in near.items() if last_part(n) not in KERNELS]
        if vectors:
            return min(min(map(len, vectors)) - 1, len(shape) - 2)
        if not block:
            return None
        block = parent(block)
