"""PyTorch's `weight_norm`, which stores a weight as a gain and a direction.

`SourceTensors` reads a folded weight as if it were stored, so the matchers see a plain layer.
`Plan` keeps the folded weights that it uses, and `to_torch` unfolds them.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from jaxckpt._tree.dtypes import HostArray
from jaxckpt._tree.nodes import Array
from jaxckpt._tree.shards import Shape
from jaxckpt.convert._transforms.parts import ReadTensor

# `<name>_g` and `<name>_v`, or `parametrizations.<name>.original0` and `original1`.
_STORED_NAME = re.compile(r"(.*[./]|)(?:(\w+)_([gv])|parametrizations\.(\w+)\.original([01]))")

# A target with a leaf of such a name applies the norm itself, and takes both tensors unchanged.
_GAIN_NAMES = {"weight_g", "kernel_g", "g"}


class WeightNorm(NamedTuple):
    """The names of the two tensors of a weight that is `gain * direction / norm(direction)`."""

    gain: str
    direction: str

    def apply(self, read: ReadTensor) -> HostArray:
        """Returns the weight."""
        gain, direction = read(self.gain), read(self.direction)
        wide = direction.astype(np.float64)
        weight: HostArray = wide * (gain.astype(np.float64) / _norm(wide, gain.shape))
        return weight.astype(direction.dtype)

    def invert(self, weight: HostArray, gain_shape: Shape) -> dict[str, HostArray]:
        """Returns a direction and a gain that give `weight`, by name."""
        gain = _norm(weight, gain_shape).astype(weight.dtype)
        return {self.direction: weight, self.gain: gain}


class FoldedWeights(dict[str, WeightNorm]):
    """The weights that are computed from several stored tensors, by the weight's name."""

    @staticmethod
    def find(nodes: Mapping[str, Array], leaf_names: Collection[str]) -> "FoldedWeights":
        """Returns the weights to fold, for a target whose leaves have these last names."""
        if _GAIN_NAMES.intersection(leaf_names):
            return FoldedWeights()
        halves: dict[str, dict[str, str]] = {}
        for name in nodes:
            if found := _STORED_NAME.fullmatch(name):
                half = "gain" if (found[3] or found[5]) in "g0" else "direction"
                halves.setdefault(found[1] + (found[2] or found[4]), {})[half] = name
        return FoldedWeights(
            (name, WeightNorm(**pair))
            for name, pair in halves.items()
            if len(pair) == 2 and name not in nodes and "weight" in name.rpartition(".")[2]
            if _is_norm_of(nodes[pair["gain"]].shape, nodes[pair["direction"]].shape)
        )

    def stored(self, name: str) -> tuple[str, ...]:
        """Returns the stored tensors that `name` stands for: itself, unless it is folded."""
        return self.get(name, (name,))

    def shaped_like(self, name: str) -> str:
        """Returns the stored tensor that has the shape and the dtype of `name`."""
        return self[name].direction if name in self else name


def _norm(weight: HostArray, shape: Shape) -> HostArray:
    """Returns the L2 norm over the axes on which `shape` is 1, or over all if it is empty."""
    axes = tuple(axis for axis in range(weight.ndim) if not shape or shape[axis] == 1)
    norm: HostArray = np.sqrt(np.square(weight, dtype=np.float64).sum(axes)).reshape(shape)
    return norm


def _is_norm_of(gain: Shape, direction: Shape) -> bool:
    kept = [axis for axis, size in enumerate(gain) if size != 1]
    fits = len(gain) in (0, len(direction)) and len(kept) <= 1
    return fits and all(gain[axis] == direction[axis] for axis in kept)
