"""The target's layers in the order in which they run, and which of them feed which."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence

from jaxckpt.convert._layers.target import TargetLayer
from jaxckpt.convert._proof.graph import Graph, Tap
from jaxckpt.convert._target import Place

_CUTS = ("split", "slice", "dynamic_slice", "gather", "unstack")
_NEARBY = 16


@dataclasses.dataclass(eq=False)
class Slot:
    """A layer to fill. Sets of slots are integers, with one bit for each.

    Attributes:
        tap: Its input and output, if it is a module of its own.
        position: The operation at which it has done its work.
        feeders: The slots that reach it with no kernel in between.
        ancestors: All the slots that reach it.
        sizes: Lengths of the axes that its output soon gets, such as a head count.
        is_cut: Whether its output is soon cut apart, as a fused layer's is.
    """

    layer: TargetLayer
    tap: Tap | None
    position: int
    bit: int = 0
    feeders: int = 0
    ancestors: int = 0
    sizes: tuple[int, ...] = ()
    is_cut: bool = False

    @property
    def mixes(self) -> bool:
        """Whether its output passing its check shows that its input's features are in order."""
        return self.tap is not None and self.layer.kind in ("kernel", "embedding")


@dataclasses.dataclass(frozen=True)
class Slots:
    """The slots in the order in which they run.

    Attributes:
        feeders, ancestors: Those of the model's outputs.
    """

    ordered: list[Slot]
    feeders: int
    ancestors: int

    def among(self, bits: int) -> list[Slot]:
        return [slot for slot in self.ordered if slot.bit & bits]


def bits_of(slots: Iterable[Slot]) -> int:
    return functools.reduce(operator.or_, (slot.bit for slot in slots), 0)


def tappable(layers: Sequence[TargetLayer]) -> set[Place]:
    """Returns the modules that are exactly one layer."""
    inside = collections.Counter(
        layer.place[:length] for layer in layers for length in range(len(layer.place) + 1)
    )
    return {la.place for la in layers if inside[la.place] == 1 and la.kind != "recurrent"}


def arrange(graph: Graph, layers: Sequence[TargetLayer]) -> Slots:
    """Returns the slots of the layers that the sample runs."""
    live = _live(graph)
    slots = [slot for layer in layers if (slot := _slot(graph, layer, live))]
    slots.sort(key=lambda slot: slot.position)
    near: dict[int, int] = collections.defaultdict(int)
    for index, slot in enumerate(slots):
        slot.bit = 1 << index
        near.update((graph.leaves[leaf], slot.bit) for leaf in slot.layer.leaves.values())
    far, ends = collections.defaultdict(int, near), collections.defaultdict(list)
    for slot in slots:
        ends[slot.position].append(slot)
    for position, op in enumerate(graph.ops):
        feeders, ancestors = (_union(sets, op.inputs) for sets in (near, far))
        near.update(dict.fromkeys(op.outputs, feeders))
        far.update(dict.fromkeys(op.outputs, ancestors))
        for slot in ends[position]:
            slot.feeders, slot.ancestors = feeders & (slot.bit - 1), ancestors & (slot.bit - 1)
            if slot.tap is not None and slot.mixes:
                near[slot.tap.output] = slot.bit
    return Slots(slots, *(_union(sets, graph.outputs.values()) for sets in (near, far)))


def order_of_use(graph: Graph, groups: Mapping[str, list[int]]) -> list[str]:
    """Returns the groups of values that meet the sample, in the order in which they first do."""
    live = _live(graph)
    firsts = {name: _first_use(graph, list(values), live) for name, values in groups.items()}
    used = {name: first for name, first in firsts.items() if first is not None}
    return sorted(used, key=used.__getitem__)


def _live(graph: Graph) -> set[int]:
    """Returns the values that depend on the sample."""
    live = set(graph.inputs)
    for op in graph.ops:
        if not live.isdisjoint(op.inputs):
            live.update(op.outputs)
    return live


def _union(sets: dict[int, int], values: Iterable[int]) -> int:
    return functools.reduce(operator.or_, (sets[value] for value in values), 0)


def _slot(graph: Graph, layer: TargetLayer, live: set[int]) -> Slot | None:
    values = [graph.leaves[leaf] for leaf in layer.leaves.values()]
    taps = [
        tap
        for tap in graph.taps.get(layer.place, ())
        if tap.turn[: len(layer.first.index)] == layer.first.index
    ]
    if taps and taps[0].output in graph.producer:
        slot, start = Slot(layer, taps[0], graph.producer[taps[0].output]), taps[0].output
    elif (position := _first_use(graph, values, live)) is not None:
        slot, start = Slot(layer, None, position), graph.ops[position].outputs[0]
    else:
        return None
    after = graph.downstream(start, _NEARBY)
    reshaped = [start, *(op.outputs[0] for op in after if op.name == "reshape")]
    slot.sizes = tuple(dict.fromkeys(n for v in reshaped for n in graph.shape(v)[::-1] if n > 1))
    slot.is_cut = any(op.name in _CUTS for op in after)
    return slot


def _first_use(graph: Graph, values: list[int], live: set[int]) -> int | None:
    """Returns the first operation in which these values meet the sample, or become an output."""
    found, outputs = [], set(graph.outputs.values())
    seen: set[int] = set()
    for value in values:
        for index in set(graph.consumers.get(value, ())) - seen:
            seen.add(index)
            op = graph.ops[index]
            if not live.isdisjoint(op.outputs) or not outputs.isdisjoint(op.outputs):
                found.append(index)
            else:
                values += op.outputs
    return min(found, default=None)
