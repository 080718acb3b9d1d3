"""Tensors that a state dict holds beside its weights: counters, masks and index tables."""

import base64
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxckpt._formats.parsing import parsing
from jaxckpt._formats.torch_tensors import MAX_EXPANDED
from jaxckpt._models.model import Shape
from jaxckpt._tree.dtypes import HostArray, as_bytes
from jaxckpt.convert._sources.tensors import SourceTensors
from jaxckpt.convert._transforms.views import squeezed

# A scalar this low is what a mask puts in place of the scores that it hides.
_MASKED_SCORE = -1e3


def recognise_constant(tensors: SourceTensors, name: str) -> tuple[str, dict[str, Any]] | None:
    """Returns what a tensor is and how to make it again, if it can be seen to be no weight."""
    node, last = tensors.nodes[name], name.rpartition(".")[2]
    shape, is_integer = squeezed(node.shape), node.stored_dtype.kind in "biu"
    if name in tensors.parameters:
        return None
    if last == "num_batches_tracked":
        return "a counter", constant_by_value(tensors.read(name))
    if len(shape) == 2 and shape[0] == shape[1] and node.shape[-2:] == shape:
        if last != "weight" and _is_causal_mask(values := tensors.read(name)):
            return "a causal mask", {"causal": True}
    elif is_integer and len(shape) == 1:
        if np.array_equal((values := tensors.read(name)).ravel(), np.arange(shape[0])):
            return "a range of positions", constant_by_value(values)
    elif "mask" in last and not shape and (values := tensors.read(name)) <= _MASKED_SCORE:
        return "a mask's value", constant_by_value(values)
    return None


def _is_causal_mask(values: HostArray) -> bool:
    square = values.reshape(values.shape[-2:])
    return bool(square[0, 0] == 1) and np.array_equal(square, np.tri(len(square), dtype=np.bool_))


def constant_by_value(values: HostArray) -> dict[str, Any]:
    return {"base64": base64.b64encode(as_bytes(values).data).decode()}


def rebuild_constant(
    name: str, shape: Shape, dtype: np.dtype[Any], constant: Mapping[str, Any]
) -> HostArray:
    with parsing(f"The mapping's entry for {name}", "constant"):
        if not constant.get("causal"):
            return np.frombuffer(base64.b64decode(constant["base64"]), dtype).reshape(shape)
        if math.prod(shape) * dtype.itemsize > MAX_EXPANDED:
            raise ValueError("the mask is over the limit of 1 GiB")
        return np.tri(*shape[-2:], dtype=np.bool_).astype(dtype).reshape(shape)
