"""Writes the report of a conversion."""

import dataclasses
from collections.abc import Iterable, Mapping

from jaxckpt._errors import some
from jaxckpt._loading.report import Report, add_path, note_narrowed, path_of
from jaxckpt._loading.rules import NameRules
from jaxckpt._models.weights import WeightLeaf
from jaxckpt._tree.nodes import type_name
from jaxckpt.convert._layers.attributes import AttributeMismatch, attribute_mismatches
from jaxckpt.convert._layers.kinds import refusal
from jaxckpt.convert._layers.layer_kind import LayerMatch
from jaxckpt.convert._layers.matching import Matching
from jaxckpt.convert._plan.plan import Plan


@dataclasses.dataclass
class SkippedNames:
    """The leaves and tensors that `skip` names, with everything that they were matched with."""

    rules: NameRules
    leaves: set[str] = dataclasses.field(default_factory=set)
    tensors: set[str] = dataclasses.field(default_factory=set)

    def add_if_named(self, leaves: list[WeightLeaf], tensors: list[str]) -> bool:
        """Skips all of these if `skip` names any one of them, and returns whether it does."""
        rules = self.rules
        is_named = any(map(rules.skips_leaf, leaves)) or any(map(rules.skips_tensor, tensors))
        if is_named:
            self.leaves.update(leaf.name for leaf in leaves)
            self.tensors.update(tensors)
        return is_named


def build_report(matching: Matching, plan: Plan, skipped: SkippedNames) -> Report:
    report = Report(assumptions=[*matching.assumptions])
    _add_leaves(report, matching, plan, skipped)
    _add_unused_tensors(report, matching, plan, skipped)
    return report


def _add_leaves(report: Report, matching: Matching, plan: Plan, skipped: SkippedNames) -> None:
    mismatched = {}
    for target, source in matching.mismatched.items():
        reason = refusal(source, target) or f"{source.summary()}, wanted {target.summary()}"
        for leaf in target.leaves.values():
            mismatched[leaf.name] = f"{source.torch_name or 'the source'} is {reason}"
    narrowed = []
    for leaf in matching.leaves():
        name, description = leaf.name, type_name(leaf.node)
        if name in plan.recipes:
            tensors = plan.recipes[name].tensors()
            add_path(report, "loaded", name, f"from {some(tensors, 3) or 'a constant'}")
            nodes = [matching.tensors.node(tensor) for tensor in tensors]
            if any(n.stored_dtype.itemsize > leaf.node.stored_dtype.itemsize for n in nodes):
                narrowed.append(name)
        elif name in skipped.leaves or (leaf.purpose == "other" and name not in mismatched):
            add_path(report, "skipped", name, f"{description} keeps its value")
        elif name in mismatched:
            add_path(report, "mismatched", name, mismatched[name])
        else:
            add_path(report, "missing", name, f"{description} has no tensor")
    note_narrowed(report, narrowed)


def _add_unused_tensors(
    report: Report, matching: Matching, plan: Plan, skipped: SkippedNames
) -> None:
    used = plan.used()
    mismatched = {name for source in matching.mismatched.values() for name in source.stored()}
    for name, spec in plan.tensors.items():
        if used.get(name, 0) >= 1 or (spec.tied_to and name not in used):
            continue
        path, description = path_of(name), type_name(matching.tensors.nodes[name])
        if name in matching.constants:
            remark = f"{description} is {matching.constants[name].description}"
            add_path(report, "skipped", path, remark)
        elif name in skipped.tensors or matching.rules.skips_tensor(name):
            add_path(report, "skipped", path, description)
        elif name not in mismatched:
            problem = "is only partly used" if name in used else "has no leaf"
            add_path(report, "unexpected", path, f"{name}, {description}, {problem}")


def add_differences(
    report: Report, matches: Iterable[LayerMatch], agreement: Mapping[LayerMatch, bool]
) -> list[str]:
    """Reports the settings that differ between matched layers.

    Args:
        agreement: For each layer that was run, whether it gave PyTorch's output.

    Returns:
        The sentences on those settings that can change the outputs in evaluation mode.
    """
    layers: dict[AttributeMismatch, dict[str, None]] = {}
    for match in matches:
        for found in attribute_mismatches(match, agreement.get(match)):
            # The head count is a setting of the attention module around the projection.
            parent = "/".join(match.target.place[:-1]) if found.attribute == "num_heads" else ""
            layers.setdefault(found, {})[parent or match.target.name] = None
    texts = {found: f"In {some([*names], 3)}, {found.text}" for found, names in layers.items()}
    report.differences += texts.values()
    return [text for found, text in texts.items() if not found.only_in_training]
