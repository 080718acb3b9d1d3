"""The state of a search: which slot holds what, and what else each could hold."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from jaxckpt._models.weights import WeightLeaf
from jaxckpt._tracing.graph import Graph
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.convert._by_name.words import Words, components, last_name, words
from jaxckpt.convert._by_running import activations
from jaxckpt.convert._by_running.activations import Activation
from jaxckpt.convert._by_running.options import Option, claim, expected_output, options
from jaxckpt.convert._by_running.slots import Slot
from jaxckpt.convert._by_running.torch_run import LayerCall, TorchRecording
from jaxckpt.convert._layers.kinds import layer_matches
from jaxckpt.convert._layers.matching import Matching
from jaxckpt.convert._layers.source import SourceLayer
from jaxckpt.convert._transforms.layout import Layout
from jaxckpt.convert._transforms.parts import compose

Pool = dict[SourceLayer, tuple[LayerCall, int]]
"""Sources that were given a slot's input: the call, and its channels if they were moved."""
_MOST_BARE = 4


@dataclasses.dataclass(frozen=True)
class Choice:
    """An option in place. The empty option leaves a slot without weights.

    Attributes:
        calls: For each link, the call of its source that this slot stands for.
        output: PyTorch's output in the slot's layout, if the two agree.
    """

    option: Option
    calls: tuple[LayerCall | None, ...] = ()
    output: HostArray | None = None


class Assignment:
    def __init__(
        self,
        matching: Matching,
        layers: Sequence[SourceLayer],
        recording: TorchRecording,
        graph: Graph,
        tolerance: float,
    ) -> None:
        self.matching, self.recording, self.graph = matching, recording, graph
        self.tolerance = tolerance
        self.chosen: dict[Slot, Choice] = {}
        self._holders: dict[str, set[Slot]] = {}
        self._read = matching.tensors.folded().reader(matching.tensors.read)
        # The names of one tied tensor all count as used, but only those that were called did run.
        called = {matching.tensors.identity(n) for s in recording.calls for n in s.stored()}
        ran = [
            layer
            for layer in layers
            if layer.stored()[0] in recording.order
            if layer in recording.calls
            or matching.tensors.identity(layer.stored()[0]) not in called
        ]
        self.sources = sorted(ran, key=self.order)
        self._singles = sorted((s for layer in ran for s in layer.as_bare_layers()), key=self.order)
        self._words = functools.cache(lambda name: words(components(name)))
        self._habits: dict[Words, list[tuple[Words, Layout]]] = {}
        for leaf, value in graph.leaves.items():
            graph.pin(value, self._stand_in(leaf))

    def order(self, source: SourceLayer) -> int:
        return self.recording.order.get(source.stored()[0], len(self.recording.order))

    def _names(self, slot: Slot, source: SourceLayer) -> tuple[Words, Words]:
        return self._words("/".join(slot.layer.parts)), self._words(source.name)

    def holds_namesake(self, slot: Slot) -> bool:
        return all(
            operator.eq(*self._names(slot, match.source)) for match in self.chosen[slot].option
        )

    def is_skipped(self, slot: Slot) -> bool:
        return all(map(self.matching.rules.skips_leaf, slot.layer.leaves.values()))

    def remember(self, slot: Slot) -> None:
        """Notes a confirmed choice, for its namesake in the next block to try first."""
        self._habits[last_name(words(slot.layer.parts))] = [
            (last_name(self._words(match.source.name)), match.layout)
            for match in self.chosen[slot].option
        ]

    def _habitual(self, slot: Slot, pool: Pool) -> Option:
        habit = self._habits.get(last_name(words(slot.layer.parts)), [])
        named = {last_name(self._words(source.name)): source for source in reversed(pool)}
        option = tuple(
            match
            for name, layout in habit
            if name in named
            for match in layer_matches(named[name], slot.layer, layout, loose=True)
            if match.layout == layout
        )
        return option if len(option) == len(habit) else ()

    def value(self, number: int) -> Activation:
        return Activation.of(self.graph.get(number))

    def force(self, number: int, array: HostArray) -> None:
        """Goes on from PyTorch's value, so that one error does not show in every later layer."""
        self.graph.pin(number, lambda: jnp.asarray(array, self.graph.types[number].dtype))

    def take(self, slot: Slot, choice: Choice) -> None:
        self.chosen[slot] = choice
        for match in choice.option:
            for name in match.source.stored():
                self._holders.setdefault(name, set()).add(slot)
        self._fill(slot, choice.option)
        if slot.io is not None and choice.output is not None:
            self.force(slot.io.output, choice.output)

    def drop(self, slot: Slot) -> None:
        choice = self.chosen.pop(slot)
        for match in choice.option:
            for name in match.source.stored():
                self._holders[name].discard(slot)
        if slot.io is not None and choice.output is not None:
            self.graph.pin(slot.io.output, None)

    def _fill(self, slot: Slot, option: Option) -> None:
        for leaf in slot.layer.leaves.values():
            parts = [part for match in option for part in match.parts.get(leaf, ())]
            make = (
                functools.partial(self._leaf_value, leaf, parts) if parts else self._stand_in(leaf)
            )
            self.graph.pin(self.graph.leaves[leaf], make)

    def _leaf_value(self, leaf: WeightLeaf, parts: Any) -> Any:
        return jnp.asarray(
            compose(leaf.name, leaf.shape, leaf.node.stored_dtype, parts, self._read)
        )

    def _stand_in(self, leaf: WeightLeaf) -> Callable[[], Any]:
        """Returns what makes a leaf that has no tensor: a buffer's own value, or a neutral one."""
        if leaf.purpose == "other" and not leaf.index:
            return lambda: self.matching.target.concrete_values([leaf.name])[leaf.name]
        neutral = int(leaf.parts[-1] in ("scale", "var", "gamma"))
        return functools.partial(jnp.full, leaf.shape, neutral, leaf.node.stored_dtype)

    def is_free(self, choice: Choice) -> bool:
        """Whether no slot holds its tensors. A layer called twice may fill two slots."""
        for match, call in itertools.zip_longest(choice.option, choice.calls):
            names = {name for name in match.source.stored() if not name.endswith("in_proj_bias")}
            for holder in {slot for name in names for slot in self._holders.get(name, ())}:
                held, share = self.chosen[holder], match.layout.source_slice
                for other, other_call in itertools.zip_longest(held.option, held.calls):
                    if names.isdisjoint(other.source.stored()):
                        continue
                    if share is not None and not share.overlaps(other.layout.source_slice):
                        continue
                    if (
                        share
                        or other.layout.source_slice
                        or None in (call, other_call)
                        or call is other_call
                    ):
                        return False
        return True

    def _is_held(self, source: SourceLayer) -> bool:
        """Whether slots hold it, with no share left over."""
        holders = self._holders.get(source.stored()[0], ())
        found = [match for slot in holders for match in self.chosen[slot].option]
        fused_slices = [
            match.layout for match in found if match.source.stored()[0] == source.stored()[0]
        ]
        if fused_slices and all(layout.source_slice for layout in fused_slices):
            return (
                sum(len(layout.source_slice or ()) for layout in fused_slices)
                >= fused_slices[0].features(source.shape())[0]
            )
        return bool(fused_slices)

    def pool(self, slot: Slot) -> Pool:
        """Returns the sources whose input is the one that the slot now gets."""
        if slot.io is None or slot.io.input is None:
            return {}
        given, found = self.value(slot.io.input), {}
        for source in self._preferred(slot, self.sources):
            taken = [
                c for s in self._holders.get(source.stored()[0], ()) for c in self.chosen[s].calls
            ]
            for call in sorted(self.recording.calls.get(source, ()), key=taken.__contains__):
                if call.input is None:
                    continue
                if activations.agreeing(given, call.input, self.tolerance) is not None:
                    found[source] = (call, 0)
                elif channels := activations.channels_moved(given, call.input, self.tolerance):
                    found[source] = (call, channels)
                if source in found:
                    break
        return found

    def _preferred(self, slot: Slot, sources: Iterable[SourceLayer]) -> list[SourceLayer]:
        def rank(source: SourceLayer) -> tuple[bool, bool]:
            return self._is_held(source), operator.ne(*self._names(slot, source))

        return sorted(sources, key=rank)

    def nearest_input(
        self, slot: Slot, calls: Sequence[LayerCall]
    ) -> tuple[float, HostArray | None, LayerCall]:
        """Returns the error, the input in our layout, and its call: the first, if none is near."""
        given = None if slot.io is None or slot.io.input is None else self.value(slot.io.input)
        found = [
            (*activations.nearest(given, call.input), call)
            if given and call.input
            else (math.inf, None, call)
            for call in calls
        ]
        return min(found, key=lambda item: min(item[0], activations.UNRELATED))

    def from_pool(self, slot: Slot, pool: Pool, *, unusual: bool = True) -> Iterator[Choice]:
        channels = {source: moved for source, (_, moved) in pool.items()}
        for option in options(slot, channels, unusual=unusual):
            choice = Choice(option, tuple(pool[match.source][0] for match in option))
            if self.is_free(choice):
                yield from self._completions(slot, choice)

    def has_siblings(self, slot: Slot) -> bool:
        """Whether its input is that of several sources, or shares of one, that could fill it."""
        found = options(slot, dict.fromkeys(self.pool(slot), 0), unusual=False)
        return len({claim(option) for option in itertools.islice(found, 8)}) > 1

    def by_shape(self, slot: Slot, *, unusual: bool = True) -> Iterator[Choice]:
        """Yields what fits, whatever its input was, in the order in which PyTorch used it."""
        if self.is_skipped(slot):
            return
        found = options(slot, dict.fromkeys(self._eligible(slot), 0), unusual=False, by_source=True)
        first = None
        for choice in filter(self.is_free, map(Choice, found)):
            first = first or choice
            yield from self._completions(slot, choice)
        if first is not None and unusual:
            near = {match.source: 0 for match in first.option}
            plain = set(options(slot, near, unusual=False))
            for choice in (Choice(other) for other in options(slot, near) if other not in plain):
                yield from self._completions(slot, choice) if self.is_free(choice) else ()
        if (leaves := len(slot.layer.leaves)) > 1:
            yield from (c for c in self._completions(slot, Choice(())) if len(c.option) == leaves)
        if slot.layer.main_leaf.purpose == "other":
            yield Choice(())

    def _eligible(self, slot: Slot) -> list[SourceLayer]:
        matching, layer = self.matching, slot.layer
        is_bare = len(layer.leaves) == 1 and layer.kind in ("bare", "norm")
        sources = [
            source
            for source in (self._singles if is_bare else self.sources)
            if not matching.rules.skips_tensor(name := source.stored()[0])
            if layer.main_leaf.purpose != "other" or name not in matching.tensors.parameters
        ]
        feeders = [c for s, c in self.chosen.items() if s.bit & slot.feeders and s.io]
        done = max((self.order(match.source) for c in feeders for match in c.option), default=-1)
        # What PyTorch used before this slot's input existed is unlikely to be the slot's.
        return self._preferred(slot, sorted(sources, key=lambda source: self.order(source) < done))

    def _completions(self, slot: Slot, choice: Choice) -> Iterator[Choice]:
        """Adds bare tensors for the leaves that the option leaves empty, such as a bias."""
        used = {match.source for match in choice.option}
        extras = []
        for single in slot.layer.as_bare_layers():
            if not any(single.main_leaf in match.parts for match in choice.option):
                bare = (s for s in self.sources if s.kind == "bare" and s not in used)
                found = (
                    match
                    for s in bare
                    if not self._is_held(s)
                    for match in layer_matches(s, single)
                )
                extras.append(list(itertools.islice(found, _MOST_BARE)))
        distinct = (
            added
            for added in itertools.product(*filter(None, extras))
            if len({match.source for match in added}) == len(added)
        )
        for added in itertools.chain([next(distinct, ())], distinct):
            yield dataclasses.replace(choice, option=choice.option + added)

    def outputs(self, slot: Slot, choice: Choice) -> tuple[Activation, Activation] | None:
        """Returns what the slot gives with this choice, and what it should."""
        calls = [call for call in choice.calls if call is not None]
        if slot.io is None or not calls:
            return None
        wanted = expected_output(choice.option[: len(calls)], [call.output for call in calls])
        self._fill(slot, choice.option)
        return None if wanted is None else (self.value(slot.io.output), wanted)

    def proven(self, slot: Slot, first: Option = (), *, unusual: bool = True) -> Iterator[Choice]:
        """Yields the choices with which the slot gives what its sources gave."""
        pool = self.pool(slot)
        choices: Iterable[Choice] = self.from_pool(slot, pool, unusual=unusual)
        first = first or self._habitual(slot, pool)
        if first and all(match.source in pool for match in first):
            earlier = Choice(first, tuple(pool[match.source][0] for match in first))
            others = (choice for choice in choices if choice.option != first)
            choices = itertools.chain(filter(self.is_free, [earlier]), others)
        found = False
        for choice in self._passing(slot, choices):
            found = True
            yield choice
        if not found:
            yield from self._passing(slot, self._despite_inputs(slot, pool))

    def _despite_inputs(self, slot: Slot, pool: Pool) -> Iterator[Choice]:
        """Yields likely choices whose inputs may rightly differ, as with patches or padding."""
        is_dense = slot.layer.config.operation == "linear"
        for choice in itertools.islice(self.by_shape(slot, unusual=False), 3):
            source = choice.option[0].source if len(choice.option) == 1 else None
            if source and source not in pool and not (is_dense and len(source.shape()) == 2):
                for call in self.recording.calls.get(source, [])[:2]:
                    yield Choice(choice.option, (call,))

    def _passing(self, slot: Slot, choices: Iterable[Choice]) -> Iterator[Choice]:
        for choice in choices:
            outputs = self.outputs(slot, choice)
            if outputs and (output := activations.agreeing(*outputs, self.tolerance)) is not None:
                yield dataclasses.replace(choice, output=output)
