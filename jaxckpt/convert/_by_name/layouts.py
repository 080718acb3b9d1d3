"""Settles the layouts that shapes leave open, or asks the caller to."""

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
_FORMS = {
    "linear": False,
    "conv": False,
    "in_out": True,
    "conv_transpose": True,
    "transpose_kernel": True,
}


@dataclasses.dataclass(frozen=True)
class LayoutQuestion:
    """A layout that only the caller can know. The first answer is the likeliest."""

    source: SourceLayer
    doubt: str
    answers: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class EntryPair:
    source: SourceEntry
    target: TargetEntry
    given: dict[str, str]
    matches: list[LayerMatch]

    @staticmethod
    def of(source: SourceEntry, target: TargetEntry, rules: ConversionRules) -> "EntryPair":
        layer = source.layer
        names = (layer.torch_name, layer.name, *layer.stored(), "/".join(target.layer.parts))
        given = rules.layouts_for(*names)
        plain = Layout(source_slice=source.share, target_slice=target.share)
        sizes = {kind: int(given[kind]) for kind in ("flatten", "unflatten") if kind in given}
        if layer.kind == "norm" and sizes:
            sizes = {"unflatten": max(sizes.values())}
        found = [
            match
            for match in layer_matches(layer, target.layer, dataclasses.replace(plain, **sizes))  # type: ignore[arg-type]
            if all(_has_form(match, kind) for kind in given if kind in _FORMS)
            if source.share is None or match.layout.features(layer.shape())[0] == source.outputs
        ]
        if (
            not found
            and layer_matches(layer, target.layer, plain)
            and given.keys() - {"split", "join"}
        ):
            raise CheckpointError(
                f"layouts: {' '.join(given)} does not fit {layer.torch_name} ({layer.summary()}) "
                f"and {target.layer.name} ({target.layer.summary()})."
            )
        return EntryPair(source, target, given, found)

    @property
    def is_matrix(self) -> bool:
        layer = self.source.layer
        kinds = (layer.kind, self.target.layer.kind)
        return (
            not {"recurrent", "embedding"} & {*kinds}
            and "norm" not in kinds
            and (len(layer.shape()) == 2)
        )


def _has_form(match: LayerMatch, kind: str) -> bool:
    if kind == "transpose_kernel" and match.layout.flip:
        return False
    if match.target.kind == "kernel":
        return match.layout.in_first == _FORMS[kind]
    # For a bare matrix, "linear" transposes and "in_out" does not.
    return len(match.layout.axes) != 2 or _transposes(match) != _FORMS[kind]


def _transposes(match: LayerMatch) -> bool:
    layout = match.layout
    return layout.axes == (1, 0) if layout.axes else layout.in_first == layout.out_first


@dataclasses.dataclass
class LayoutChooser:
    """Chooses a link for each pair, and collects what it assumed and what it must ask."""

    pairs: Sequence[EntryPair]
    questions: list[LayoutQuestion] = dataclasses.field(default_factory=list)
    assumed: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._evidence = [
            pair
            for pair in self.pairs
            if pair.is_matrix and len(squeezed(pair.source.layer.shape())) == 2
            if len({_transposes(match) for match in pair.matches}) == 1
            and not pair.source.layer.is_packed_qkv
        ]

    def settle(self) -> list[LayerMatch]:
        return [self._choose(pair) for pair in self.pairs]

    def notes(self) -> list[str]:
        return [f"{what}: {some([*dict.fromkeys(names)])}." for what, names in self.assumed.items()]

    def _assume(self, what: str, pair: EntryPair) -> None:
        self.assumed.setdefault(what, []).append(pair.source.layer.torch_name)

    def _choose(self, pair: EntryPair) -> LayerMatch:
        first = pair.matches[0]
        if len(pair.matches) == 1 or pair.given.keys() & _FORMS.keys():
            return first
        if pair.is_matrix and len({_transposes(match) for match in pair.matches}) > 1:
            transposes = self._square(pair)
            return next(match for match in pair.matches if _transposes(match) == transposes)
        if first.target.kind == "kernel" and len(first.source.shape()) > 2:
            return self._convolution(pair)
        if len(squeezed(first.target.main_leaf.shape)) > 2:
            self._assume("These fit with their axes in several orders, and keep their own", pair)
        return first

    def _square(self, pair: EntryPair) -> bool:
        """Returns whether to transpose a matrix that fits either way."""
        source, target = pair.source.layer, pair.target.layer
        if len(squeezed(source.shape())) < 2:
            return _transposes(pair.matches[0])
        leaf = target.main_leaf.parts[-1] if target.kind == "kernel" else None
        evidence = [
            other
            for other in self._evidence
            if leaf == (other.target.layer.main_leaf.parts[-1] if leaf else None)
            if other.target.layer.kind == target.kind
        ]
        nearness = [shared_start(pair.source.words, other.source.words) for other in evidence]
        nearest = [e for e, n in zip(evidence, nearness, strict=True) if n == max(nearness)]
        alike = [e for e in nearest if last_name(e.source.words) == last_name(pair.source.words)]
        verdicts = {_transposes(other.matches[0]) for other in alike or nearest}
        if source.is_packed_qkv or (not verdicts and leaf != "weight"):
            verdicts = {leaf is not None}
        if len(verdicts) != 1:
            doubt = "is square, so it may be (out, in) as a Linear is, or (in, out)"
            self.questions.append(LayoutQuestion(source, doubt, ("linear", "in_out")))
            return True
        (transposes,) = verdicts
        reason = "as the layers near them are" if nearest else "as is usual"
        how = "transposed, like a Linear's," if transposes else "not transposed,"
        self._assume(f"These square matrices are {how} {reason}", pair)
        return transposes

    def _convolution(self, pair: EntryPair) -> LayerMatch:
        source, first = pair.source.layer, pair.matches[0]
        if first.layout.in_first:
            doubt = "is a ConvTranspose, whose layout depends on Flax's transpose_kernel"
            self.questions.append(LayoutQuestion(source, doubt, _transposed_forms(pair)))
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
        if any(_NAMED_AS_TRANSPOSED.search(name) for name in names) or any(
            _stem(other.source.layer) == _stem(source) for other in transposed
        ):
            doubt = "has a shape that fits both a convolution and a transposed one"
            self.questions.append(LayoutQuestion(source, doubt, (*_transposed_forms(pair), "conv")))
        else:
            self._assume("These are convolutions, though transposed ones would fit too", pair)
        return first


def _transposed_forms(pair: EntryPair) -> tuple[str, ...]:
    layouts = [match.layout for match in pair.matches if match.layout.in_first]
    return tuple("conv_transpose" if layout.flip else "transpose_kernel" for layout in layouts)


def _stem(layer: SourceLayer) -> list[str]:
    return components(re.sub(r"\d+", "", layer.torch_name))
