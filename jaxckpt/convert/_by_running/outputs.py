"""Pairs the two models' outputs, and measures how far apart they are."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxckpt._tree.dtypes import HostArray
from jaxckpt.convert._by_running.activations import Activation, relative_error

_TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 1e-4, "float64": 1e-6}
# PyTorch's convolutions on a GPU round float32 to TF32.
_ON_ACCELERATOR = 5e-3


def tolerance_for(dtypes: set[str], on_accelerator: bool) -> float:
    """Returns an error that rounding stays well below, for the least precise of `dtypes`."""
    found = [0.25 if name.startswith("float8") else _TOLERANCES.get(name, 0) for name in dtypes]
    return max(*found, _TOLERANCES["float64"], _ON_ACCELERATOR * on_accelerator)


def named_arrays(outputs: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the arrays in a model's outputs with their paths, in the outputs' order."""
    if hasattr(outputs, "shape") and hasattr(outputs, "dtype"):
        if not str(outputs.dtype).startswith("key"):
            yield name, outputs
        return
    if isinstance(outputs, Mapping):
        items = list(outputs.items())
    elif isinstance(outputs, tuple | list):
        items = list(zip(getattr(outputs, "_fields", range(len(outputs))), outputs, strict=True))
    elif dataclasses.is_dataclass(outputs):
        fields = dataclasses.fields(outputs)
        items = [(field.name, getattr(outputs, field.name)) for field in fields]
    else:
        return
    for key, child in items:
        yield from named_arrays(child, f"{name}/{key}" if name else str(key))


@dataclasses.dataclass(frozen=True)
class OutputComparison:
    """The result of comparing the two models' outputs.

    Attributes:
        errors: The relative L2 error of each Flax output that was paired with a PyTorch output.
        unpaired: The names of the other Flax outputs.
        is_conclusive: Whether every output of at least one model was paired, and not all are zero.
    """

    errors: dict[str, float]
    unpaired: list[str]
    is_conclusive: bool

    @property
    def error(self) -> float | None:
        return max(self.errors.values(), default=None)


def compare_outputs(flax: Mapping[str, Any], torch: Mapping[str, Activation]) -> OutputComparison:
    """Compares the outputs, paired by name or else in order among those of the same size.

    Outputs are never paired by their values, since two heads with swapped weights would then pass.
    """
    values = {name: Activation.of(array).array for name, array in flax.items()}
    free, pairs = dict(torch), {}
    for name in values:
        if name in free and not name[-1:].isdigit() and _layouts(values[name], free[name]):
            pairs[name] = free.pop(name)
    for name, array in values.items():
        fitting = [other for other in free if _layouts(array, free[other])]
        if name not in pairs and fitting:
            pairs[name] = free.pop(fitting[0])
    errors = {
        name: min(relative_error(values[name], layout) for layout in _layouts(values[name], value))
        for name, value in pairs.items()
    }
    unpaired = [name for name in values if name not in pairs]
    is_conclusive = not (unpaired and free) and any(value.rms for value in pairs.values())
    return OutputComparison(errors, unpaired, is_conclusive)


def _layouts(flax: HostArray, value: Activation) -> list[HostArray]:
    """Returns those forms of `value` that fit: unchanged, channels last, and time first."""
    torch = value.array
    moved = [np.moveaxis(torch, 1, -1), torch.swapaxes(0, 1)] if torch.ndim > 2 else []
    return [
        layout.reshape(flax.shape)
        for layout in ([torch, *moved] if torch.size == flax.size else [])
        if layout.squeeze().shape == flax.squeeze().shape or layout.ndim != flax.ndim
    ]
