"""A traced computation as a flat list of operations, evaluated on demand."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from jaxckpt._models.model import Place, Shape
from jaxckpt._models.weights import WeightLeaf


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """One primitive, from values to values.

    Attributes:
        within: The outermost named JAX function that it is part of, such as `relu`.
    """

    name: str
    run: Callable[..., Sequence[Any]]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    params: dict[str, Any]
    within: str = ""


@dataclasses.dataclass(frozen=True)
class ModuleIO:
    """The values that enter and leave a module, in one turn of the scans around it."""

    turn: tuple[int, ...]
    input: int | None
    output: int


@dataclasses.dataclass
class Graph:
    """Values are numbers. One that is pinned stands in for whatever would compute it.

    Attributes:
        inputs: The values that are the sample.
        leaves: The value of each leaf, or of each slice of one that a scan runs over.
    """

    ops: list[Op] = dataclasses.field(default_factory=list)
    types: list[Any] = dataclasses.field(default_factory=list)
    producer: dict[int, int] = dataclasses.field(default_factory=dict)
    consumers: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    inputs: list[int] = dataclasses.field(default_factory=list)
    leaves: dict[WeightLeaf, int] = dataclasses.field(default_factory=dict)
    module_ios: dict[Place, list[ModuleIO]] = dataclasses.field(default_factory=dict)
    outputs: dict[str, int] = dataclasses.field(default_factory=dict)
    _pins: dict[int, Callable[[], Any]] = dataclasses.field(default_factory=dict)
    _cache: dict[int, Any] = dataclasses.field(default_factory=dict)
    _furthest: int = -1

    def new_value(self, abstract: Any) -> int:
        self.types.append(abstract)
        return len(self.types) - 1

    def add(self, op: Op) -> None:
        for value in op.inputs:
            self.consumers.setdefault(value, []).append(len(self.ops))
        self.producer.update(dict.fromkeys(op.outputs, len(self.ops)))
        self.ops.append(op)

    def shape(self, value: int) -> Shape:
        return tuple(self.types[value].shape)

    def dtypes(self) -> set[str]:
        return {str(dtype) for dtype in {getattr(kind, "dtype", None) for kind in self.types}}

    def pin(self, value: int, make: Callable[[], Any] | None) -> None:
        """Fixes a value, or with None frees it, and forgets all that was computed from it."""
        if make is not None:
            self._pins[value] = make
        elif self._pins.pop(value, None) is None:
            return
        stale, seen = [value], set()
        while stale:
            self._cache.pop(value := stale.pop(), None)
            for index in self.consumers.get(value, ()):
                if index <= self._furthest and index not in seen:
                    seen.add(index)
                    stale += [out for out in self.ops[index].outputs if out not in self._pins]

    def is_pinned(self, value: int) -> bool:
        return value in self._pins

    def get(self, wanted: int) -> Any:
        needed, pending = set(), [wanted]
        while pending:
            if (value := pending.pop()) in self._cache:
                continue
            if value in self._pins:
                self._cache[value] = self._pins[value]()
            elif (index := self.producer[value]) not in needed:
                needed.add(index)
                pending += self.ops[index].inputs
        self._furthest = max([self._furthest, *needed])
        with jax.default_matmul_precision("highest"):
            for op in (self.ops[index] for index in sorted(needed)):
                results = op.run(*(self._cache[value] for value in op.inputs))
                pairs = zip(op.outputs, results, strict=True)
                self._cache.update(pair for pair in pairs if pair[0] not in self._pins)
        return self._cache[wanted]

    def release(self, position: int) -> None:
        """Frees the values that no operation from `position` on reads."""
        for value in [v for v in self._cache if self.consumers.get(v, [-1])[-1] < position]:
            del self._cache[value]

    def upstream(self, values: Iterable[int], stop: Callable[[int], bool]) -> list[Op]:
        """Returns the operations that lead to `values`, back as far as those that `stop` picks."""
        found, pending = set(), list(values)
        while pending:
            value = pending.pop()
            if not stop(value) and value in self.producer and self.producer[value] not in found:
                found.add(self.producer[value])
                pending += self.ops[self.producer[value]].inputs
        return [self.ops[index] for index in sorted(found)]

    def downstream(self, value: int, most: int) -> list[Op]:
        """Returns the nearest operations that follow from `value`."""
        found: dict[int, Op] = {}
        values = [value]
        for value in values:
            for index in self.consumers.get(value, ()):
                if index not in found and len(found) < most:
                    found[index] = self.ops[index]
                    values += self.ops[index].outputs
        return list(found.values())


def order_of_use(graph: Graph, groups: Mapping[str, list[int]]) -> list[str]:
    """Returns the groups of values that meet the sample, in the order in which they first do."""
    live = input_dependent_values(graph)
    firsts = {name: first_use(graph, list(values), live) for name, values in groups.items()}
    used = {name: first for name, first in firsts.items() if first is not None}
    return sorted(used, key=used.__getitem__)


def input_dependent_values(graph: Graph) -> set[int]:
    """Returns the values that depend on the sample."""
    live = set(graph.inputs)
    for op in graph.ops:
        if not live.isdisjoint(op.inputs):
            live.update(op.outputs)
    return live


def first_use(graph: Graph, values: list[int], live: set[int]) -> int | None:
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
