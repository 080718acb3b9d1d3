"""Chooses each pair's layout where shapes allow several, or asks the caller to choose."""

import dataclasses
import re
from collections.abc import Sequence

from jaxckpt._errors import CheckpointError, some
from jaxckpt.convert._by_name.entries import SourceEntry, TargetEntry
from jaxckpt.convert._by_name.words import components, last_name, shared_start
from jaxckpt.convert._layers.kinds import layer_matches
from jaxckpt.convert._layers.layer_kind import LayerMatch
from jaxckpt.convert._layers.rules import ConversionRules
from jaxckpt.convert._layers.source import SourceLayer
from jaxckpt.convert._transforms.layout import Layout
from jaxckpt.convert._transforms.views import squeezed

_NAMED_AS_TRANSPOSED = re.compile(r"transp|deconv|convt(?![a-z])|tconv|(?<![a-z])up", re.IGNORECASE)
# The layouts that give an order of axes, and whether PyTorch's tensor then has its inputs first.
_IS_IN_FIRST = {
    "linear": False,
    "conv": False,
    "in_out": True,
    "conv_transpose": True,
    "transpose_kernel": True,
}


@dataclasses.dataclass(frozen=True)
class LayoutQuestion:
    """A layout that only the caller can know.

    Attributes:
        reason: Why it is ambiguous, worded to follow the layer's name.
        answers: The possible values for `layouts`, the likeliest first.
    """

    source: SourceLayer
    reason: str
    answers: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class EntryPair:
    """A source entry and the target entry that it was paired with.

    Attributes:
        given: The caller's `layouts` for this pair, each with its arguments.
        matches: The matches that the shapes and `given` allow. Empty if the two do not fit.
    """

    source: SourceEntry
    target: TargetEntry
    given: dict[str, str]
    matches: list[LayerMatch]

    @staticmethod
    def of(source: SourceEntry, target: TargetEntry, rules: ConversionRules) -> "EntryPair":
        layer = source.layer
        names = (layer.torch_name, layer.name, *layer.stored(), "/".join(target.layer.parts))
        given = rules.layouts_for(*names)
        plain = Layout(source_slice=source.fused_slice, target_slice=target.fused_slice)
        sizes = {kind: int(given[kind]) for kind in ("flatten", "unflatten") if kind in given}
        if layer.kind == "norm" and sizes:
            sizes = {"unflatten": max(sizes.values())}
        found = [
            match
            for match in layer_matches(layer, target.layer, dataclasses.replace(plain, **sizes))  # type: ignore[arg-type]
            if all(_has_layout(match, kind) for kind in given if kind in _IS_IN_FIRST)
            if source.fused_slice is None
            or match.layout.features(layer.shape())[0] == source.outputs
        ]
        pair = EntryPair(source, target, given, found)
        if not found and pair.is_answered and layer_matches(layer, target.layer, plain):
            raise CheckpointError(
                f"layouts: {' '.join(given)} does not fit {layer.torch_name} ({layer.summary()}) "
                f"and {target.layer.name} ({target.layer.summary()})."
            )
        return pair

    @property
    def is_answered(self) -> bool:
        """Whether the caller has given the pair a layout, besides any `split` or `join`."""
        return bool(self.given.keys() - {"split", "join"})

    @property
    def is_matrix(self) -> bool:
        source, target = self.source.layer, self.target.layer
        has_other_kind = {"recurrent", "embedding", "norm"} & {source.kind, target.kind}
        return not has_other_kind and len(source.shape()) == 2


def _has_layout(match: LayerMatch, kind: str) -> bool:
    """Whether `match` has the order of axes that the layout named `kind` stands for."""
    if kind == "transpose_kernel" and match.layout.flip:
        return False
    if match.target.kind == "kernel":
        return match.layout.in_first == _IS_IN_FIRST[kind]
    # For a bare matrix, "linear" transposes and "in_out" does not.
    return len(match.layout.axes) != 2 or _transposes(match) != _IS_IN_FIRST[kind]


def _transposes(match: LayerMatch) -> bool:
    layout = match.layout
    return layout.axes == (1, 0) if layout.axes else layout.in_first == layout.out_first


@dataclasses.dataclass
class LayoutChooser:
    """Chooses one match for each pair.

    Attributes:
        questions: The choices that the caller must make.
        assumed: Each assumption that was made, with the layers that it was made for.
    """

    pairs: Sequence[EntryPair]
    questions: list[LayoutQuestion] = dataclasses.field(default_factory=list)
    assumed: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._non_square = [
            pair
            for pair in self.pairs
            if pair.is_matrix and len(squeezed(pair.source.layer.shape())) == 2
            if len({_transposes(match) for match in pair.matches}) == 1
            and not pair.source.layer.is_packed_qkv
        ]

    def notes(self) -> list[str]:
        return [f"{what}: {some([*dict.fromkeys(names)])}." for what, names in self.assumed.items()]

    def _assume(self, what: str, pair: EntryPair) -> None:
        self.assumed.setdefault(what, []).append(pair.source.layer.torch_name)

    def choose(self, pair: EntryPair) -> LayerMatch:
        first = pair.matches[0]
        if len(pair.matches) == 1 or pair.given.keys() & _IS_IN_FIRST.keys():
            return first
        if pair.is_matrix and len({_transposes(match) for match in pair.matches}) > 1:
            transposes = self._square(pair)
            return next(match for match in pair.matches if _transposes(match) == transposes)
        if first.target.kind == "kernel" and len(first.source.shape()) > 2:
            return self._convolution(pair)
        if len(squeezed(first.target.main_leaf.shape)) > 2:
            self._assume("These fit in several orders of axes, and keep PyTorch's order", pair)
        return first

    def _square(self, pair: EntryPair) -> bool:
        """Returns whether to transpose a square matrix, which fits either way.

        It follows the non-square matrices whose names are nearest, since their shapes show how this
        model stores its matrices.
        """
        source, target = pair.source.layer, pair.target.layer
        if len(squeezed(source.shape())) < 2:
            return _transposes(pair.matches[0])
        leaf = target.main_leaf.parts[-1] if target.kind == "kernel" else None
        evidence = [
            other
            for other in self._non_square
            if leaf == (other.target.layer.main_leaf.parts[-1] if leaf else None)
            if other.target.layer.kind == target.kind
        ]
        nearness = [shared_start(pair.source.words, other.source.words) for other in evidence]
        nearest = [e for e, n in zip(evidence, nearness, strict=True) if n == max(nearness)]
        alike = [e for e in nearest if last_name(e.source.words) == last_name(pair.source.words)]
        votes = {_transposes(other.matches[0]) for other in alike or nearest}
        if source.is_packed_qkv or (not votes and leaf != "weight"):
            votes = {leaf is not None}
        if len(votes) != 1:
            reason = "is square, so it may be stored (out, in), as in a Linear, or (in, out)"
            self.questions.append(LayoutQuestion(source, reason, ("linear", "in_out")))
            return True
        (transposes,) = votes
        reason = "as the layers near them are" if nearest else "as is usual"
        how = "transposed, like a Linear's," if transposes else "not transposed,"
        self._assume(f"These square matrices are {how} {reason}", pair)
        return transposes

    def _convolution(self, pair: EntryPair) -> LayerMatch:
        """Chooses between a plain and a transposed convolution."""
        source, first = pair.source.layer, pair.matches[0]
        if first.layout.in_first:
            reason = "is a ConvTranspose, whose layout depends on Flax's transpose_kernel"
            self.questions.append(LayoutQuestion(source, reason, _transposed_layouts(pair)))
            return first
        # In Flax, `transpose_kernel=True` takes the same layout as a plain convolution.
        rivals = [match for match in pair.matches if match.layout.flip]
        if not rivals:
            return first
        transposed = [
            other
            for other in self.pairs
            if len(other.source.layer.nodes.get("weight", first.target.main_leaf.node).shape) > 2
            if other.matches[0].layout.in_first and other.matches[0].target.kind == "kernel"
        ]
        names = (source.torch_name.rpartition(".")[2], *pair.target.layer.parts[-1:])
        has_transposed_sibling = any(_stem(p.source.layer) == _stem(source) for p in transposed)
        if has_transposed_sibling or any(map(_NAMED_AS_TRANSPOSED.search, names)):
            reason = "has a shape that fits both a convolution and a transposed one"
            answers = (*_transposed_layouts(pair), "conv")
            self.questions.append(LayoutQuestion(source, reason, answers))
        else:
            self._assume("These are plain convolutions, though transposed ones would fit", pair)
        return first


def _transposed_layouts(pair: EntryPair) -> tuple[str, ...]:
    layouts = [match.layout for match in pair.matches if match.layout.in_first]
    return tuple("conv_transpose" if layout.flip else "transpose_kernel" for layout in layouts)


def _stem(layer: SourceLayer) -> list[str]:
    """Returns a layer's name without its numbers, which siblings have in common."""
    return components(re.sub(r"\d+", "", layer.torch_name))
