"""What matching has found, and how that becomes a plan and a report."""

import dataclasses
import math
from collections.abc import Hashable

import numpy as np

from jaxckpt._errors import some
from jaxckpt._tree.nodes import type_name
from jaxckpt.convert import _constants
from jaxckpt.convert._layers.layout import Link
from jaxckpt.convert._layers.links import refusal
from jaxckpt.convert._layers.source import SourceLayer, folded_weights
from jaxckpt.convert._layers.target import TargetLayer
from jaxckpt.convert._plan import Part, Plan, Recipe, Spec
from jaxckpt.convert._report import Report
from jaxckpt.convert._rules import Rules
from jaxckpt.convert._source import Tensors
from jaxckpt.convert._target import Leaf, Target
from jaxckpt.convert._views import shape_after, simplified

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@dataclasses.dataclass
class Matching:
    """Attributes:
    misfits: Layers that belong together, but whose shapes or kinds do not fit.
    constants: Tensors that are no weights: what each is, and how to make it again.
    advice: What might settle the leftovers.
    """

    tensors: Tensors
    target: Target
    rules: Rules
    links: list[Link] = dataclasses.field(default_factory=list)
    misfits: dict[TargetLayer, SourceLayer] = dataclasses.field(default_factory=dict)
    constants: dict[str, tuple[str, dict[str, object]]] = dataclasses.field(default_factory=dict)
    assumptions: list[str] = dataclasses.field(default_factory=list)
    advice: list[str] = dataclasses.field(default_factory=list)

    def skips_leaf(self, leaf: Leaf) -> bool:
        return self.rules.skips_any(leaf.name, "/".join(leaf.parts))

    def skips_tensor(self, name: str) -> bool:
        return bool(self.rules.skips) and self.rules.skips_any(name, self.rules.renamed(name))

    def leaves(self) -> list[Leaf]:
        return [leaf for leaf in self.target.leaves.values() if leaf.purpose != "random"]

    def weight_names(self) -> list[str]:
        """Returns the tensors to match. Masks and counters take part only if a leaf is so named."""
        named = {leaf.parts[-1] for leaf in self.leaves() if leaf.purpose == "other" and leaf.parts}
        for name in self.tensors.nodes:
            if name.rpartition(".")[2] not in named:
                if found := _constants.recognise(self.tensors, name):
                    self.constants[name] = found
        return [name for name in self.tensors.nodes if name not in self.constants]

    def settle(self) -> tuple[Plan, Report]:
        outcome = _Outcome(self, folded_weights(self.tensors))
        plan = outcome.plan()
        return plan, outcome.report(plan)


@dataclasses.dataclass
class _Outcome:
    """Attributes:
    dropped: Leaves and tensors that `skip` names, and those that they were matched with.
    """

    matching: Matching
    folded: dict[str, tuple[str, str]]
    dropped: set[str] = dataclasses.field(default_factory=set)

    def plan(self) -> Plan:
        matching, tensors = self.matching, self.matching.tensors
        recipes = self._recipes()
        kept = [link for link in matching.links if link.target.first.name in recipes]
        names = {tensor for recipe in recipes.values() for tensor in recipe.tensors()}
        plan = Plan(
            matching.target.form,
            recipes,
            {name: Spec(node.shape, node.dtype) for name, node in tensors.nodes.items()},
            {name: halves for name, halves in self.folded.items() if name in names},
            tuple(part for link in kept for part in link.zeros),
            tuple(leaf.name for leaf in matching.leaves() if leaf.name not in recipes),
            ordered=tensors.is_ordered(),
        )
        ties = self._ties(plan)
        specs = {
            name: dataclasses.replace(
                spec,
                torch_name=own if (own := tensors.torch_names.get(name)) != name else None,
                tied_to=ties.get(name),
                constant=matching.constants[name][1] if name in matching.constants else None,
            )
            for name, spec in plan.tensors.items()
        }
        return dataclasses.replace(plan, tensors=specs, parameters=self._parameters())

    def _recipes(self) -> dict[str, Recipe]:
        matching = self.matching
        parts: dict[str, list[Part]] = {}
        for link in matching.links:
            for leaf, found in link.parts.items():
                parts.setdefault(leaf.name, []).extend(
                    dataclasses.replace(part, into=simplified([*leaf.into, *part.into]))
                    for part in found
                )
        for target, source in matching.misfits.items():
            self._drop_if_skipped([*target.leaves.values()], source.stored())
        recipes = {}
        for leaf in matching.leaves():
            own = tuple(parts.get(leaf.name, ()))
            recipe = Recipe(
                leaf.path, leaf.shape, leaf.node.dtype, leaf.purpose == "parameter", own
            )
            stored = [half for name in recipe.tensors() for half in self.folded.get(name, (name,))]
            sizes = [math.prod(shape_after(leaf.shape, p.into)) for p in own if p.mode != "add"]
            is_whole = own and sum(sizes) == math.prod(leaf.shape)
            if not self._drop_if_skipped([leaf], stored) and is_whole:
                recipes[leaf.name] = recipe
        return recipes

    def _drop_if_skipped(self, leaves: list[Leaf], tensors: list[str]) -> bool:
        matching = self.matching
        skipped = any(map(matching.skips_leaf, leaves)) or any(map(matching.skips_tensor, tensors))
        if skipped:
            self.dropped |= {*(leaf.name for leaf in leaves), *tensors}
        return skipped

    def _ties(self, plan: Plan) -> dict[str, str]:
        """Returns, for each further name of a used tensor, the first."""
        tensors, used = self.matching.tensors, plan.used()
        firsts: dict[Hashable, str] = {}
        for name in tensors.nodes:
            if name in used:
                firsts.setdefault(tensors.identity(name), name)
        ties = {
            n: first for n in tensors.nodes if (first := firsts.get(tensors.identity(n), n)) != n
        }
        # safetensors cannot share memory, so a tied head is often saved as a copy of its table.
        tables = [
            name
            for link in self.matching.links
            if link.target.kind == "embedding" and (name := link.source.stored()[0]) in used
        ]
        for name, node in tensors.nodes.items():
            if name not in used and name not in ties and not tensors.parameters:
                for table in (t for t in tables if tensors.nodes[t].shape == node.shape):
                    if np.array_equal(tensors.read(name), tensors.read(table)):
                        ties[name] = table
        return ties

    def _parameters(self) -> tuple[str, ...]:
        tensors = self.matching.tensors
        if tensors.module is not None:
            return tuple(tensors.parameters)
        firsts: dict[Hashable, str] = {}
        for name in tensors.nodes:
            if name not in self.matching.constants and not name.endswith(_STATISTICS):
                firsts.setdefault(tensors.identity(name), name)
        return tuple(firsts.values())

    def report(self, plan: Plan) -> Report:
        matching, report = self.matching, Report(assumptions=[*self.matching.assumptions])

        def add(outcome: list[str], path: str, remark: str) -> None:
            outcome.append(path)
            report.remarks[path] = remark

        misfits = {
            leaf.name: _misfit(source, target)
            for target, source in matching.misfits.items()
            for leaf in target.leaves.values()
        }
        for leaf in matching.leaves():
            kind = type_name(leaf.node)
            if leaf.name in plan.recipes:
                tensors = plan.recipes[leaf.name].tensors()
                add(
                    report.loaded,
                    leaf.name,
                    f"from {some(tensors, 3)}" if tensors else "a constant",
                )
            elif leaf.name in self.dropped or (
                leaf.purpose == "other" and leaf.name not in misfits
            ):
                add(report.skipped, leaf.name, f"{kind} keeps its value")
            elif leaf.name in misfits:
                add(report.mismatched, leaf.name, misfits[leaf.name])
            else:
                add(report.missing, leaf.name, f"{kind} has no tensor")
        used = plan.used()
        explained = {name for source in matching.misfits.values() for name in source.stored()}
        for name, spec in plan.tensors.items():
            path, kind = name.replace(".", "/"), type_name(matching.tensors.nodes[name])
            if (
                used.get(name, 0) >= 1
                or (spec.tied_to and name not in used)
                or path in report.remarks
            ):
                continue
            if name in matching.constants:
                add(report.skipped, path, f"{kind} is {matching.constants[name][0]}")
            elif name in self.dropped or matching.skips_tensor(name):
                add(report.skipped, path, kind)
            elif name not in explained:
                some_of = "is only partly used" if name in used else "has no leaf"
                add(report.unexpected, path, f"{name}, {kind}, {some_of}")
        if narrowed := [
            name
            for name, recipe in plan.recipes.items()
            for tensor in recipe.tensors()[:1]
            if matching.tensors.nodes[plan.stored(tensor)[-1]].stored_dtype.itemsize
            > matching.target.leaves[name].node.stored_dtype.itemsize
        ]:
            report.assumptions.append(f"The target's narrower dtypes are meant: {some(narrowed)}.")
        return report


def _misfit(source: SourceLayer, target: TargetLayer) -> str:
    if reason := refusal(source, target):
        return f"{source.origin or 'the source'} is {reason}"
    return f"{source.origin or 'the source'} is {source.summary()}, wanted {target.summary()}"
