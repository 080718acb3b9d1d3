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
    """Returns the error that rounding alone stays well under, in the coarsest of the dtypes."""
    found = [0.25 if name.startswith("float8") else _TOLERANCES.get(name, 0) for name in dtypes]
    return max(*found, _TOLERANCES["float64"], _ON_ACCELERATOR * on_accelerator)


def named_arrays(outputs: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the arrays among a model's outputs, in their own order."""
    if hasattr(outputs, "shape") and hasattr(outputs, "dtype"):
        if not str(outputs.dtype).startswith("key"):
            yield name, outputs
        return
    if isinstance(outputs, Mapping):
        items = list(outputs.items())
    elif isinstance(outputs, tuple | list):
        items = list(zip(getattr(outputs, "_fields", range(len(outputs))), outputs, strict=True))
    elif dataclasses.is_dataclass(outputs):
        items = [
            (field.name, getattr(outputs, field.name)) for field in dataclasses.fields(outputs)
        ]
    else:
        return
    for key, child in items:
        yield from named_arrays(child, f"{name}/{key}" if name else str(key))


@dataclasses.dataclass(frozen=True)
class OutputComparison:
    """The two models' outputs side by side.

    Attributes:
        errors: For each Flax output that PyTorch has one for, the relative L2 error.
        unpaired: The Flax outputs that it has none for.
        is_whole: Whether every output of one model or the other was compared, to some purpose.
    """

    errors: dict[str, float]
    unpaired: list[str]
    is_whole: bool

    @property
    def error(self) -> float | None:
        return max(self.errors.values(), default=None)


def compare_outputs(ours: Mapping[str, Any], theirs: Mapping[str, Activation]) -> OutputComparison:
    """Pairs outputs by name, else in order among those of one size.

    Never by their values: two heads that had each other's weights would pass.
    """
    values = {name: Activation.of(array).array for name, array in ours.items()}
    free, pairs = dict(theirs), {}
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
    is_whole = not (unpaired and free) and any(value.rms for value in pairs.values())
    return OutputComparison(errors, unpaired, is_whole)


def _layouts(ours: HostArray, value: Activation) -> list[HostArray]:
    """Returns those that fit of `value` as it is, with its channels last, and with time first."""
    theirs = value.array
    turned = [np.moveaxis(theirs, 1, -1), theirs.swapaxes(0, 1)] if theirs.ndim > 2 else []
    return [
        layout.reshape(ours.shape)
        for layout in ([theirs, *turned] if theirs.size == ours.size else [])
        if layout.squeeze().shape == ours.squeeze().shape or layout.ndim != ours.ndim
    ]
