"""Infers the meaning of each axis of a kernel, from the names and shapes of the weights."""

import dataclasses
from collections.abc import Mapping

from jaxckpt._tree.shards import Shape
from jaxckpt.training._leaves import last_part, parent

# What Linen, NNX, Haiku and Equinox call a layer's weights.
KERNELS = ("kernel", "w", "embedding", "embeddings", "weight")
BIASES = ("bias", "b", "offset")
LAYER_WEIGHTS = (*KERNELS, *BIASES, "scale")


@dataclasses.dataclass(frozen=True)
class KernelLayout:
    """How the axes of one layer's kernel are arranged.

    Attributes:
        kernel: The kernel's name.
        stack: The sizes of its leading axes, if it holds several layers, as under `scan`.
        fan_shape: The shape of one layer's kernel in the order that JAX's initializers expect:
            `(*window, inputs, outputs)`.
        is_output_first: Whether it is stored as `(outputs, inputs, *window)`, as in Equinox.
        warning: A warning for the user if the shape is ambiguous, and otherwise empty.
    """

    kernel: str
    stack: Shape
    fan_shape: Shape
    is_output_first: bool = False
    warning: str = ""


def kernel_layouts(shapes: Mapping[str, Shape], is_equinox: bool) -> dict[str, KernelLayout]:
    """Returns the layout for each layer that has a kernel, by the layer's path. Norms have none."""
    return {
        parent(name): _layout(name, shapes, is_equinox)
        for name, shape in shapes.items()
        if last_part(name) in KERNELS and len(shape) > 1 and not _is_norm_scale(name, shapes)
    }


def _layout(name: str, shapes: Mapping[str, Shape], is_equinox: bool) -> KernelLayout:
    shape, bias = shapes[name], _bias_shape(name, shapes)
    depth = _stack_depth(name, shapes)
    stack, single = shape[: depth or 0], shape[depth or 0 :]
    if _query_shape(name, shapes) is not None and len(single) == 3:
        # Merge the heads with their features, or the initializer would take them for a window.
        a, b, c = single
        single = (a * b, c) if last_part(parent(name)) == "out" else (a, b * c)
    # A leaf called `weight` has its outputs first, as in PyTorch, unless its bias shows otherwise.
    is_output_first = last_part(name) == "weight" and (
        is_equinox or bias is None or bias[len(stack)] == single[0]
    )
    warning = ""
    if depth is None and len(shape) == 3 and "conv" not in parent(name).lower():
        warning = (
            f"{name} has the shape {shape} and no bias, so it is initialized as a convolution's "
            "kernel. If it is a stack of layers, pass "
            "kernel=jax.nn.initializers.xavier_uniform(batch_axis=0)."
        )
    fan_shape = (*single[2:], single[1], single[0]) if is_output_first else single
    return KernelLayout(name, stack, fan_shape, is_output_first, warning)


def _is_norm_scale(name: str, shapes: Mapping[str, Shape]) -> bool:
    """Equinox calls a norm's scale `weight` too. The bias's shape or the layer's name tells."""
    layer = last_part(parent(name)).lower()
    is_named_norm = "norm" in layer or layer.startswith(("ln", "bn"))
    has_shape_of_bias = _bias_shape(name, shapes) == shapes[name]
    return last_part(name) == "weight" and (has_shape_of_bias or is_named_norm)


def _bias_shape(kernel: str, shapes: Mapping[str, Shape]) -> Shape | None:
    names = (f"{parent(kernel)}/{bias}".lstrip("/") for bias in BIASES)
    return next((shapes[name] for name in names if name in shapes), None)


def _query_shape(kernel: str, shapes: Mapping[str, Shape]) -> Shape | None:
    """Returns the shape of the query kernel, if `kernel` is part of a Flax attention block."""
    return shapes.get(f"{parent(parent(kernel))}/query/kernel".lstrip("/"))


def _stack_depth(name: str, shapes: Mapping[str, Shape]) -> int | None:
    """Returns how many leading axes of a kernel stack layers, or None if the shapes do not say."""
    shape, bias, query = shapes[name], _bias_shape(name, shapes), _query_shape(name, shapes)
    if query is not None and (len(query) > 3 or (len(query) == 3 and bias is None)):
        return len(query) - 3
    if bias is None:
        return _stack_depth_from_neighbours(name, shapes)
    # A bias has the stack's axes and then the outputs. In an Equinox convolution, it also has a
    # trailing 1 for each axis of the window.
    while len(bias) > 1 and bias[-1] == 1 and last_part(name) == "weight":
        bias = bias[:-1]
    depth = len(bias) - 1
    has_axis_of_heads = query is not None and bias == shape[1:]
    is_stacked = bias[:depth] == shape[:depth] and depth <= len(shape) - 2
    return depth if is_stacked and not has_axis_of_heads else 0


def _stack_depth_from_neighbours(name: str, shapes: Mapping[str, Shape]) -> int | None:
    """Searches ever larger enclosing blocks for a bias or a norm's scale that shows the depth.

    In a stacked block, every weight starts with the stack's axes, and a bias or a scale has just
    one axis more.
    """
    shape, block = shapes[name], parent(parent(name))
    weights = {n: s for n, s in shapes.items() if last_part(n) in LAYER_WEIGHTS}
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
