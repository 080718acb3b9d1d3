"""The Flax model's layers in the order in which they run, and how they depend on each other."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Iterable, Sequence

from jaxckpt._models.model import Place
from jaxckpt._tracing.graph import Graph, ModuleIO, first_use, input_dependent_values
from jaxckpt.convert._layers.target import TargetLayer

_CUTS = ("split", "slice", "dynamic_slice", "gather", "unstack")
_NEARBY = 16


@dataclasses.dataclass(eq=False)
class Slot:
    """A layer of the Flax model that the search must fill.

    A set of slots is stored as an integer, in which each slot has its own `bit`.

    Attributes:
        io: Its input and output in the graph, if the layer is a module of its own.
        position: The index of the operation that completes it.
        feeders: The slots whose outputs reach it without passing through a kernel.
        ancestors: All the slots that it depends on.
        sizes: The lengths of the axes that its output is soon reshaped to, such as a head count.
        is_cut: Whether its output is soon split, as a fused layer's is.
    """

    layer: TargetLayer
    io: ModuleIO | None
    position: int
    bit: int = 0
    feeders: int = 0
    ancestors: int = 0
    sizes: tuple[int, ...] = ()
    is_cut: bool = False

    @property
    def mixes_features(self) -> bool:
        """Whether it mixes its input's features, so that a right output confirms their order."""
        return self.io is not None and self.layer.kind in ("kernel", "embedding")


@dataclasses.dataclass(frozen=True)
class Slots:
    """The slots in the order in which they run.

    Attributes:
        feeders: The slots that reach the model's outputs without passing through a kernel.
        ancestors: All the slots that the model's outputs depend on.
    """

    ordered: list[Slot]
    feeders: int
    ancestors: int

    def among(self, bits: int) -> list[Slot]:
        return [slot for slot in self.ordered if slot.bit & bits]


def bits_of(slots: Iterable[Slot]) -> int:
    return functools.reduce(operator.or_, (slot.bit for slot in slots), 0)


def single_layer_modules(layers: Sequence[TargetLayer]) -> set[Place]:
    """Returns the modules that hold exactly one layer, whose input and output can be compared."""
    inside = collections.Counter(
        layer.place[:length] for layer in layers for length in range(len(layer.place) + 1)
    )
    return {la.place for la in layers if inside[la.place] == 1 and la.kind != "recurrent"}


def find_slots(graph: Graph, layers: Sequence[TargetLayer]) -> Slots:
    """Returns a slot for each layer that runs on the sample."""
    live = input_dependent_values(graph)
    slots = list(filter(None, (_slot(graph, layer, live) for layer in layers)))
    slots.sort(key=lambda slot: slot.position)
    feeders_of: dict[int, int] = collections.defaultdict(int)
    for index, slot in enumerate(slots):
        slot.bit = 1 << index
        feeders_of.update((graph.leaves[leaf], slot.bit) for leaf in slot.layer.leaves.values())
    ancestors_of, ends = collections.defaultdict(int, feeders_of), collections.defaultdict(list)
    for slot in slots:
        ends[slot.position].append(slot)
    for position, op in enumerate(graph.ops):
        feeders, ancestors = (_union(sets, op.inputs) for sets in (feeders_of, ancestors_of))
        feeders_of.update(dict.fromkeys(op.outputs, feeders))
        ancestors_of.update(dict.fromkeys(op.outputs, ancestors))
        for slot in ends[position]:
            slot.feeders, slot.ancestors = feeders & (slot.bit - 1), ancestors & (slot.bit - 1)
            if slot.io is not None and slot.mixes_features:
                feeders_of[slot.io.output] = slot.bit
    outputs = graph.outputs.values()
    return Slots(slots, _union(feeders_of, outputs), _union(ancestors_of, outputs))


def _union(sets: dict[int, int], values: Iterable[int]) -> int:
    return functools.reduce(operator.or_, (sets[value] for value in values), 0)


def _slot(graph: Graph, layer: TargetLayer, live: set[int]) -> Slot | None:
    values = [graph.leaves[leaf] for leaf in layer.leaves.values()]
    calls = [
        io
        for io in graph.module_ios.get(layer.place, ())
        if io.iteration[: len(layer.main_leaf.index)] == layer.main_leaf.index
    ]
    if calls and calls[0].output in graph.producer:
        start = calls[0].output
        slot = Slot(layer, calls[0], graph.producer[start])
    else:
        position = first_use(graph, values, live)
        if position is None:
            return None
        slot, start = Slot(layer, None, position), graph.ops[position].outputs[0]
    after = graph.downstream(start, _NEARBY)
    reshaped = [start, *(op.outputs[0] for op in after if op.name == "reshape")]
    slot.sizes = tuple(dict.fromkeys(n for v in reshaped for n in graph.shape(v)[::-1] if n > 1))
    slot.is_cut = any(op.name in _CUTS for op in after)
    return slot
