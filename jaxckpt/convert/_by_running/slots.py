"""The target's layers in the order in which they run, and which of them feed which."""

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
    io: ModuleIO | None
    position: int
    bit: int = 0
    feeders: int = 0
    ancestors: int = 0
    sizes: tuple[int, ...] = ()
    is_cut: bool = False

    @property
    def mixes(self) -> bool:
        """Whether its output passing its check shows that its input's features are in order."""
        return self.io is not None and self.layer.kind in ("kernel", "embedding")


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
    live = input_dependent_values(graph)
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
            if slot.io is not None and slot.mixes:
                near[slot.io.output] = slot.bit
    return Slots(slots, *(_union(sets, graph.outputs.values()) for sets in (near, far)))


def _union(sets: dict[int, int], values: Iterable[int]) -> int:
    return functools.reduce(operator.or_, (sets[value] for value in values), 0)


def _slot(graph: Graph, layer: TargetLayer, live: set[int]) -> Slot | None:
    values = [graph.leaves[leaf] for leaf in layer.leaves.values()]
    module_ios = [
        io
        for io in graph.module_ios.get(layer.place, ())
        if io.turn[: len(layer.main_leaf.index)] == layer.main_leaf.index
    ]
    if module_ios and module_ios[0].output in graph.producer:
        slot, start = (
            Slot(layer, module_ios[0], graph.producer[module_ios[0].output]),
            module_ios[0].output,
        )
    elif (position := first_use(graph, values, live)) is not None:
        slot, start = Slot(layer, None, position), graph.ops[position].outputs[0]
    else:
        return None
    after = graph.downstream(start, _NEARBY)
    reshaped = [start, *(op.outputs[0] for op in after if op.name == "reshape")]
    slot.sizes = tuple(dict.fromkeys(n for v in reshaped for n in graph.shape(v)[::-1] if n > 1))
    slot.is_cut = any(op.name in _CUTS for op in after)
    return slot
