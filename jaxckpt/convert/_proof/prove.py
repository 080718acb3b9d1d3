"""Matches a module by running it and the Flax model."""

import dataclasses

from jaxckpt.convert import _constants
from jaxckpt.convert._flax_model import NEEDS_VALUES, Call, calling_flax
from jaxckpt.convert._layers.layout import Link
from jaxckpt.convert._layers.target import target_layers
from jaxckpt.convert._matching import Matching
from jaxckpt.convert._names.match import match_by_name
from jaxckpt.convert._proof.board import Board
from jaxckpt.convert._proof.graph import Graph
from jaxckpt.convert._proof.outputs import tolerance_for
from jaxckpt.convert._proof.search import Search
from jaxckpt.convert._proof.slots import arrange, tappable
from jaxckpt.convert._proof.torch_run import Recording, record
from jaxckpt.convert._proof.tracing import trace
from jaxckpt.convert._target import Leaf

# Each layer starts from PyTorch's own input, so its error is only part of the whole model's.
_LAYER_SHARE = 0.25


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What running the two models has shown.

    Attributes:
        search: None if the Flax model cannot be traced, so that only its outputs can be seen.
        tolerance: The caller's, or the one for the dtypes and the device.
    """

    call: Call
    recording: Recording
    search: Search | None
    tolerance: float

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


def match_by_running(
    matching: Matching, call: Call, torch_call: Call, tolerance: float | None
) -> Evidence:
    """Adds to `matching` what a run of both models shows, and matches the rest by name."""
    tensors, target, leaves = matching.tensors, matching.target, matching.leaves()
    names = matching.set_constants_aside()
    sources = matching.source_layers(names)
    recording = record(tensors, sources, torch_call)
    cells = any(source.kind == "recurrent" for source in sources)
    places = tappable(target_layers(leaves, target.facts, cells=cells))
    with calling_flax():
        try:
            graph = trace(target, call, places, leaves)
        except NEEDS_VALUES:
            graph = None
    if tolerance is None:
        dtypes = {tensors.nodes[name].dtype for name in tensors.parameters} | recording.dtypes
        dtypes |= graph.dtypes() if graph else {leaf.node.dtype for leaf in leaves}
        tolerance = tolerance_for(dtypes, recording.on_accelerator)
    search = None
    if graph is not None:
        slots = arrange(graph, target_layers(graph.leaves, target.facts, cells=cells))
        search = Search(Board(matching, sources, recording, graph, tolerance * _LAYER_SHARE), slots)
        with calling_flax():
            search.run()
        matching.links += [
            link for choice in search.board.chosen.values() for link in choice.option
        ]
        names, leaves = _unused(matching, names), _unfilled(matching, graph)
    match_by_name(matching, names, leaves, after_run=True)
    _set_buffers_aside(matching, _unused(matching, names))
    return Evidence(call, recording, search, tolerance)


def _unused(matching: Matching, names: list[str]) -> list[str]:
    identity = matching.tensors.identity
    used = {identity(name) for link in matching.links for name in link.stored()}
    return [name for name in names if identity(name) not in used]


def _unfilled(matching: Matching, graph: Graph) -> list[Leaf]:
    """Returns the leaves that have no link, and the slices that lack one where others have."""
    filled = {leaf for link in matching.links for leaf in link.parts}
    touched = {leaf.name for leaf in filled}
    whole = [leaf for leaf in matching.leaves() if leaf.name not in touched]
    return whole + [leaf for leaf in graph.leaves if leaf.name in touched and leaf not in filled]


def _set_buffers_aside(matching: Matching, names: list[str]) -> None:
    """A buffer that nothing took is a table that the Flax model computes, if the outputs agree."""
    tensors = matching.tensors
    trained = {tensors.identity(name) for name in tensors.parameters}
    for name in names:
        if tensors.identity(name) not in trained and "running_" not in name:
            matching.constants[name] = ("a buffer", _constants.by_value(tensors.read(name)))
