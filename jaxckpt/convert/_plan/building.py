"""Turns a matching into a plan and a report."""

import dataclasses
import math
from collections.abc import Hashable, Mapping

import numpy as np

from jaxckpt._errors import some
from jaxckpt._loading.report import Report, add_path, leftovers_message, note_narrowed, path_of
from jaxckpt._models.weights import WeightLeaf
from jaxckpt._tree.nodes import type_name
from jaxckpt.convert._layers.attributes import differences
from jaxckpt.convert._layers.layout import LayerMatch
from jaxckpt.convert._layers.matches import refusal
from jaxckpt.convert._layers.matching import Matching
from jaxckpt.convert._layers.source import SourceLayer
from jaxckpt.convert._layers.target import TargetLayer
from jaxckpt.convert._plan.plan import Plan, Recipe, TensorSpec
from jaxckpt.convert._transforms.parts import Part
from jaxckpt.convert._transforms.views import Transform, shape_after, simplified
from jaxckpt.convert._transforms.weight_norm import folded_weights

_STATISTICS = ("running_mean", "running_var")


class Outcome:
    """A plan for the leaves that are filled whole, and a report on everything.

    Attributes:
        differing: The report's differences in attributes that can change the outputs.
    """

    def __init__(self, matching: Matching, agreement: Mapping[LayerMatch, bool]) -> None:
        """`agreement` says, of the layers that were run, which gave PyTorch's output."""
        self._matching, self._tensors = matching, matching.tensors
        self._folded = folded_weights(matching.tensors.nodes)
        # What `skip` names, and whatever that was matched with.
        self._skipped_leaves: set[str] = set()
        self._skipped_tensors: set[str] = set()
        self.plan = self._plan(self._recipes())
        self.report = Report(assumptions=[*matching.assumptions])
        self._report_leaves()
        self._report_tensors()
        self.differing = self._report_differences(agreement)

    def _recipes(self) -> dict[str, Recipe]:
        parts: dict[str, list[Part]] = {}
        for match in self._matching.matches:
            for leaf, found in match.parts.items():
                parts.setdefault(leaf.name, []).extend(
                    dataclasses.replace(part, into=simplified([*_slice_of(leaf), *part.into]))
                    for part in found
                )
        for target, source in self._matching.misfits.items():
            self._skip_together([*target.leaves.values()], source.stored())
        recipes = {}
        for leaf in self._matching.leaves():
            own, trainable = tuple(parts.get(leaf.name, ())), leaf.purpose == "parameter"
            recipe = Recipe(leaf.path, leaf.shape, leaf.node.dtype, trainable, own)
            stored = [half for name in recipe.tensors() for half in self._folded.get(name, [name])]
            sizes = [math.prod(shape_after(leaf.shape, p.into)) for p in own if p.mode != "add"]
            is_whole = own and sum(sizes) == math.prod(leaf.shape)
            if not self._skip_together([leaf], stored) and is_whole:
                recipes[leaf.name] = recipe
        return recipes

    def _skip_together(self, leaves: list[WeightLeaf], tensors: list[str]) -> bool:
        rules = self._matching.rules
        skipped = any(map(rules.skips_leaf, leaves)) or any(map(rules.skips_tensor, tensors))
        if skipped:
            self._skipped_leaves.update(leaf.name for leaf in leaves)
            self._skipped_tensors.update(tensors)
        return skipped

    def _plan(self, recipes: dict[str, Recipe]) -> Plan:
        matching, tensors = self._matching, self._tensors
        matches = [match for match in matching.matches if match.target.first.name in recipes]
        names = {tensor for recipe in recipes.values() for tensor in recipe.tensors()}
        plan = Plan(
            form=matching.target.form,
            recipes=recipes,
            tensors={
                name: TensorSpec(node.shape, node.dtype) for name, node in tensors.nodes.items()
            },
            folded={name: halves for name, halves in self._folded.items() if name in names},
            zeros=tuple(part for match in matches for part in match.zeros),
            kept=tuple(leaf.name for leaf in matching.leaves() if leaf.name not in recipes),
            parameters=self._parameters(),
            ordered=tensors.is_ordered(),
        )
        ties = self._ties(plan.used())
        specs = {
            name: dataclasses.replace(
                spec,
                torch_name=own if (own := tensors.torch_names.get(name)) != name else None,
                tied_to=ties.get(name),
                constant=matching.constants[name][1] if name in matching.constants else None,
            )
            for name, spec in plan.tensors.items()
        }
        return dataclasses.replace(plan, tensors=specs)

    def _firsts(self, names: list[str]) -> dict[Hashable, str]:
        """Returns the first name of each tensor."""
        firsts: dict[Hashable, str] = {}
        for name in names:
            firsts.setdefault(self._tensors.identity(name), name)
        return firsts

    def _ties(self, used: Mapping[str, float]) -> dict[str, str]:
        """Returns, for each further name of a used tensor, the first."""
        tensors = self._tensors
        firsts = self._firsts([name for name in tensors.nodes if name in used])
        ties = {name: firsts.get(tensors.identity(name), name) for name in tensors.nodes}
        # safetensors cannot share memory, so a tied head is often saved as a copy of its table.
        matches = self._matching.matches if tensors.module is None else []
        tables = [match.source.stored()[0] for match in matches if match.target.kind == "embedding"]
        for table in filter(used.__contains__, tables):
            for name, node in tensors.nodes.items():
                is_alike = ties[name] not in used and node.shape == tensors.nodes[table].shape
                if is_alike and np.array_equal(tensors.read(name), tensors.read(table)):
                    ties[name] = table
        return {name: first for name, first in ties.items() if first != name}

    def _parameters(self) -> tuple[str, ...]:
        if self._tensors.module is not None:
            return tuple(self._tensors.parameters)
        names = [name for name in self._tensors.nodes if name not in self._matching.constants]
        return tuple(self._firsts([n for n in names if not n.endswith(_STATISTICS)]).values())

    def _report_leaves(self) -> None:
        report, plan, narrowed = self.report, self.plan, []
        misfits = {
            leaf.name: _misfit(source, target)
            for target, source in self._matching.misfits.items()
            for leaf in target.leaves.values()
        }
        for leaf in self._matching.leaves():
            name, kind = leaf.name, type_name(leaf.node)
            if name in plan.recipes:
                tensors = plan.recipes[name].tensors()
                add_path(report, "loaded", name, f"from {some(tensors, 3) or 'a constant'}")
                nodes = [self._tensors.nodes[plan.stored(tensor)[-1]] for tensor in tensors]
                if any(n.stored_dtype.itemsize > leaf.node.stored_dtype.itemsize for n in nodes):
                    narrowed.append(name)
            elif name in self._skipped_leaves or (leaf.purpose == "other" and name not in misfits):
                add_path(report, "skipped", name, f"{kind} keeps its value")
            elif name in misfits:
                add_path(report, "mismatched", name, misfits[name])
            else:
                add_path(report, "missing", name, f"{kind} has no tensor")
        note_narrowed(report, narrowed)

    def _report_tensors(self) -> None:
        matching, used = self._matching, self.plan.used()
        misfits = {name for source in matching.misfits.values() for name in source.stored()}
        for name, spec in self.plan.tensors.items():
            path, kind = path_of(name), type_name(self._tensors.nodes[name])
            if used.get(name, 0) >= 1 or (spec.tied_to and name not in used):
                continue
            if name in matching.constants:
                add_path(self.report, "skipped", path, f"{kind} is {matching.constants[name][0]}")
            elif name in self._skipped_tensors or matching.rules.skips_tensor(name):
                add_path(self.report, "skipped", path, kind)
            elif name not in misfits:
                problem = "is only partly used" if name in used else "has no leaf"
                add_path(self.report, "unexpected", path, f"{name}, {kind}, {problem}")

    def _report_differences(self, agreement: Mapping[LayerMatch, bool]) -> list[str]:
        layers: dict[tuple[str, bool], dict[str, None]] = {}
        for match in self._matching.matches:
            for found in differences(match, agreement.get(match)):
                around = "/".join(match.target.place[:-1]) if found.attribute == "num_heads" else ""
                names = layers.setdefault((found.text, found.in_training), {})
                names[around or match.target.name] = None
        texts = {key: f"In {some([*names], 3)}, {key[0]}" for key, names in layers.items()}
        self.report.differences += texts.values()
        return [text for (_, in_training), text in texts.items() if not in_training]

    def complaint(self, strict: bool) -> str | None:
        """Returns the error for what is left over, if that is one."""
        return leftovers_message(self.report, self._tensors.label, strict, self._matching.advice)


def _misfit(source: SourceLayer, target: TargetLayer) -> str:
    reason = refusal(source, target) or f"{source.summary()}, wanted {target.summary()}"
    return f"{source.origin or 'the source'} is {reason}"


def _slice_of(leaf: WeightLeaf) -> list[Transform]:
    """Returns the steps that pick one layer's slice from the array that stacks the layers."""
    steps: list[Transform] = []
    shape = leaf.node.shape
    for axis, index in zip(leaf.axes, leaf.index, strict=True):
        shape = shape[:axis] + shape[axis + 1 :]
        steps += [("slice", (axis, index, index + 1)), ("reshape", shape)]
    return steps
