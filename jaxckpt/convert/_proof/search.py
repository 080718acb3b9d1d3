"""Fills the slots in the order in which they run, and goes back when a later one objects.

A slot whose input and output are those of a PyTorch layer holds that layer. But siblings share
their input, and a bare parameter has none, so such choices stay open. The first layer that depends
on them all settles them: they are varied until its input is one that PyTorch also had.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from jaxckpt.convert._layers.attributes import differences
from jaxckpt.convert._layers.source import SourceLayer
from jaxckpt.convert._proof import compare
from jaxckpt.convert._proof.board import Board, Choice
from jaxckpt.convert._proof.options import claim
from jaxckpt.convert._proof.outputs import compare_outputs
from jaxckpt.convert._proof.slots import Slot, Slots, bits_of
from jaxckpt.convert._proof.torch_run import LayerCall

# How many choices one repair may try; fewer once the models are plainly not the same.
_TRIES, _TRIES_AFTER_FAULTS, _PLAINLY_FAULTY = 3000, 100, 2
_MOST_DEVIATIONS, _LARGEST_REGION, _MOST_ANCHORS = 6, 200, 4

Anchor = tuple[SourceLayer, LayerCall]


@dataclasses.dataclass(frozen=True)
class Fault:
    """A place where the models part.

    Attributes:
        slot: Where it shows. None is the models' outputs.
        is_own: Whether the layer itself differs, rather than its input.
        error: Infinite if the shapes differ.
        call: That of the PyTorch layer which it was compared with.
    """

    slot: Slot | None
    is_own: bool
    error: float
    call: LayerCall | None = None


@dataclasses.dataclass
class Search:
    """Attributes:
    open: Slots whose choice no later layer has yet confirmed.
    rivalled: Slots that had siblings to choose from.
    guessed: Slots whose own output proves nothing.
    confirmed: Guessed slots that a later layer has confirmed.
    interchangeable: Slots that could swap their tensors without the sample showing it.
    """

    board: Board
    slots: Slots
    faults: list[Fault] = dataclasses.field(default_factory=list)
    open: set[Slot] = dataclasses.field(default_factory=set)
    rivalled: set[Slot] = dataclasses.field(default_factory=set)
    guessed: set[Slot] = dataclasses.field(default_factory=set)
    confirmed: set[Slot] = dataclasses.field(default_factory=set)
    interchangeable: set[Slot] = dataclasses.field(default_factory=set)
    _tries: int = 0
    _failed_repairs: int = 0

    def run(self) -> None:
        for slot in self.slots.ordered:
            self._settle(slot)
            self.open.add(slot)
            recent = [other.position for other in self.open if other.bit & slot.feeders]
            self.board.graph.release(min(recent, default=slot.position))
        error = self._output_error()
        if error > self.board.tolerance and not self._repair(
            self.slots.ancestors, self._output_error
        ):
            self._add_fault(Fault(None, False, self._output_error()))
        else:
            self._confirm(self.slots.ancestors, self._output_error)

    def _output_error(self) -> float:
        graph = self.board.graph
        ours = {name: graph.get(value) for name, value in graph.outputs.items()}
        error = compare_outputs(ours, self.board.recording.outputs).error
        return math.inf if error is None else error

    def _settle(self, slot: Slot) -> None:
        board, passes = self.board, lambda: next(self.board.proven(slot), None)
        if slot.tap is None:
            self._guess(slot)
            return
        if (choice := passes()) is None and not any(board.from_pool(slot, board.pool(slot))):
            anchors = self._anchors(slot)
            if anchors and self._repair(slot.ancestors, lambda: self._distance(slot, anchors)):
                choice = passes()
        if choice is None:
            self._settle_fault(slot)
            return
        # A module may do more or less than its counterpart, and its neighbour make up for that.
        cleared = self._reaching(slot, [f.slot for f in self.faults if self._is_unexplained(f)])
        self.faults = [fault for fault in self.faults if fault.slot not in cleared]
        if slot.mixes:
            assert choice.calls[0] is not None
            anchors = [(choice.option[0].source, choice.calls[0])]
            self._confirm(self._settled_by(slot), lambda: self._distance(slot, anchors, only=True))
        self._take(slot, choice)

    def _take(self, slot: Slot, choice: Choice) -> None:
        if self.board.has_siblings(slot):
            self.rivalled.add(slot)
        self.board.take(slot, choice)

    def _guess(self, slot: Slot) -> None:
        is_skipped = all(map(self.board.matching.skips_leaf, slot.layer.leaves.values()))
        choice = Choice(()) if is_skipped else next(self.board.by_shape(slot), Choice(()))
        self.guessed.add(slot)
        self.board.take(slot, choice)

    def _anchors(self, slot: Slot) -> list[Anchor]:
        """Returns the next few PyTorch calls that the slot, by its shapes, might stand for."""
        if all(map(self.board.matching.skips_leaf, slot.layer.leaves.values())):
            return []
        choices = itertools.islice(self.board.by_shape(slot, unusual=False), 4 * _MOST_ANCHORS)
        sources = dict.fromkeys(link.source for choice in choices for link in choice.option[:1])
        calls = self.board.recording.calls
        return [(source, calls[source][0]) for source in sources if calls.get(source)][
            :_MOST_ANCHORS
        ]

    def _distance(self, slot: Slot, anchors: Sequence[Anchor], *, only: bool = False) -> float:
        """Returns how far the slot is from passing: 0 if it does, with `only` as the anchor."""
        assert slot.tap is not None
        for choice in self.board.proven(slot, unusual=False):
            if not only or anchors[0][1] in choice.calls:
                return 0
        if only or slot.tap.input is None:
            return math.inf
        given = self.board.value(slot.tap.input)
        errors = [compare.nearest(given, call.input)[0] for _, call in anchors if call.input]
        # An input that agrees will do. The layer's own fault is found next.
        return min(errors, default=math.inf)

    def _settle_fault(self, slot: Slot) -> None:
        """Makes the likeliest choice for a slot that nothing passes, and notes why."""
        board, tap = self.board, slot.tap
        assert tap is not None
        if not any(board.from_pool(slot, board.pool(slot))):
            anchors, guess = self._anchors(slot), next(board.by_shape(slot), Choice(()))
            is_observed = any(link.source in board.recording.calls for link in guess.option)
            if not anchors or not is_observed or tap.input is None:
                self._guess(slot)
                return
            given = board.value(tap.input)
            found = [(*compare.nearest(given, c.input), c) for _, c in anchors if c.input] or [
                (math.inf, None, anchors[0][1])
            ]
            error, array, call = min(found, key=lambda item: min(item[0], compare.UNRELATED))
            if array is None:
                self._add_fault(Fault(slot, False, math.inf, call))
                self._guess(slot)
                return
            self._add_fault(Fault(slot, False, error, call))
            self.open -= set(self.slots.among(slot.ancestors))
            board.force(tap.input, array)
            if choice := next(board.proven(slot), None):
                self._take(slot, choice)
                return
        nearest = []
        for choice in itertools.islice(board.from_pool(slot, board.pool(slot), unusual=False), 16):
            outputs = board.outputs(slot, choice)
            nearest.append((compare.nearest(*outputs)[0] if outputs else math.inf, choice))
        if not nearest or all(map(board.matching.skips_leaf, slot.layer.leaves.values())):
            self._guess(slot)
            return
        error, choice = min(nearest, key=lambda item: min(item[0], compare.UNRELATED))
        self.faults.append(Fault(slot, True, error, choice.calls[0]))
        self.guessed.add(slot)
        self._take(slot, choice)

    def _is_unexplained(self, fault: Fault) -> bool:
        links = self.board.chosen[fault.slot].option if fault.slot and fault.is_own else ()
        found = [difference for link in links for difference in differences(link, False)]
        return fault.is_own and all(difference.in_training for difference in found)

    def _add_fault(self, fault: Fault) -> None:
        """Notes a wrong input, unless a faulty or unfilled layer before it is the cause."""
        faulty = [other.slot for other in self.faults if other.is_own or other.error == math.inf]
        unfilled = [
            slot
            for slot, choice in self.board.chosen.items()
            for leaf in slot.layer.leaves.values()
            if leaf.purpose != "other" and not any(leaf in link.parts for link in choice.option)
        ]
        if not self._reaching(fault.slot, [*faulty, *unfilled]):
            self.faults.append(fault)

    def _reaching(self, end: Slot | None, slots: Sequence[Slot | None]) -> set[Slot]:
        """Returns those of `slots` that the end depends on, not counting values from PyTorch."""
        graph = self.board.graph
        values = [end.tap.output] if end and end.tap else graph.outputs.values()
        ops = graph.upstream(values, graph.is_pinned) if slots else []
        read = {value for op in ops for value in op.inputs}
        return {
            slot
            for slot in filter(None, slots)
            if any(graph.leaves[leaf] in read for leaf in slot.layer.leaves.values())
        }

    def _settled_by(self, check: Slot) -> int:
        """Returns the open slots that `check`, by passing, confirms.

        It does not confirm a sibling that alone leads to it, since the other sibling's chain of
        layers would pass as well.
        """
        feeders = self.slots.among(check.feeders)

        def leads_alone(slot: Slot) -> bool:
            beside = 0 if slot.mixes else slot.feeders
            return all((f.bit | f.ancestors) & slot.bit or f.bit & beside for f in feeders)

        return bits_of(
            slot
            for slot in self.open
            if slot.bit & check.ancestors and not (slot in self.rivalled and leads_alone(slot))
        )

    def _confirm(self, bits: int, error: Callable[[], float]) -> None:
        """Closes open slots, after seeing whether the check can tell them apart at all."""
        slots = [slot for slot in self.slots.among(bits) if slot in self.open]
        unsure = [
            s for s in slots if s in self.rivalled | self.guessed and self.board.chosen[s].option
        ]
        shapes = {slot: slot.layer.first.shape for slot in self.slots.among(bits_of(slots))}
        if any(list(shapes.values()).count(shapes[slot]) > 1 for slot in unsure):
            region = self._with_descendants(
                bits_of(unsure)
                | bits_of(s for s in slots if shapes[s] in [shapes[u] for u in unsure])
            )
            before = {slot: self.board.chosen[slot] for slot in region}
            if self._vary(region, error, swaps_only=True):
                moved = [s for s in region if self.board.chosen[s].option != before[s].option]
                self.interchangeable.update(s for s in moved if not self._is_named(s, before[s]))
                self._restore(before)
        self.open -= set(slots)
        self.confirmed |= self.guessed.intersection(slots)

    def _is_named(self, slot: Slot, choice: Choice) -> bool:
        return all(self.board.is_namesake(slot, link.source) for link in choice.option)

    def _with_descendants(self, bits: int) -> list[Slot]:
        found = [
            s for s in self.slots.ordered if (s.bit | s.ancestors) & bits and s in self.board.chosen
        ]
        return found[-_LARGEST_REGION:]

    def _repair(self, ancestors: int, error: Callable[[], float]) -> bool:
        """Varies the open choices among `ancestors` until `error` is within the tolerance."""
        suspects = [slot for slot in self.open if slot.bit & ancestors]
        sizes = {slot.layer.first.shape for slot in suspects}
        # A slot on another branch may have taken what one of these should hold.
        suspects += [
            s for s in self.open & (self.rivalled | self.guessed) if s.layer.first.shape in sizes
        ]
        repaired = bool(suspects) and self._vary(self._with_descendants(bits_of(suspects)), error)
        self._failed_repairs += bool(suspects) and not repaired
        return repaired

    def _vary(
        self, region: list[Slot], error: Callable[[], float], *, swaps_only: bool = False
    ) -> bool:
        """Tries other choices, those that change the fewest slots first.

        If none passes, the nearest miss stays, so that a model with a small fault of its own still
        gets its siblings in the right order.
        """
        best = before = {slot: self.board.chosen[slot] for slot in region}
        least = 0 if swaps_only else min(error() / 2, compare.UNRELATED)
        held = {claim(choice.option) for choice in before.values()} if swaps_only else None

        def passes() -> bool:
            nonlocal best, least
            if (found := error()) < least:
                best, least = {slot: self.board.chosen[slot] for slot in region}, found
            return found <= self.board.tolerance

        for slot in region:
            self.board.drop(slot)
        is_faulty = swaps_only or self._failed_repairs >= _PLAINLY_FAULTY
        self._tries = _TRIES_AFTER_FAULTS if is_faulty else _TRIES
        for deviations in range(1, 1 + (2 if swaps_only else _MOST_DEVIATIONS)):
            if self._descend(
                region, lambda s: self._choices(s, before[s], held), deviations, passes
            ):
                return True
        self._restore(best)
        return False

    def _restore(self, choices: dict[Slot, Choice]) -> None:
        for slot in choices.keys() & self.board.chosen.keys():
            self.board.drop(slot)
        for slot, choice in choices.items():
            self.board.take(slot, choice)

    def _descend(
        self,
        region: Sequence[Slot],
        choices: Callable[[Slot], Iterator[Choice]],
        deviations: int,
        passes: Callable[[], bool],
    ) -> bool:
        """Fills the region, with exactly `deviations` slots taking other than their first choice."""
        if deviations > len(region):
            return False
        if not region:
            return passes()
        for rank, choice in enumerate(
            itertools.islice(choices(region[0]), None if deviations else 1)
        ):
            if self._tries <= 0:
                break
            self._tries -= 1
            self.board.take(region[0], choice)
            if self._descend(region[1:], choices, deviations - bool(rank), passes):
                return True
            self.board.drop(region[0])
        return False

    def _choices(self, slot: Slot, before: Choice, held: set[object] | None) -> Iterator[Choice]:
        """Yields the earlier choice if it still can be made, and then the others."""
        board, unusual = self.board, held is None
        if slot not in self.guessed:
            found = board.proven(slot, before.option, unusual=unusual)
        elif not before.option and slot.layer.first.purpose != "other":
            found = iter([before])
        else:
            pool = board.pool(slot) if before.calls else {}
            others = (
                board.from_pool(slot, pool, unusual=unusual)
                if pool
                else board.by_shape(slot, unusual=unusual)
            )
            rest = (choice for choice in others if choice.option != before.option)
            found = itertools.chain(filter(board.is_free, [before]), rest)
        seen = set()
        for choice in found:
            if held is None or (claim(choice.option) in held and claim(choice.option) not in seen):
                seen.add(claim(choice.option))
                yield choice
