"""Varies the choices in some slots until a later check passes, changing as few as it can."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal, TypeAlias

from jaxckpt.convert._by_running.activations import UNRELATED
from jaxckpt.convert._by_running.assignment import Assignment, Choice
from jaxckpt.convert._by_running.options import claim
from jaxckpt.convert._by_running.slots import Slot

Scope: TypeAlias = Literal["swaps", "plain", "unusual"]
"""What a slot may take: what another now holds; any layer or share; or these reordered too."""

_MOST_DEVIATIONS = 6


@dataclasses.dataclass
class Backtracker:
    """One search over a region, from the choices that it now holds.

    Attributes:
        region: The slots to vary, with all that follow from them, in the order in which they run.
        guessed: The slots whose own output proves nothing.
        error: That of the check, with the choices as they now are.
    """

    assignment: Assignment
    region: Sequence[Slot]
    guessed: Collection[Slot]
    error: Callable[[], float]

    def __post_init__(self) -> None:
        self.before = self.current()
        self._held = {claim(choice.option) for choice in self.before.values()}
        self._tries, self._nearest, self._least = 0, self.before, 0.0

    def current(self) -> dict[Slot, Choice]:
        return {slot: self.assignment.chosen[slot] for slot in self.region}

    def repair(self, tries: int) -> bool:
        """Leaves choices that pass in place, and returns whether there are any.

        If not, a much nearer miss stays, so that a model with a small fault of its own still gets
        its siblings in the right order.
        """
        self._least = min(self.error() / 2, UNRELATED)
        scopes: tuple[Scope, ...] = ("swaps", "plain", "unusual")
        return any(self._search(scope, tries, _MOST_DEVIATIONS) for scope in scopes)

    def interchangeable(self, tries: int) -> list[Slot]:
        """Returns slots that can swap their tensors with the check still passing."""
        if not self._search("swaps", tries, 2):
            return []
        moved = [
            s for s, choice in self.current().items() if choice.option != self.before[s].option
        ]
        self._restore(self.before)
        return moved

    def _search(self, scope: Scope, tries: int, most_deviations: int) -> bool:
        self._tries = tries
        for slot in self.region:
            self.assignment.drop(slot)
        if any(self._descend(self.region, scope, n + 1) for n in range(most_deviations)):
            return True
        self._restore(self._nearest)
        return False

    def _restore(self, choices: dict[Slot, Choice]) -> None:
        for slot in choices.keys() & self.assignment.chosen.keys():
            self.assignment.drop(slot)
        for slot, choice in choices.items():
            self.assignment.take(slot, choice)

    def _descend(self, slots: Sequence[Slot], scope: Scope, deviations: int) -> bool:
        """Fills the slots, with exactly `deviations` of them passing over their first choice."""
        if deviations > len(slots) or self._tries <= 0:
            return False
        if not slots:
            if (error := self.error()) < self._least:
                self._nearest, self._least = self.current(), error
            return error <= self.assignment.tolerance
        choices = itertools.islice(self._choices(slots[0], scope), None if deviations else 1)
        for rank, choice in enumerate(choices):
            self.assignment.take(slots[0], choice)
            if self._descend(slots[1:], scope, deviations - bool(rank)):
                return True
            self.assignment.drop(slots[0])
            self._tries -= 1
            if self._tries <= 0:
                break
        return False

    def _choices(self, slot: Slot, scope: Scope) -> Iterator[Choice]:
        """Yields the earlier choice if it can still be made, and then the others."""
        assignment, before, unusual = self.assignment, self.before[slot], scope == "unusual"
        if slot not in self.guessed:
            found = assignment.proven(slot, before.option, unusual=unusual)
        elif not before.option and slot.layer.main_leaf.purpose != "other":
            found = iter([before])
        else:
            if before.calls and (pool := assignment.pool(slot)):
                others = assignment.from_pool(slot, pool, unusual=unusual)
            else:
                others = assignment.by_shape(slot, unusual=unusual)
            rest = (choice for choice in others if choice.option != before.option)
            found = itertools.chain(filter(assignment.is_free, [before]), rest)
        unseen = set(self._held)
        for choice in found:
            if scope != "swaps" or claim(choice.option) in unseen:
                unseen.discard(claim(choice.option))
                yield choice
