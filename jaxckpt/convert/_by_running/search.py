"""Fills the slots in the order in which they run, and goes back when a later one objects.

A slot whose input and output are those of a PyTorch layer holds that layer. But siblings share
their input, and a bare parameter has none, so such choices stay open. The first layer that depends
on them all settles them: they are varied until its input is one that PyTorch also had.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

from jaxckpt.convert._by_running import activations
from jaxckpt.convert._by_running.assignment import Assignment, Choice
from jaxckpt.convert._by_running.backtracking import Backtracker
from jaxckpt.convert._by_running.outputs import compare_outputs
from jaxckpt.convert._by_running.slots import Slot, Slots, bits_of
from jaxckpt.convert._by_running.torch_run import LayerCall
from jaxckpt.convert._layers.attributes import attribute_mismatches

# How many choices a repair may try in each scope; fewer once the models plainly differ.
_TRIES, _FEW_TRIES, _PLAINLY_FAULTY = 1500, 60, 2
_LARGEST_REGION = 200
_MOST_LIKELY_CALLS = 4


@dataclasses.dataclass(frozen=True)
class Divergence:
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


class LayerSearch:
    """Fills every slot, and finds the faults.

    Attributes:
        guessed: Slots whose own output proves nothing.
        confirmed: Slots that a later layer has confirmed.
        interchangeable: Slots that could swap their tensors without the sample showing it.
    """

    def __init__(self, assignment: Assignment, slots: Slots) -> None:
        self.assignment, self.slots = assignment, slots
        self.divergences: list[Divergence] = []
        self.guessed: set[Slot] = set()
        self.confirmed: set[Slot] = set()
        self.interchangeable: set[Slot] = set()
        self._open: set[Slot] = set()
        self._with_siblings: set[Slot] = set()
        self._failed_repairs = 0

    def run(self) -> None:
        for slot in self.slots.ordered:
            self._settle(slot)
            self._open.add(slot)
            recent = [other.position for other in self._open if other.bit & slot.feeders]
            self.assignment.graph.release(min(recent, default=slot.position))
        before, error = self.slots.ancestors, self._output_error
        if error() <= self.assignment.tolerance or self._repair(before, error):
            self._clear_divergences_before(None)
            self._confirm(self._open_among(before), error)
        else:
            self._add_divergence(Divergence(None, False, error()))

    def is_settled(self, slot: Slot) -> bool:
        """Whether its own check, or a later one, leaves the slot no other choice."""
        return slot in self.confirmed or slot not in self.guessed | self._with_siblings

    def _output_error(self) -> float:
        graph = self.assignment.graph
        ours = {name: graph.get(value) for name, value in graph.outputs.items()}
        error = compare_outputs(ours, self.assignment.recording.outputs).error
        return math.inf if error is None else error

    def _open_among(self, bits: int) -> list[Slot]:
        return [slot for slot in self.slots.among(bits) if slot in self._open]

    def _settle(self, slot: Slot) -> None:
        assignment = self.assignment
        if slot.io is None:
            self._guess(slot)
            return
        choice = next(assignment.proven(slot), None)
        if choice is None and (calls := self._likely_calls(slot)):
            # An input can seem to agree, yet have its axes in an order that this layer cannot use.
            is_doubted = self._input_agrees(slot)
            distance = functools.partial(self._distance, slot, [] if is_doubted else calls)
            self._repair(slot.ancestors, distance, briefly=is_doubted)
            choice = next(assignment.proven(slot), None)
        if choice is None:
            self._settle_divergent(slot)
            return
        self._clear_divergences_before(slot)
        if slot.mixes:

            def error() -> float:
                found = assignment.proven(slot, choice.option, unusual=False)
                return 0 if any(other.calls == choice.calls for other in found) else math.inf

            self._confirm(self._settled_by(slot), error)
        self._take(slot, choice)

    def _input_agrees(self, slot: Slot) -> bool:
        return any(self.assignment.from_pool(slot, self.assignment.pool(slot), unusual=False))

    def _take(self, slot: Slot, choice: Choice) -> None:
        if self.assignment.has_siblings(slot):
            self._with_siblings.add(slot)
        self.assignment.take(slot, choice)

    def _guess(self, slot: Slot) -> None:
        self.guessed.add(slot)
        self.assignment.take(slot, next(self.assignment.by_shape(slot), Choice(())))

    def _likely_calls(self, slot: Slot) -> list[LayerCall]:
        """Returns the next few PyTorch calls that the slot, by its shapes, might stand for."""
        choices = itertools.islice(
            self.assignment.by_shape(slot, unusual=False), 4 * _MOST_LIKELY_CALLS
        )
        sources = dict.fromkeys(match.source for choice in choices for match in choice.option[:1])
        calls = [
            call
            for source in sources
            for call in self.assignment.recording.calls.get(source, [])[:1]
        ]
        return [call for call in calls if call.input is not None][:_MOST_LIKELY_CALLS]

    def _distance(self, slot: Slot, calls: Sequence[LayerCall]) -> float:
        """Returns how far the slot is from passing. Having the input of one of `calls` will do."""
        if any(self.assignment.proven(slot, unusual=False)):
            return 0
        return self.assignment.nearest_input(slot, calls)[0] if calls else math.inf

    def _settle_divergent(self, slot: Slot) -> None:
        """Makes the likeliest choice for a slot that nothing passes, and notes why."""
        assignment = self.assignment
        if not self._input_agrees(slot):
            if not self._take_over_input(slot):
                self._guess(slot)
                return
            if choice := next(assignment.proven(slot), None):
                self._take(slot, choice)
                return
        misses = []
        for choice in itertools.islice(
            assignment.from_pool(slot, assignment.pool(slot), unusual=False), 16
        ):
            outputs = assignment.outputs(slot, choice)
            misses.append((activations.nearest(*outputs)[0] if outputs else math.inf, choice))
        if not misses or assignment.is_skipped(slot):
            self._guess(slot)
            return
        error, choice = min(misses, key=lambda miss: min(miss[0], activations.UNRELATED))
        self.divergences.append(Divergence(slot, True, error, choice.calls[0]))
        self.guessed.add(slot)
        self._take(slot, choice)

    def _take_over_input(self, slot: Slot) -> bool:
        """Notes that the slot's input is wrong, and gives it PyTorch's if that fits."""
        assignment, calls = self.assignment, self._likely_calls(slot)
        guess = next(assignment.by_shape(slot), Choice(()))
        is_observed = any(match.source in assignment.recording.calls for match in guess.option)
        if not calls or not is_observed or slot.io is None or slot.io.input is None:
            return False
        error, array, call = assignment.nearest_input(slot, calls)
        self._add_divergence(Divergence(slot, False, error, call))
        if array is not None:
            self._open.difference_update(self.slots.among(slot.ancestors))
            assignment.force(slot.io.input, array)
        return array is not None

    def _clear_divergences_before(self, passed: Slot | None) -> None:
        """A module may do more or less than its counterpart, and its neighbour make up for that."""
        cleared = self._reaching(
            passed, [f.slot for f in self.divergences if self._is_unexplained(f)]
        )
        self.divergences = [
            divergence for divergence in self.divergences if divergence.slot not in cleared
        ]

    def _is_unexplained(self, divergence: Divergence) -> bool:
        matches = (
            self.assignment.chosen[divergence.slot].option
            if divergence.slot and divergence.is_own
            else ()
        )
        found = [
            difference for match in matches for difference in attribute_mismatches(match, False)
        ]
        return divergence.is_own and all(difference.only_in_training for difference in found)

    def _add_divergence(self, divergence: Divergence) -> None:
        """Notes a wrong input, unless a faulty or unfilled layer before it is the cause."""
        faulty = [
            other.slot for other in self.divergences if other.is_own or other.error == math.inf
        ]
        unfilled = [
            slot
            for slot, choice in self.assignment.chosen.items()
            for leaf in slot.layer.leaves.values()
            if leaf.purpose != "other" and not any(leaf in match.parts for match in choice.option)
        ]
        if not self._reaching(divergence.slot, [*faulty, *unfilled]):
            self.divergences.append(divergence)

    def _reaching(self, end: Slot | None, slots: Sequence[Slot | None]) -> set[Slot]:
        """Returns those of `slots` that the end depends on, not counting values from PyTorch."""
        graph = self.assignment.graph
        values = [end.io.output] if end and end.io else graph.outputs.values()
        ops = graph.upstream(values, graph.is_pinned) if slots else []
        read = {value for op in ops for value in op.inputs}
        return {
            slot
            for slot in filter(None, slots)
            if any(graph.leaves[leaf] in read for leaf in slot.layer.leaves.values())
        }

    def _settled_by(self, check: Slot) -> list[Slot]:
        """Returns the open slots that `check`, by passing, confirms.

        It does not confirm a sibling that alone leads to it, since the other sibling's chain of
        layers would pass as well.
        """
        feeders = self.slots.among(check.feeders)

        def leads_alone(slot: Slot) -> bool:
            beside = 0 if slot.mixes else slot.feeders
            return all((f.bit | f.ancestors) & slot.bit or f.bit & beside for f in feeders)

        found = self._open_among(check.ancestors)
        return [slot for slot in found if not (slot in self._with_siblings and leads_alone(slot))]

    def _confirm(self, slots: list[Slot], error: Callable[[], float]) -> None:
        """Closes open slots, after seeing whether the check can tell them apart at all."""
        assignment = self.assignment
        unsure = [s for s in slots if s in self._with_siblings or s in self.guessed]
        shapes = collections.Counter(slot.layer.main_leaf.shape for slot in unsure)
        if alike := [slot for slot in unsure if shapes[slot.layer.main_leaf.shape] > 1]:
            moved = self._backtracker(alike, error).interchangeable(_FEW_TRIES)
            self.interchangeable.update(
                slot for slot in moved if not assignment.holds_namesake(slot)
            )
        for slot in slots:
            assignment.remember(slot)
        self._open.difference_update(slots)
        self.confirmed.update(slots)

    def _repair(self, ancestors: int, error: Callable[[], float], briefly: bool = False) -> bool:
        """Varies the open choices among `ancestors` until `error` is within the tolerance."""
        if not (suspects := self._open_among(ancestors)):
            return False
        # A slot on another branch may have taken what one of these should hold.
        shapes = {slot.layer.main_leaf.shape for slot in suspects}
        unsure = self._open & (self._with_siblings | self.guessed)
        suspects += [slot for slot in unsure if slot.layer.main_leaf.shape in shapes]
        tries = _FEW_TRIES if briefly or self._failed_repairs >= _PLAINLY_FAULTY else _TRIES
        repaired = self._backtracker(suspects, error).repair(tries)
        self._failed_repairs += not (repaired or briefly)
        return repaired

    def _backtracker(self, slots: Iterable[Slot], error: Callable[[], float]) -> Backtracker:
        bits = bits_of(slots)
        following = [slot for slot in self.slots.ordered if (slot.bit | slot.ancestors) & bits]
        region = [slot for slot in following if slot in self.assignment.chosen][-_LARGEST_REGION:]
        return Backtracker(self.assignment, region, self.guessed, error)
