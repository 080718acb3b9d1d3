"""The ways to fill a slot from some source layers: whole, in part, or several together."""

import heapq
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from jaxckpt.convert._by_running.activations import Activation
from jaxckpt.convert._by_running.slots import Slot
from jaxckpt.convert._layers.kinds import layer_matches
from jaxckpt.convert._layers.layer_kind import LayerMatch
from jaxckpt.convert._layers.source import SourceLayer
from jaxckpt.convert._transforms.fused import FusedSlice, fused_slices
from jaxckpt.convert._transforms.layout import Layout
from jaxckpt.convert._transforms.views import view, write

Option: TypeAlias = tuple[LayerMatch, ...]

_MOST_FUSED = 4
_MOST_TO_FUSE_FROM = 6


def options(
    slot: Slot, pool: Mapping[SourceLayer, int], *, unusual: bool = True, by_source: bool = False
) -> Iterator[Option]:
    """Yields each option once, whole layers first.

    Args:
        pool: The sources, each with the channels of its input if that is a flattened image.
        unusual: Whether to go on to those that reorder a layer's outputs.
        by_source: Whether a share of an earlier source comes before all of a later one.
    """
    ranks = {source: rank * by_source for rank, source in enumerate(pool)}
    plain = heapq.merge(
        *(_whole(slot, pool), _cut(slot, pool, 1), _fused(slot, pool, 1)),
        key=lambda option: min(ranks[match.source] for match in option),
    )
    grouped = [make(slot, pool, groups) for groups in slot.sizes for make in (_cut, _fused)]
    rest = [*grouped, _repacked(slot, pool), _unflattened(slot, pool)] if unusual else []
    seen = set()
    for option in itertools.chain(plain, *rest):
        effect = tuple((leaf, *parts) for match in option for leaf, parts in match.parts.items())
        if effect not in seen:
            seen.add(effect)
            yield option


def claim(option: Option) -> Hashable:
    """Returns a value that is equal for options which use the same tensors."""
    return tuple((match.source.stored()[0], match.layout.source_slice) for match in option)


def _base(slot: Slot, channels: int) -> Layout:
    # A norm hands its input's order on, so its own values take that order.
    return Layout(flatten=channels) if slot.layer.kind == "kernel" else Layout(unflatten=channels)


def _whole(slot: Slot, pool: Mapping[SourceLayer, int]) -> Iterator[Option]:
    for source, channels in pool.items():
        for match in layer_matches(source, slot.layer, _base(slot, channels), loose=True):
            yield (match,)


def _widths(slot: Slot, source: SourceLayer) -> Iterator[tuple[bool, int, int]]:
    """Yields each orientation of a kernel, with its outputs and those that the slot would have."""
    if slot.layer.kind != "kernel" or source.kind != "kernel" or not source.size():
        return
    for in_first in (False, True):
        outputs, inputs = Layout(in_first=in_first).features(source.shape())
        wanted, rest = divmod(slot.layer.size(), inputs * math.prod(source.shape()[2:]))
        if not rest:
            yield in_first, outputs, wanted


def _joined(
    slot: Slot, pieces: Sequence[tuple[SourceLayer, Layout]], in_first: bool
) -> Iterator[Option]:
    """Yields the pieces together, in each form that all of them can take."""
    found = [
        {
            (match.layout.out_first, match.layout.flip): match
            for match in layer_matches(source, slot.layer, layout, loose=True)
            if match.layout.in_first == in_first
        }
        for source, layout in pieces
    ]
    for form in found[0]:
        if all(form in forms for forms in found):
            yield tuple(forms[form] for forms in found)


def _cut(slot: Slot, pool: Mapping[SourceLayer, int], groups: int) -> Iterator[Option]:
    """The source is fused, and the slot is one of its parts."""
    for source, channels in pool.items():
        for in_first, outputs, wanted in _widths(slot, source):
            if not 0 < wanted < outputs or outputs % groups or wanted % groups:
                continue
            span, width = outputs // groups, wanted // groups
            # Parts of unequal sizes, as in grouped-query attention, line up from one end.
            starts = {*range(0, span - width + 1, width), *range(span - width, -1, -width)}
            for start in sorted(starts)[:64]:
                layout = Layout(
                    flatten=channels, source_slice=FusedSlice(start, start + width, groups)
                )
                yield from _joined(slot, [(source, layout)], in_first)


def _fused(slot: Slot, pool: Mapping[SourceLayer, int], groups: int) -> Iterator[Option]:
    """The slot is fused, and several sources are its parts."""
    narrow: dict[tuple[bool, int], dict[SourceLayer, int]] = {}
    for source in pool:
        for in_first, outputs, wanted in _widths(slot, source):
            if outputs < wanted and outputs % groups == 0:
                narrow.setdefault((in_first, wanted), {})[source] = outputs
    for (in_first, wanted), sizes in narrow.items():
        for number in range(2, _MOST_FUSED + 1):
            for order in itertools.permutations(list(sizes)[:_MOST_TO_FUSE_FROM], number):
                if sum(sizes[source] for source in order) == wanted:
                    places = fused_slices([sizes[source] for source in order], groups)
                    pieces = [
                        (source, Layout(flatten=pool[source], target_slice=place))
                        for source, place in zip(order, places, strict=True)
                    ]
                    yield from _joined(slot, pieces, in_first)


def _repacked(slot: Slot, pool: Mapping[SourceLayer, int]) -> Iterator[Option]:
    """Both are fused, with their parts in another order, or head by head on one side."""
    packings = [(1, 1), *(p for n in slot.sizes for p in ((n, 1), (1, n), (n, n)))]
    for source, channels in pool.items() if slot.is_cut else ():
        for in_first, outputs, wanted in _widths(slot, source):
            for (theirs, ours), number in itertools.product(packings, (3, 2)):
                if outputs != wanted or outputs % (number * max(theirs, ours)):
                    continue
                sizes = [outputs // number] * number
                orders = itertools.permutations(fused_slices(sizes, theirs))
                for order in itertools.islice(orders, int(theirs == ours), None):
                    pieces = [
                        (source, Layout(flatten=channels, source_slice=taken, target_slice=filled))
                        for taken, filled in zip(order, fused_slices(sizes, ours), strict=True)
                    ]
                    yield from _joined(slot, pieces, in_first)


def _unflattened(slot: Slot, pool: Mapping[SourceLayer, int]) -> Iterator[Option]:
    """The outputs are reshaped into an image, with its channels at the other end."""
    for source, channels in pool.items():
        for in_first, outputs, wanted in _widths(slot, source):
            for size in slot.sizes if outputs == wanted else ():
                if size < outputs and outputs % size == 0:
                    layout = Layout(flatten=channels, unflatten=size)
                    yield from _joined(slot, [(source, layout)], in_first)


def expected_output(option: Option, outputs: Sequence[Activation]) -> Activation | None:
    """Returns what the slot must give, from what each link's source gave."""
    layout = option[0].layout
    if not (layout.source_slice or layout.target_slice or layout.unflatten):
        return outputs[0]
    pieces = []
    for match, output in zip(option, outputs, strict=True):
        shape = match.source.shape(next(iter(match.source.tensors)))
        axis = -1 - len(shape[2:])
        size = shape[match.layout.in_first]
        if output.array.ndim < -axis or output.array.shape[axis] != size:
            return None
        rows = np.moveaxis(output.array, axis, 0)
        pieces.append(view(rows, match.layout.output_transforms(rows.shape)))
    if len({piece.shape[1:] for piece in pieces}) > 1:
        return None
    whole = np.empty((sum(map(len, pieces)), *pieces[0].shape[1:]), pieces[0].dtype)
    for match, piece in zip(option, pieces, strict=True):
        place = match.layout.target_slice or FusedSlice(0, len(whole))
        write(whole, place.transforms(1, len(whole), whole.shape[1:]), piece)
    return Activation.of(np.moveaxis(whole, 0, -1))
