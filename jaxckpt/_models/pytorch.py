"""Converts between PyTorch tensors and NumPy arrays. torch is imported only when it is needed."""

import collections
import sys
from typing import Any

from jaxckpt._errors import ConversionError
from jaxckpt._tree.dtypes import EXTENDED, HostArray
from jaxckpt._tree.nodes import MAX_DEPTH


def is_torch(value: object, class_path: str) -> bool:
    """Whether `value` is an instance of `torch.<class_path>`. This does not import torch."""
    cls: Any = sys.modules.get("torch")
    for name in class_path.split("."):
        cls = getattr(cls, name, None)
    return cls is not None and isinstance(value, cls)


def to_numpy(tensor: Any) -> HostArray:
    """Returns a tensor's values, sharing its memory if it is on the CPU."""
    name = str(tensor.dtype).removeprefix("torch.")
    if name in EXTENDED:
        # torch cannot pass a dtype such as bfloat16 to NumPy, so pass the bits as integers.
        tensor = tensor.detach().view(getattr(import_torch(), f"int{8 * tensor.element_size()}"))
    values: HostArray = tensor.numpy(force=True)
    return values.view(EXTENDED[name]) if name in EXTENDED else values


def with_numpy_arrays(tree: Any, depth: int = 0) -> Any:
    """Returns `tree` with NumPy arrays for the dense tensors in its dicts, lists and tuples."""
    if is_torch(tree, "Tensor"):
        is_dense = str(tree.layout) == "torch.strided" and not (tree.is_meta or tree.is_quantized)
        return to_numpy(tree) if is_dense else tree
    if "torch" not in sys.modules or depth >= MAX_DEPTH:
        return tree
    if type(tree) in (dict, collections.OrderedDict):
        return type(tree)((key, with_numpy_arrays(item, depth + 1)) for key, item in tree.items())
    if type(tree) in (list, tuple):
        return type(tree)(with_numpy_arrays(item, depth + 1) for item in tree)
    return tree


def to_tensor(array: HostArray) -> Any:
    """Returns a torch tensor with a copy of the array's values."""
    torch, name = import_torch(), array.dtype.name
    if name not in EXTENDED:
        return torch.from_numpy(array.copy())
    return torch.from_numpy(array.copy().view(f"i{array.itemsize}")).view(getattr(torch, name))


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise ConversionError("Making PyTorch tensors needs torch: pip install torch") from None
    return torch
