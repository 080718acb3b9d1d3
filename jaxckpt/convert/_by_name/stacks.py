"""Finds the target modules whose leaves stack several PyTorch layers, as `scan` makes them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxckpt._models.model import Place
from jaxckpt._models.weights import WeightLeaf
from jaxckpt.convert._by_name.words import Words, families, words
from jaxckpt.convert._layers.source import SourceLayer


class LayerStack(NamedTuple):
    """A stack of the source's layers `<family>.<number>`, for each of `numbers`, along `axis`."""

    family: Words
    numbers: list[int]
    axis: int


def find_stacks(
    leaves: Sequence[WeightLeaf], sources: Sequence[tuple[Words, SourceLayer]]
) -> dict[Place, LayerStack]:
    """Returns the outermost target modules that stack one numbered family of source layers.

    Sizes identify the family. If several families have the right size, the module's name decides.
    """
    below: dict[Place, list[WeightLeaf]] = {}
    for leaf in leaves:
        for length in range(1, len(leaf.parts)) if not leaf.index else ():
            below.setdefault(leaf.parts[:length], []).append(leaf)
    # If the target has a family or a layer under the source's name, it has not stacked it.
    own = {leaf: words(leaf.parts[:-1]) for leaf in leaves}
    named_alike, numbered = {name for name, _ in sources}, families(name for name, _ in sources)
    numbered = {
        start: numbered[start] for start in numbered.keys() - _numbered_prefixes(own.values())
    }
    stacks: dict[Place, LayerStack] = {}
    for start in sorted(below, key=len):
        if any(start[:length] in stacks for length in range(len(start))):
            continue
        if any(own[leaf] in named_alike for leaf in below[start]):
            continue
        lengths = [{leaf.shape[axis : axis + 1] for leaf in below[start]} for axis in (0, 1)]
        found = [
            LayerStack(family, sorted(numbers), axis)
            for axis in (0, 1)
            for family, numbers in numbered.items()
            if len(numbers) > 1 and lengths[axis] == {(len(numbers),)}
            if _has_size_of(below[start], len(numbers), _members(sources, (*family, min(numbers))))
        ]
        named = [stack for stack in found if (*stack.family, 0) == words([*start, "0"])]
        if len({stack.family for stack in named or found}) == 1:
            stacks[start] = (named or found)[0]
    return stacks


def _numbered_prefixes(names: Iterable[Words]) -> set[Words]:
    """Returns the prefixes that are followed by more than one number."""
    return {start for start, numbers in families(names).items() if start and len(numbers) > 1}


def _members(sources: Sequence[tuple[Words, SourceLayer]], start: Words) -> set[SourceLayer]:
    return {layer for name, layer in sources if name[: len(start)] == start}


def _has_size_of(leaves: Sequence[WeightLeaf], length: int, layers: set[SourceLayer]) -> bool:
    """Whether one slice of `leaves` has the size of `layers`, with or without the biases."""
    sizes = [(leaf.parts[-1], math.prod(leaf.shape) // length) for leaf in leaves]
    if sum(size for _, size in sizes) == sum(la.size(role) for la in layers for role in la.tensors):
        return True
    in_target = sum(size for name, size in sizes if name in ("kernel", "w", "weight", "scale"))
    standard = [layer for layer in layers if layer.kind != "bare" and "weight" in layer.tensors]
    return in_target == sum(layer.size() for layer in standard) > 0
