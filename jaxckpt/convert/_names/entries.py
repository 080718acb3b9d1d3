"""The things to pair by name: layers, shares of fused layers, and slices of stacked ones."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from jaxckpt._errors import CheckpointError
from jaxckpt.convert._facts import Facts
from jaxckpt.convert._layers.layout import Share, shares
from jaxckpt.convert._layers.source import SourceLayer
from jaxckpt.convert._layers.target import TargetLayer, target_layers
from jaxckpt.convert._names.words import Words, components, families, words
from jaxckpt.convert._rules import Rules
from jaxckpt.convert._target import Leaf, Place

_Layer = TypeVar("_Layer", SourceLayer, TargetLayer)
_COLLECTIONS = ("params", "batch_stats")


@dataclasses.dataclass(frozen=True, eq=False)
class Entry(Generic[_Layer]):
    """A layer, or a share of its outputs, under the name by which it is matched.

    Attributes:
        outputs: For a share, how many outputs the whole layer has.
        stacked: For a slice of a stack, how many of its parts name the stack.
        skipped: Whether `skip` names all of it.
    """

    layer: _Layer
    parts: Place
    words: Words
    skipped: bool
    share: Share | None = None
    outputs: int = 0
    stacked: int = 0


Source = Entry[SourceLayer]
Target = Entry[TargetLayer]


def source_entries(layers: Sequence[SourceLayer], rules: Rules) -> list[Source]:
    entries = []
    for layer in layers:
        parts = components(layer.name)
        parts = parts[1:] if layer.name != layer.origin and parts[:1] in _ROOTS else parts
        skipped = all(rules.skips_any(name, rules.renamed(name)) for name in layer.stored())
        entry = Entry(layer, tuple(parts), words(parts), skipped)
        given = rules.layouts_for(layer.origin, layer.name, *layer.stored())
        if "split" in given and layer.kind == "kernel":
            entries += divided(entry, given["split"], _source_outputs(layer, given))
        else:
            entries.append(entry)
    return entries


_ROOTS = [[name] for name in _COLLECTIONS]


def _source_outputs(layer: SourceLayer, given: Mapping[str, str]) -> int:
    if "bias" in layer.tensors:
        return layer.size("bias")
    first, second = layer.shape()[:2]
    if "linear" in given or layer.facts.operation or len(layer.shape()) > 2:
        return first
    # Projections are fused to give more outputs than inputs.
    return second if "in_out" in given else max(first, second)


def divided(entry: Entry[_Layer], text: str, outputs: int) -> list[Entry[_Layer]]:
    """Returns the shares that `a,b,c`, `a=64,b=16,c=16` or `a,b,c:<heads>` describes."""
    listed, _, heads = text.partition(":")
    names, sizes = zip(*(item.partition("=")[::2] for item in listed.split(",")), strict=True)
    groups, even = int(heads or 1), outputs // len(names)
    widths = [int(size) if size.isdecimal() else 0 if size else even for size in sizes]
    if sum(widths) != outputs or any(width % groups or not width for width in widths):
        raise CheckpointError(
            f"layouts: {text!r} does not divide the {outputs} outputs of {entry.layer.name}. "
            "Give unequal sizes as in 'split:query=64,key=16,value=16'."
        )
    result = []
    for name, share in zip(names, shares(widths, groups), strict=True):
        parts = (*entry.parts[:-1], *components(name))
        name_words = (
            *entry.words[: -len(words(entry.parts[-1:])) or None],
            *words(components(name)),
        )
        result.append(Entry(entry.layer, parts, name_words, entry.skipped, share, outputs))
    return result


def is_skipped(leaf: Leaf, rules: Rules) -> bool:
    return rules.skips_any(leaf.name, "/".join(leaf.parts))


def target_entries(
    leaves: Sequence[Leaf],
    facts: Mapping[Place, Facts],
    sources: Sequence[Source],
    rules: Rules,
    notes: list[str],
) -> list[Target]:
    stacks = _stacks(leaves, sources)
    sliced, names = [], {}
    for leaf in leaves:
        start = next(
            (leaf.parts[:n] for n in range(len(leaf.parts)) if leaf.parts[:n] in stacks), None
        )
        if start is None:
            sliced.append(leaf)
            continue
        family, numbers, axis = stacks[start]
        for index, number in enumerate(numbers):
            sliced.append(piece := leaf.slice(axis, index))
            names[piece] = (len(start), (*family, number))
    notes += [
        f"{'/'.join(start)} stacks {len(numbers)} layers along axis {axis}, in PyTorch's order."
        for start, (_, numbers, axis) in stacks.items()
    ]
    cells = any(source.layer.kind == "recurrent" for source in sources)
    entries = []
    for layer in target_layers(sliced, facts, cells=cells):
        length, family = names.get(layer.first, (0, ()))
        skipped = all(is_skipped(leaf, rules) for leaf in layer.leaves.values())
        entry = Entry(
            layer, layer.parts, (*family, *words(layer.parts[length:])), skipped, stacked=length
        )
        given = rules.layouts_for("/".join(layer.parts), layer.first.name)
        if "join" in given and layer.kind == "kernel":
            outputs = layer.size("bias") if "bias" in layer.leaves else layer.shape()[-1]
            entries += divided(entry, given["join"], outputs)
        else:
            entries.append(entry)
    return entries


def _stacks(
    leaves: Sequence[Leaf], sources: Sequence[Source]
) -> dict[Place, tuple[Words, list[int], int]]:
    """Finds the modules whose every leaf holds a numbered family of the source, as `scan` makes."""
    below: dict[Place, list[Leaf]] = {}
    for leaf in leaves:
        for length in range(1, len(leaf.parts)) if not leaf.index else ():
            below.setdefault(leaf.parts[:length], []).append(leaf)
    numbered = {k: sorted(v) for k, v in families(s.words for s in sources).items() if len(v) > 1}
    stacks: dict[Place, tuple[Words, list[int], int]] = {}
    for start in sorted(below, key=len):
        if any(start[:length] in stacks for length in range(len(start))):
            continue
        found = [
            (family, numbers, axis)
            for family, numbers in numbered.items()
            for axis in (0, 1)
            if all(leaf.shape[axis : axis + 1] == (len(numbers),) for leaf in below[start])
            if _holds(below[start], axis, [*_members(sources, family, numbers[0])])
        ]
        named = [stack for stack in found if (*stack[0], 0) == words([*start, "0"])]
        if len({family for family, *_ in named or found}) == 1:
            stacks[start] = (named or found)[0]
    return stacks


def _members(sources: Sequence[Source], family: Words, number: int) -> Iterator[SourceLayer]:
    start = (*family, number)
    yield from dict.fromkeys(s.layer for s in sources if s.words[: len(start)] == start)


def _holds(leaves: Sequence[Leaf], axis: int, layers: Sequence[SourceLayer]) -> bool:
    """Whether one slice of the leaves has as many weights as the layers, biases aside."""
    ours = sum(
        math.prod(leaf.shape) // leaf.shape[axis]
        for leaf in leaves
        if leaf.parts[-1] in ("kernel", "w", "weight", "scale")
    )
    theirs = sum(
        layer.size() for layer in layers if layer.kind != "bare" and "weight" in layer.tensors
    )
    total = sum(math.prod(leaf.shape) // leaf.shape[axis] for leaf in leaves)
    return ours == theirs > 0 or total == sum(la.size(r) for la in layers for r in la.tensors)
