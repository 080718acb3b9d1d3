"""The entries to pair by name: layers, parts of fused layers, and slices of stacked layers."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from jaxckpt._errors import CheckpointError
from jaxckpt._models.model import COLLECTIONS, Place
from jaxckpt._models.weights import WeightLeaf
from jaxckpt.convert._by_name.stacks import find_stacks
from jaxckpt.convert._by_name.words import Words, components, words
from jaxckpt.convert._layers.kinds import target_layers
from jaxckpt.convert._layers.matching import Matching
from jaxckpt.convert._layers.rules import ConversionRules
from jaxckpt.convert._layers.source import SourceLayer
from jaxckpt.convert._layers.target import TargetLayer
from jaxckpt.convert._transforms.fused import FusedSlice, fused_slices

_Layer = TypeVar("_Layer", SourceLayer, TargetLayer)
# `rename` may give a leaf's whole path, as a report prints it, which starts with a collection.
_COLLECTIONS = [[name] for name in COLLECTIONS]


@dataclasses.dataclass(frozen=True, eq=False)
class Entry(Generic[_Layer]):
    """A layer, or one part of a fused layer, with the name by which it is matched.

    Attributes:
        parts: The components of its name.
        words: Its normalised name.
        skipped: Whether `skip` names all its tensors or leaves.
        fused_slice: For a part of a fused layer, which of the outputs it has.
        outputs: For a part of a fused layer, how many outputs the whole layer has.
        stacked: For a slice of a stack of layers, how many of `parts` name the stack.
    """

    layer: _Layer
    parts: Place
    words: Words
    skipped: bool
    fused_slice: FusedSlice | None = None
    outputs: int = 0
    stacked: int = 0


SourceEntry = Entry[SourceLayer]
TargetEntry = Entry[TargetLayer]


def source_entries(layers: Sequence[SourceLayer], rules: ConversionRules) -> list[SourceEntry]:
    """Returns an entry for each layer, or for each part of one that `layouts` splits."""
    entries = []
    for layer in layers:
        parts = components(layer.name)
        parts = parts[1:] if layer.name != layer.torch_name and parts[:1] in _COLLECTIONS else parts
        skipped = all(map(rules.skips_tensor, layer.stored()))
        entry = Entry(layer, tuple(parts), words(parts), skipped)
        given = rules.layouts_for(layer.torch_name, layer.name, *layer.stored())
        if "split" in given and layer.kind == "kernel":
            entries += split_entry(entry, given["split"], _source_outputs(layer, given))
        else:
            entries.append(entry)
    return entries


def _source_outputs(layer: SourceLayer, given: Mapping[str, str]) -> int:
    if "bias" in layer.tensors:
        return layer.size("bias")
    first, second = layer.shape()[:2]
    if "linear" in given or layer.config.operation or len(layer.shape()) > 2:
        return first
    # A fused projection has more outputs than inputs.
    return second if "in_out" in given else max(first, second)


def split_entry(entry: Entry[_Layer], text: str, outputs: int) -> list[Entry[_Layer]]:
    """Returns the parts that `a,b,c`, `a=64,b=16,c=16` or `a,b,c:<heads>` describes."""
    listed, _, heads = text.partition(":")
    items = [item.partition("=") for item in listed.split(",")]
    groups, even = int(heads or 1), outputs // len(items)
    widths = [int(size) if size.isdecimal() else 0 if size else even for _, _, size in items]
    if sum(widths) != outputs or any(width % groups or not width for width in widths):
        raise CheckpointError(
            f"layouts: {text!r} does not divide the {outputs} outputs of {entry.layer.name}. "
            "Give unequal sizes as in 'split:query=64,key=16,value=16'."
        )
    parent = entry.words[: len(entry.words) - len(words(entry.parts[-1:]))]
    found = []
    for (name, _, _), fused_slice in zip(items, fused_slices(widths, groups), strict=True):
        own = tuple(components(name))
        named = dataclasses.replace(entry, parts=entry.parts[:-1] + own, words=parent + words(own))
        found.append(dataclasses.replace(named, fused_slice=fused_slice, outputs=outputs))
    return found


def target_entries(
    matching: Matching, leaves: Sequence[WeightLeaf], sources: Sequence[SourceEntry]
) -> list[TargetEntry]:
    """Returns the target's entries, and notes an assumption for each stack that it finds."""
    rules, configs = matching.rules, matching.target.layer_configs
    stacks = find_stacks(leaves, [(source.words, source.layer) for source in sources])
    sliced, names = [], {}
    for leaf in leaves:
        prefixes = (leaf.parts[:length] for length in range(len(leaf.parts)))
        start = next(filter(stacks.__contains__, prefixes), None)
        if start is None:
            sliced.append(leaf)
            continue
        family, numbers, axis = stacks[start]
        for index, number in enumerate(numbers):
            piece = leaf.slice(axis, index)
            sliced.append(piece)
            names[piece] = (len(start), (*family, number))
    matching.assumptions += [
        f"{'/'.join(start)} stacks {len(numbers)} layers along axis {axis}, in PyTorch's order."
        for start, (_, numbers, axis) in stacks.items()
    ]
    entries = []
    for layer in target_layers(sliced, configs, (source.layer for source in sources)):
        length, family = names.get(layer.main_leaf, (0, ()))
        skipped = all(map(rules.skips_leaf, layer.leaves.values()))
        name = (*family, *words(layer.parts[length:]))
        entry = Entry(layer, layer.parts, name, skipped, stacked=length)
        given = rules.layouts_for("/".join(layer.parts), layer.main_leaf.name)
        if "join" in given and layer.kind == "kernel":
            outputs = layer.size("bias") if "bias" in layer.leaves else layer.shape()[-1]
            entries += split_entry(entry, given["join"], outputs)
        else:
            entries.append(entry)
    return entries
