"""Turns einops patterns into the reshapes and transposes that a mapping stores."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from einops import EinopsError, array_api

from jaxckpt._tree.shards import Shape
from jaxckpt.convert._transforms.views import Reshape, Transform, Transforms, Transpose, view

# The names that make up each axis on one side of a pattern.
_Side: TypeAlias = list[list[str]]
_ELLIPSIS = "..."


class PatternError(ValueError):
    """A pattern is malformed, or does not fit the shapes."""


@dataclasses.dataclass(frozen=True)
class _Recorder:
    """Stands for an array in einops' array API, and records the operations that are applied."""

    shape: Shape
    transforms: Transforms = ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array_namespace__(self) -> Any:
        return _Recorder

    def reshape(self, shape: Sequence[int]) -> "_Recorder":
        return _Recorder(tuple(shape), (*self.transforms, Reshape(tuple(shape))))

    def permute_dims(self, axes: Sequence[int]) -> "_Recorder":
        shape = tuple(self.shape[axis] for axis in axes)
        return _Recorder(shape, (*self.transforms, Transpose(tuple(axes))))


def _sides(pattern: str, rank: int | None = None) -> tuple[_Side, _Side]:
    """Returns the axes before and after the arrow. Given a `rank`, it spells out any ellipsis."""
    if rank is not None:
        covered = rank + 1 - len(_sides(pattern)[0])
        pattern = pattern.replace(_ELLIPSIS, "".join(f" #{index} " for index in range(covered)))
    before, after = (
        [
            [name for name in axis.strip("()").split() if name != "1"]
            for axis in re.findall(r"\([^()]*\)|[^\s()]+", side)
        ]
        for side in pattern.split("->")
    )
    return before, after


def _rearranged(array: _Recorder, pattern: str, sizes: dict[str, int]) -> _Recorder:
    try:
        result: _Recorder = array_api.rearrange(array, pattern, **sizes)
    except EinopsError as error:
        raise PatternError(str(error).strip().splitlines()[-1].strip().rstrip(".")) from None
    return result


def check_pattern(pattern: str) -> None:
    """Raises `PatternError` unless einops can rearrange by `pattern`, which is then invertible."""
    if pattern.count("->") != 1:
        raise PatternError("It has more than one arrow")
    before, _ = _sides(pattern)
    names = [name for axis in before for name in axis if name.isidentifier()]
    _rearranged(_Recorder((1,) * len(before)), pattern, dict.fromkeys(names, 1))


def rank_after(pattern: str, rank: int) -> int | None:
    """Returns the rank of the result, or None if `pattern` is not for arrays of this rank."""
    before, after = _sides(pattern, rank)
    return len(after) if len(before) == rank else None


def _solve(
    patterns: Sequence[str], start: Sequence[int | None], end: Shape
) -> tuple[list[dict[str, int]], Shape]:
    """Returns the sizes of each pattern's names, and `start` with its unknown sizes filled in."""
    # An axis is keyed by the number of patterns before it and its index, a name by its pattern.
    sizes: dict[tuple[int, int | str], int] = {
        (0, axis): size for axis, size in enumerate(start) if size is not None
    }
    sizes |= {(len(patterns), axis): size for axis, size in enumerate(end)}
    products, neighbours, rank = [], [], len(start)
    for step, pattern in enumerate(patterns):
        before, after = _sides(pattern, rank)
        rank = len(after)
        for stage, side in ((step, before), (step + 1, after)):
            for axis, names in enumerate(side):
                products.append(((stage, axis), [(step, name) for name in names]))
        kept = [pair for names in after for pair in itertools.pairwise(names)]
        pairs = [pair for names in before for pair in itertools.pairwise(names) if pair in kept]
        neighbours += [(step, first) for first, _ in pairs]
    if rank != len(end):
        raise PatternError(f"It gives {rank} axes")
    # Two names that stay side by side matter only by their product.
    sizes |= dict.fromkeys(neighbours, 1)
    for _ in products:
        for whole, factors in products:
            unknown = [factor for factor in factors if factor not in sizes]
            known = math.prod(sizes.get(factor, 1) for factor in factors)
            if not unknown and sizes.setdefault(whole, known) != known:
                raise PatternError("The sizes do not agree")
            if len(unknown) == 1 and whole in sizes:
                if not known or sizes[whole] % known:
                    raise PatternError("The sizes do not agree")
                sizes[unknown[0]] = sizes[whole] // known
    unsolved = {factor[1] for _, factors in products for factor in factors if factor not in sizes}
    if unsolved:
        raise PatternError(f"The shapes do not show the sizes of {', '.join(sorted(unsolved))}")
    by_pattern = [
        {
            str(key): size
            for (at, key), size in sizes.items()
            if at == step and str(key).isidentifier()
        }
        for step in range(len(patterns))
    ]
    return by_pattern, tuple(sizes[0, axis] for axis in range(len(start)))


def shape_before(patterns: Sequence[str], rank: int, end: Shape) -> Shape:
    """Returns the shape of this rank that `patterns` take to `end`."""
    return _solve(patterns, [None] * rank, end)[1]


def pattern_transforms(patterns: Sequence[str], start: Shape, end: Shape) -> Transforms:
    """Returns the transforms that apply `patterns` in order, from the shape `start` to `end`."""
    array = _Recorder(start)
    for pattern, sizes in zip(patterns, _solve(patterns, start, end)[0], strict=True):
        array = _rearranged(array, pattern, sizes)
    return array.transforms


def inverted(transforms: Transforms, start: Shape) -> list[Transform]:
    """Returns the inverse of reshapes and transposes that apply to an array of shape `start`."""
    inverse: list[Transform] = []
    for transform in transforms:
        if isinstance(transform, Transpose):
            inverse.append(Transpose(tuple(map(int, np.argsort(transform.axes)))))
            start = tuple(start[axis] for axis in transform.axes)
        else:
            assert isinstance(transform, Reshape)
            inverse.append(Reshape(start))
            start = transform.shape
    return inverse[::-1]


@functools.lru_cache(maxsize=64)
def keeps_order(transforms: Transforms, shape: Shape, axis: int) -> bool:
    """Whether the indices along `axis` still first appear in ascending order after `transforms`."""
    indices = np.arange(shape[axis], dtype=np.min_scalar_type(shape[axis]))
    spread = np.broadcast_to(indices.reshape(-1, *[1] * (len(shape) - axis - 1)), shape)
    highest = np.maximum.accumulate(view(spread, transforms).ravel())
    return bool((np.diff(highest) <= 1).all())
