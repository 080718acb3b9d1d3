"""Tensors that a state dict holds beside its weights: counters, masks and tables of positions."""

import base64
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxckpt._formats.parsing import parsing
from jaxckpt._formats.torch_tensors import MAX_EXPANDED
from jaxckpt._tree.dtypes import HostArray, as_bytes
from jaxckpt._tree.shards import Shape
from jaxckpt.convert._sources.tensors import SourceTensors
from jaxckpt.convert._transforms.views import squeezed

# A scalar this low is the value that an attention mask gives to the scores that it hides.
_MASKED_SCORE = -1e3


class NonWeight(NamedTuple):
    """A tensor that is not a weight.

    Attributes:
        description: What it is, such as "a causal mask".
        stored: What the mapping stores, so that `to_torch` can make the tensor again.
    """

    description: str
    stored: dict[str, Any]

    @staticmethod
    def by_value(description: str, values: HostArray) -> "NonWeight":
        return NonWeight(description, {"base64": base64.b64encode(as_bytes(values).data).decode()})


def recognise_constant(tensors: SourceTensors, name: str) -> NonWeight | None:
    """Describes a tensor whose name, shape and values show that it is not a weight."""
    node, last = tensors.nodes[name], name.rpartition(".")[2]
    shape = squeezed(node.shape)
    if name in tensors.parameters:
        return None
    if last == "num_batches_tracked":
        return NonWeight.by_value("a counter", tensors.read(name))
    if len(shape) == 2 and shape[0] == shape[1] and node.shape[-2:] == shape:
        if last != "weight" and _is_causal_mask(tensors.read(name)):
            return NonWeight("a causal mask", {"causal": True})
    elif node.stored_dtype.kind in "biu" and len(shape) == 1:
        values = tensors.read(name)
        if np.array_equal(values.ravel(), np.arange(shape[0])):
            return NonWeight.by_value("a range of positions", values)
    elif "mask" in last and not shape:
        values = tensors.read(name)
        if values <= _MASKED_SCORE:
            return NonWeight.by_value("a mask's value", values)
    return None


def _is_causal_mask(values: HostArray) -> bool:
    square = values.reshape(values.shape[-2:])
    return bool(square[0, 0] == 1) and np.array_equal(square, np.tri(len(square), dtype=np.bool_))


def rebuild_constant(
    name: str, shape: Shape, dtype: np.dtype[Any], constant: Mapping[str, Any]
) -> HostArray:
    """Returns the tensor whose `NonWeight.stored` is `constant`."""
    with parsing(f"The mapping's entry for {name}", "constant"):
        if not constant.get("causal"):
            return np.frombuffer(base64.b64decode(constant["base64"]), dtype).reshape(shape)
        if math.prod(shape) * dtype.itemsize > MAX_EXPANDED:
            raise ValueError("the mask is over the limit of 1 GiB")
        return np.tri(*shape[-2:], dtype=np.bool_).astype(dtype).reshape(shape)
