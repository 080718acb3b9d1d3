"""Matches a module by running it, and judges the result."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxckpt._errors import count, some
from jaxckpt.convert import _constants
from jaxckpt.convert._flax_model import NEEDS_VALUES, Call, calling_flax, run_flax
from jaxckpt.convert._layers.layout import Link
from jaxckpt.convert._layers.source import source_layers
from jaxckpt.convert._layers.target import target_layers
from jaxckpt.convert._matching import Matching
from jaxckpt.convert._names.match import match_by_name
from jaxckpt.convert._proof import diagnosis
from jaxckpt.convert._proof.board import Board
from jaxckpt.convert._proof.outputs import compare_outputs, named_arrays, tolerance_for
from jaxckpt.convert._proof.search import Search
from jaxckpt.convert._proof.slots import arrange, tappable
from jaxckpt.convert._proof.torch_run import Recording, record
from jaxckpt.convert._proof.tracing import trace
from jaxckpt.convert._report import Report

# Each layer starts from PyTorch's own input, so its error is only part of the whole model's.
_LAYER_SHARE = 0.25
# Under this share of the tolerance, a known difference is reported instead of refused.
_NEGLIGIBLE = 0.1


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Attributes:
    error: That of the outputs, if they could be compared.
    refusal: Why the conversion is wrong, if it is.
    doubt: What the caller should know even though it is not.
    """

    error: float | None
    refusal: str | None = None
    doubt: str | None = None


@dataclasses.dataclass
class Proof:
    """Attributes:
    search: None if the Flax model cannot be traced, so that only its outputs are seen.
    is_strict: Whether any error over the tolerance, and no other, is refused.
    """

    matching: Matching
    call: Call
    recording: Recording
    search: Search | None
    tolerance: float
    is_strict: bool

    def agreement(self) -> dict[Link, bool]:
        """Returns, for each link whose layer was compared, whether it gave PyTorch's output."""
        if self.search is None:
            return {}
        faulty = {fault.slot for fault in self.search.faults if fault.is_own}
        return {
            link: slot not in faulty
            for slot, choice in self.search.board.chosen.items()
            for link in choice.option
            if choice.calls or slot in self.search.confirmed
        }

    def judge(self, values: Mapping[str, Any], report: Report, differing: list[str]) -> Verdict:
        """Runs the converted model as its user would, and compares the outputs.

        Args:
            differing: The differences in attributes that can change the outputs.
        """
        target, search = self.matching.target, self.search
        kept = target.concrete_values(target.leaves.keys() - values.keys())
        with calling_flax():
            outputs = dict(named_arrays(run_flax(target, {**kept, **values}, self.call)))
        comparison = compare_outputs(outputs, self.recording.outputs)
        error, faults = comparison.error, search.faults if search else []
        explained = [diagnosis.explain(search, fault) for fault in faults] if search else []
        limit = self.tolerance * (
            _NEGLIGIBLE if (faults or differing) and not self.is_strict else 1
        )
        agrees = error is not None and error <= limit
        is_partial = any(target.leaves[name].purpose in ("parameter", "statistic") for name in kept)
        if comparison.unpaired and error is not None:
            report.assumptions.append(
                f"These outputs have no match in PyTorch: {some(comparison.unpaired)}."
            )
        doubt = self._list_unverified(report, agrees and comparison.is_whole)
        if agrees and (comparison.is_whole or not faults):
            report.differences += [
                f"{where} The outputs agree all the same." for where, _ in explained
            ]
            return Verdict(error, doubt=doubt)
        if is_partial and search is not None and not faults:
            report.assumptions.append(
                "Some leaves were not loaded, so only single layers were compared."
            )
            return Verdict(None, doubt=doubt)
        return Verdict(error, self._refusal(outputs, error, explained, differing))

    def _refusal(
        self,
        outputs: Mapping[str, Any],
        error: float | None,
        explained: list[tuple[str, str]],
        differing: list[str],
    ) -> str:
        if error is None:
            ours = [str(list(array.shape)) for array in outputs.values()]
            theirs = [str(list(value.array.shape)) for value in self.recording.outputs.values()]
            lines = [
                f"The outputs differ in shape: {some(ours)} in Flax, {some(theirs)} in PyTorch."
            ]
        else:
            lines = [
                f"The Flax model is not the PyTorch one. The relative error of the outputs is {error:.2g}."
            ]
        if explained:
            (where, cause), *later = explained
            lines += [f"First difference: {where}", f"Likely cause: {cause}"]
            if later:
                lines.append(
                    f"Given PyTorch's values, {count(len(later), 'later place')} would differ too:"
                )
                lines += [
                    f"  {where} Likely cause: {cause.splitlines()[0]}" for where, cause in later[:3]
                ]
        elif differing:
            lines.append(f"Likely cause: {differing[0]}")
        elif self.search is None:
            lines.append(
                "The Flax model cannot be traced, so its layers were matched by name and not compared."
            )
        else:
            lines.append(
                "Each layer agrees when it is given PyTorch's input, so rounding errors may be "
                f"growing through the model. If so, pass a tolerance= above {self.tolerance:g}."
            )
        return "\n".join([*lines, "The attempt is this error's .conversion."])

    def _list_unverified(self, report: Report, agrees: bool) -> str | None:
        """Fills in `report.unverified`, and returns a warning if the sample is to blame."""
        search = self.search
        if search is None:
            ran = {
                name
                for link in self.matching.links
                if link.source.stored()[0] in self.recording.order
                for name in (leaf.name for leaf in link.parts)
            }
            reasons = {name: "the sample never ran it" for name in report.loaded if name not in ran}
        else:
            reasons = dict.fromkeys(report.loaded, "the sample never ran it")
            doubts = {}
            for slot in search.slots.ordered:
                is_proven = (
                    slot not in search.guessed
                    or slot in search.confirmed
                    or (agrees and slot.bit & search.slots.ancestors)
                )
                for leaf in slot.layer.leaves.values():
                    reasons.pop(leaf.name, None)
                    if slot in search.interchangeable:
                        doubts[leaf.name] = "the sample cannot tell it from a sibling"
                    elif not is_proven:
                        doubts[leaf.name] = "no output that agrees depends on it"
            reasons |= doubts
        report.unverified = [name for name in report.loaded if name in reasons]
        report.remarks |= {
            name: f"{report.remarks[name]}; {reasons[name]}" for name in report.unverified
        }
        if search is None or not search.interchangeable:
            return None
        names = [slot.layer.name for slot in search.slots.ordered if slot in search.interchangeable]
        return (
            f"The sample cannot tell {some(names)} apart, so they were filled in the order in which "
            "they run. Use a random sample, with more than one token."
        )


def match_by_running(
    matching: Matching, call: Call, torch_call: Call, tolerance: float | None
) -> Proof:
    """Adds to `matching` what a run of both models shows, and matches the rest by name."""
    tensors, target, names = matching.tensors, matching.target, matching.weight_names()
    sources = source_layers(tensors, names, matching.rules)
    recording = record(tensors, sources, torch_call)
    cells = any(source.kind == "recurrent" for source in sources)
    leaves, dtypes = matching.leaves(), {tensors.nodes[name].dtype for name in tensors.parameters}
    places = tappable(target_layers(leaves, target.facts, cells=cells))
    fixed = target.own_values(target.leaves.keys() - {leaf.name for leaf in leaves})
    with calling_flax():
        try:
            graph = trace(target, call, places, fixed)
        except NEEDS_VALUES:
            graph = None
    dtypes |= recording.dtypes | {leaf.node.dtype for leaf in leaves}
    dtypes |= {str(getattr(kind, "dtype", "")) for kind in graph.types} if graph else set()
    allowed = tolerance_for(dtypes, recording.on_accelerator) if tolerance is None else tolerance
    search = None
    if graph is not None:
        board = Board(matching, sources, recording, graph, allowed * _LAYER_SHARE)
        search = Search(
            board, arrange(graph, target_layers(graph.leaves, target.facts, cells=cells))
        )
        with calling_flax():
            search.run()
        matching.links += [link for choice in board.chosen.values() for link in choice.option]
        used = {
            name
            for link in matching.links
            for parts in link.parts.values()
            for part in parts
            for name in (link.source.stored() if link.source.gain else [part.tensor])
            if name
        }
        filled = {leaf for link in matching.links for leaf in link.parts}
        touched = {leaf.name for leaf in filled}
        spent = {tensors.identity(name) for name in used}
        names = [name for name in names if tensors.identity(name) not in spent]
        leaves = [leaf for leaf in leaves if leaf.name not in touched] + [
            leaf for leaf in graph.leaves if leaf.name in touched and leaf not in filled
        ]
    match_by_name(matching, names, leaves)
    _set_buffers_aside(matching, names)
    return Proof(matching, call, recording, search, allowed, tolerance is not None)


def _set_buffers_aside(matching: Matching, names: list[str]) -> None:
    """A buffer that nothing took is a table that the Flax model computes, if the outputs agree."""
    tensors = matching.tensors
    taken = {name for link in matching.links for name in link.source.stored()}
    trained = {tensors.identity(name) for name in tensors.parameters}
    for name in names:
        if name not in taken and tensors.identity(name) not in trained and "running_" not in name:
            matching.constants[name] = ("a buffer", _constants.by_value(tensors.read(name)))
