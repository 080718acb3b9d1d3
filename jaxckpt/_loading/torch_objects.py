"""Live PyTorch tensors and modules. torch is imported only to make a tensor."""

import dataclasses
import sys
from collections.abc import Hashable, Mapping
from typing import Any

from jaxckpt._errors import ConversionError
from jaxckpt._formats.lazy import lazy_array
from jaxckpt._formats.source import Unreadable
from jaxckpt._loading.state_dict import LazyTensors, unread
from jaxckpt._tree.dtypes import EXTENDED, HostArray, dtype_from_name
from jaxckpt._tree.nodes import MAX_DEPTH


def is_torch(value: Any, class_path: str) -> bool:
    """Like `isinstance`, without importing torch: if it is not loaded, nothing is of its types."""
    cls: Any = sys.modules.get("torch")
    for name in class_path.split("."):
        cls = getattr(cls, name, None)
    return cls is not None and isinstance(value, cls)


def with_nodes(value: Any, depth: int = 0) -> Any:
    """Returns a tree with a node in place of each torch tensor."""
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
    """Gives a tensor's values when called. Those of tied weights are equal."""

    from_torch = True

    place: Hashable
    tensor: Any = dataclasses.field(compare=False)

    def __call__(self) -> HostArray:
        return to_numpy(self.tensor)


def to_numpy(tensor: Any) -> HostArray:
    """Returns a tensor's values, sharing its memory if it is on the CPU."""
    name = str(tensor.dtype).removeprefix("torch.")
    if name in EXTENDED:
        tensor = tensor.detach().view(getattr(import_torch(), f"uint{8 * tensor.element_size()}"))
    values: HostArray = tensor.numpy(force=True)
    return values.view(EXTENDED[name]) if name in EXTENDED else values


def to_tensor(array: HostArray) -> Any:
    """Returns a torch tensor with a copy of the values."""
    torch, name = import_torch(), array.dtype.name
    if name not in EXTENDED:
        return torch.from_numpy(array.copy())
    return torch.from_numpy(array.copy().view(f"u{array.itemsize}")).view(getattr(torch, name))


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise ConversionError("Making PyTorch tensors needs torch: pip install torch") from None
    return torch
