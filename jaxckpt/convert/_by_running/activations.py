"""Compares activations whose axes the two frameworks order differently."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxckpt._tree.dtypes import HostArray
from jaxckpt.convert._transforms.views import squeezed

_PROBES = np.random.default_rng(0).random(256)
_HIGHEST_RANK = 6
UNRELATED = 0.5
"""An error over this no longer shows that two arrays have anything to do with each other."""


@dataclasses.dataclass(frozen=True, eq=False)
class Activation:
    """An activation, with its root mean square, which no rearrangement changes."""

    array: HostArray
    rms: float

    @staticmethod
    def of(values: Any) -> "Activation":
        array = np.asarray(values)
        wide = np.promote_types(np.float32, array.dtype if array.itemsize > 2 else np.float32)
        array = np.asarray(array, wide, order="C")
        if not math.isfinite(norm := _norm(array)):
            norm = _norm(array[np.isfinite(array)])
        return Activation(array, norm / math.sqrt(array.size or 1))


def _norm(array: HostArray) -> float:
    flat = np.ravel(np.abs(array) if array.dtype.kind == "c" else array, "K")
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))


def relative_error(ours: HostArray, theirs: HostArray) -> float:
    """Returns the relative L2 error. Equal infinities agree, and NaN agrees with nothing."""
    finite = np.isfinite(theirs)
    if not finite.all():
        if not np.array_equal(ours[~finite], theirs[~finite]):
            return math.inf
        ours, theirs = ours[finite], theirs[finite]
    difference = _norm(ours - theirs)
    return difference / (_norm(theirs) or 1) if math.isfinite(difference) else math.inf


def _layouts(shape: tuple[int, ...], theirs: HostArray) -> Iterator[HostArray]:
    """Yields views of `theirs` whose elements may be in the order of an array of `shape`."""
    size = math.prod(shape)
    theirs, shape = theirs.squeeze(), squeezed(shape)
    if theirs.size == size:
        for axes in _orders(theirs.ndim):
            yield theirs.transpose(axes)
        for axes in _orders(len(shape))[1:] if sorted(shape) != sorted(theirs.shape) else ():
            yield theirs.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes))
    # Positions, say, are often given once for the whole batch.
    elif shape[1:] == theirs.shape:
        yield np.broadcast_to(theirs, shape)
    elif theirs.size and shape == theirs.shape[1:] and (theirs == theirs[0]).all():
        yield theirs[0, ...]


def _orders(rank: int) -> list[tuple[int, ...]]:
    axes = tuple(range(rank))
    usual = [axes, (0, *axes[2:], 1), (*axes[1:], 0)] if rank > 1 else [axes]
    others = itertools.permutations(axes) if rank <= _HIGHEST_RANK else ()
    return list(dict.fromkeys([*usual, *others]))


def _probed(value: Activation) -> tuple[HostArray, HostArray]:
    probes = (_PROBES * value.array.size).astype(int) if value.array.size else np.zeros(0, int)
    return probes, value.array.reshape(-1)[probes]


def _estimates(ours: Activation, theirs: Activation) -> Iterator[tuple[float, HostArray]]:
    """Yields each layout with the root mean square of its difference at a few elements."""
    probes, picked = _probed(ours)
    for layout in _layouts(ours.array.shape, theirs.array) if picked.size else ():
        with np.errstate(invalid="ignore"):
            difference = np.nan_to_num(picked - layout.flat[probes], nan=0)
        yield _norm(difference) / math.sqrt(len(probes)), layout


def agreeing(ours: Activation, theirs: Activation, tolerance: float) -> HostArray | None:
    """Returns `theirs` in the shape of `ours`, if some order of its axes makes the two agree."""
    if abs(ours.rms - theirs.rms) > tolerance * (theirs.rms or 1):
        return None
    for estimate, layout in _estimates(ours, theirs):
        found = (
            layout.reshape(ours.array.shape)
            if estimate <= 4 * tolerance * (theirs.rms or 1)
            else None
        )
        if found is not None and relative_error(ours.array, found) <= tolerance:
            return found
    return None


def nearest(ours: Activation, theirs: Activation) -> tuple[float, HostArray | None]:
    """Returns the error in the likeliest order of axes, and `theirs` in that order."""
    estimates = list(_estimates(ours, theirs))
    if not estimates:
        return math.inf, None
    usual, layout = _usual(estimates, ours, theirs)
    least, best = min(estimates, key=lambda item: item[0])
    # A wrong order can be about as near, as in an image whose values depend mostly on the channel.
    # The scale is that of the same few elements, since others may hold most of the norm.
    if least < min(usual / 2, UNRELATED * Activation.of(_probed(ours)[1]).rms):
        layout = best
    found = layout.reshape(ours.array.shape)
    return relative_error(ours.array, found), found


def _usual(
    estimates: list[tuple[float, HostArray]], ours: Activation, theirs: Activation
) -> tuple[float, HostArray]:
    """Picks a layout by its shape alone. An image has its channels last in Flax."""
    shape = ours.array.squeeze().shape
    ordered = estimates[1:2] + estimates if ours.array.ndim > 3 else estimates
    is_turned = sorted(shape) == sorted(theirs.array.squeeze().shape)
    shaped = [item for item in ordered if is_turned and item[1].shape == shape]
    ending = [item for item in estimates[:2] if item[1].shape[-1:] == shape[-1:]]
    return (shaped or ending or estimates)[0]


def channels_moved(ours: Activation, theirs: Activation, tolerance: float) -> int:
    """Returns C if the last axis is a flattened image of C channels: last in ours, else first."""
    mine, other = ours.array, theirs.array
    if mine.size != other.size or not mine.ndim or mine.shape[-1:] != other.shape[-1:]:
        return 0
    if abs(ours.rms - theirs.rms) > tolerance * (theirs.rms or 1):
        return 0
    features = mine.shape[-1]
    mine, other = mine.reshape(-1, features), other.reshape(-1, features)
    for channels in _divisors(features)[1:-1]:
        moved = other.reshape(len(other), channels, -1).swapaxes(1, 2)
        estimate = relative_error(mine[:2], moved[:2].reshape(-1, features))
        if (
            estimate <= 4 * tolerance
            and relative_error(mine, moved.reshape(mine.shape)) <= tolerance
        ):
            return channels
    return 0


def _divisors(number: int) -> list[int]:
    low = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*low, *(number // factor for factor in low)})
