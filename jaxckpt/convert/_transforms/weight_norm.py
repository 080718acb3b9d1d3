"""PyTorch's `weight_norm`."""

import re
from collections.abc import Mapping

import numpy as np

from jaxckpt._models.model import Shape
from jaxckpt._tree.dtypes import HostArray
from jaxckpt._tree.nodes import Array
from jaxckpt.convert._transforms.parts import Read

_WEIGHT_NORM = re.compile(r"(.*[./]|)(?:(\w+)_([gv])|parametrizations\.(\w+)\.original([01]))")


def folded_weights(nodes: Mapping[str, Array]) -> dict[str, tuple[str, str]]:
    """Returns the gain and the direction of each weight that `weight_norm` has split."""
    halves: dict[str, dict[str, str]] = {}
    for name in nodes:
        if match := _WEIGHT_NORM.fullmatch(name):
            half = "gain" if (match[3] or match[5]) in "g0" else "direction"
            halves.setdefault(match[1] + (match[2] or match[4]), {})[half] = name
    return {
        name: (found["gain"], found["direction"])
        for name, found in halves.items()
        if len(found) == 2 and name not in nodes and "weight" in name.rpartition(".")[2]
        if _is_norm_of(nodes[found["gain"]].shape, nodes[found["direction"]].shape)
    }


def _is_norm_of(gain: Shape, direction: Shape) -> bool:
    kept = [axis for axis, size in enumerate(gain) if size != 1]
    fits = len(gain) in (0, len(direction)) and len(kept) <= 1
    return fits and all(gain[axis] == direction[axis] for axis in kept)


def folding(read: Read, folded: Mapping[str, tuple[str, str]]) -> Read:
    """Returns a reader that also gives the weights that `weight_norm` stores in two pieces."""

    def read_or_fold(name: str) -> HostArray:
        if name not in folded:
            return read(name)
        gain, direction = map(read, folded[name])
        wide = direction.astype(np.float64)
        weight: HostArray = wide * (gain.astype(np.float64) / norm_like(wide, gain.shape))
        return weight.astype(direction.dtype)

    return read_or_fold


def norm_like(weight: HostArray, shape: Shape) -> HostArray:
    axes = tuple(axis for axis in range(weight.ndim) if not shape or shape[axis] == 1)
    norm: HostArray = np.sqrt(np.square(weight, dtype=np.float64).sum(axes)).reshape(shape)
    return norm
