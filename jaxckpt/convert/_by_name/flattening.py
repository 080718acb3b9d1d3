"""Finds the dense layers that may read or make a flattened image, which only the caller knows."""

import dataclasses
import math
from collections.abc import Sequence

from jaxckpt.convert._by_name.layouts import EntryPair, LayoutQuestion
from jaxckpt.convert._layers.layer_kind import LayerMatch

# A convolution with no more input channels than this reads pictures, not a dense layer's outputs.
_COLOURS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class _Kernel:
    pair: EntryPair
    outputs: int
    inputs: int
    rank: int


def flattening_questions(
    pairs: Sequence[EntryPair], matches: Sequence[LayerMatch], ordered: bool
) -> list[LayoutQuestion]:
    """Returns a question for each such layer that `layouts` says nothing of.

    Args:
        ordered: Whether the pairs are in the order in which the module defines its layers.
    """
    kernels, widths = [], set()
    for pair, match in zip(pairs, matches, strict=True):
        source = match.source
        if source.kind == "recurrent":
            widths |= {source.shape("weight_hh")[1] * directions for directions in (1, 2)}
        elif match.target.kind == "embedding":
            widths.add(source.shape()[-1])
        elif match.target.kind == "kernel":
            outputs, inputs = match.layout.features(source.shape())
            outputs = len(pair.source.share) if pair.source.share else outputs
            kernels.append(_Kernel(pair, outputs, inputs, len(source.shape()) - 2))
    questions = {}
    for index, kernel in enumerate(kernels if any(kernel.rank for kernel in kernels) else ()):
        pair = kernel.pair
        if kernel.rank or _is_answered(pair):
            continue
        before = kernels[:index][-1:] if ordered else []
        after = kernels[index + 1 :][:1] if ordered else []
        others = kernels[:index] + kernels[index + 1 :]
        if answers := _answers(kernel, before, after, others, widths):
            # An entry for this layer takes the place of the one that it has.
            kept = f"split:{pair.given['split']} " if "split" in pair.given else ""
            questions[pair.source.layer] = [kept + answer for answer in (*answers, "linear")]
    flattened = {
        size: f"flatten:{kernel.pair.given[kind]}"
        for kernel in kernels
        for kind, size in (("flatten", kernel.inputs), ("unflatten", kernel.outputs))
        if kind in kernel.pair.given
    }
    for pair, match in zip(pairs, matches, strict=True):
        size = math.prod(match.target.main_leaf.shape)
        if match.source.kind == "norm" and size in flattened and not _is_answered(pair):
            questions[match.source] = [flattened[size], "linear"]
    doubt = "may read or make a flattened image, whose channels come first only in PyTorch"
    return [LayoutQuestion(layer, doubt, tuple(answers)) for layer, answers in questions.items()]


def _is_answered(pair: EntryPair) -> bool:
    return bool(pair.given.keys() - {"split", "join"})


def _answers(
    kernel: _Kernel,
    before: list[_Kernel],
    after: list[_Kernel],
    others: list[_Kernel],
    widths: set[int],
) -> list[str]:
    """Returns the layouts that the sizes allow, those that make a square image first."""
    made, taken = widths | {other.outputs for other in others}, {other.inputs for other in others}
    unfed = [other for other in others if other.inputs not in made]
    found = [
        (f"flatten:{other.outputs}", _is_square(kernel.inputs / other.outputs, other.rank))
        for other in (before if kernel.inputs in made else before + others[::-1])
        if other.rank and 1 < other.outputs < kernel.inputs and kernel.inputs % other.outputs == 0
    ]
    found += [
        (f"unflatten:{other.inputs}", True)
        for other in (after if kernel.outputs in taken else after + unfed)
        if other.rank and _COLOURS < other.inputs < kernel.outputs
        if _is_square(kernel.outputs / other.inputs, other.rank)
    ]
    return list(dict.fromkeys(answer for answer, _ in sorted(found, key=lambda item: not item[1])))


def _is_square(cells: float, rank: int) -> bool:
    return math.isclose(round(cells ** (1 / rank)) ** rank, cells)
