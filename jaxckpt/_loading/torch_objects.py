"""Turns PyTorch tensors and modules that are in memory into lazy arrays."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

from jaxckpt._formats.lazy import lazy_array
from jaxckpt._formats.source import Unreadable
from jaxckpt._loading.state_dict import LazyTensors, unread
from jaxckpt._models.pytorch import is_torch, to_numpy
from jaxckpt._tree.dtypes import HostArray, dtype_from_name
from jaxckpt._tree.nodes import MAX_DEPTH


def with_nodes(value: Any, depth: int = 0) -> Any:
    """Returns a copy of a module's or a dict's tensors as `Array` nodes that are read on demand."""
    if isinstance(value, LazyTensors):
        return unread(value)[1]
    if is_torch(value, "nn.Module"):
        value = value.state_dict()
    if isinstance(value, Mapping) and depth <= MAX_DEPTH:
        return {key: with_nodes(child, depth + 1) for key, child in value.items()}
    if not is_torch(value, "Tensor"):
        return value
    if value.is_meta or is_torch(value, "nn.parameter.UninitializedTensorMixin"):
        return Unreadable("without values, as on the meta device or in a lazy module")
    if value.is_quantized or str(value.layout) != "torch.strided":
        return Unreadable("quantised" if value.is_quantized else "sparse")
    try:
        dtype = dtype_from_name(str(value.dtype).removeprefix("torch."))
    except ValueError:
        return Unreadable(f"of dtype {value.dtype}, which NumPy has no match for")
    place = (value.data_ptr(), value.shape, value.stride(), value.dtype)
    return lazy_array(value.shape, dtype, _LiveTensor(place, value))


@dataclasses.dataclass(frozen=True)
class _LiveTensor:
    """Returns a tensor's values when called.

    Attributes:
        place: The tensor's memory and layout. Tied weights have the same, and so compare equal.
    """

    from_torch = True

    place: Hashable
    tensor: Any = dataclasses.field(compare=False)

    def __call__(self) -> HostArray:
        return to_numpy(self.tensor)
