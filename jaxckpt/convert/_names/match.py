"""Matches layers without running either model."""

from collections.abc import Iterable, Sequence

from jaxckpt._errors import ConversionError
from jaxckpt.convert._layers.links import refusal
from jaxckpt.convert._layers.source import SourceLayer, source_layers
from jaxckpt.convert._matching import Matching
from jaxckpt.convert._names import advice
from jaxckpt.convert._names.entries import Source, Target, divided, source_entries, target_entries
from jaxckpt.convert._names.forms import Forms, Pair
from jaxckpt.convert._names.pairing import Pairing, fits
from jaxckpt.convert._names.words import natural_order
from jaxckpt.convert._target import Leaf


def match_by_name(matching: Matching, names: Iterable[str], leaves: Sequence[Leaf]) -> None:
    """Adds to `matching` what names and shapes say of these tensors and leaves.

    Raises:
        ConversionError: If they leave a choice.
    """
    rules, ordered = matching.rules, matching.tensors.is_ordered()
    sources = source_entries(source_layers(matching.tensors, names, rules), rules)
    targets = target_entries(leaves, matching.target.facts, sources, rules, matching.assumptions)
    sources = [entry for source in sources for entry in _unpacked(source, targets)]
    pairing = Pairing(sources, targets, matching.assumptions)
    pairing.run()
    if pairing.candidates:
        raise ConversionError(advice.which_source(pairing.candidates, ordered))
    position = {source: index for index, source in enumerate(sources)}
    pairs = [Pair.of(source, target, rules) for target, source in pairing.pairs.items()]
    pairs.sort(key=lambda pair: position[pair.source])
    forms = Forms([pair for pair in pairs if pair.links], ordered)
    matching.links += forms.settle()
    skipped = {p.source.layer for p in pairs if p.source.skipped or p.target.skipped}
    if questions := [question for question in forms.questions if question.source not in skipped]:
        raise ConversionError(advice.which_layout(questions))
    matching.assumptions += forms.notes()
    for pair in pairs:
        if not pair.links:
            matching.misfits[pair.target.layer] = pair.source.layer
    _explain_leftovers(matching, pairing)


def _unpacked(source: Source, targets: Sequence[Target]) -> list[Source]:
    """Divides `MultiheadAttention`'s stacked projection, unless the target has it stacked too."""
    layer = source.layer
    if not layer.packed or source.share is not None:
        return [source]
    shares = divided(source, "query,key,value", layer.shape()[0])
    has_query = any(t.words[-1:] == ("query",) and fits(shares[0], t) for t in targets)
    return shares if has_query or not any(fits(source, t) for t in targets) else [source]


def _explain_leftovers(matching: Matching, pairing: Pairing) -> None:
    """Finds the layers that the target cannot represent, and those that look fused."""
    sources = [s for s in pairing.sources if not s.skipped]
    targets = [t for t in pairing.targets if not t.skipped]
    for target in targets:
        for source in sources:
            if refusal(source.layer, target.layer):
                matching.misfits.setdefault(target.layer, source.layer)
    splits = {s.layer.origin: f"split:{n}" for s in sources if (n := _fused_from(s, targets))}
    joins = {"/".join(t.parts): f"join:{n}" for t in targets if (n := _fused_from(t, sources))}
    if splits or joins:
        matching.advice.append(
            "These layers look fused on one side, and shapes cannot tell in which order. If it is "
            f"this one, add:\n  {advice.layouts_entry(splits | joins)}"
        )


def _fused_from(whole: Source | Target, others: Sequence[Source] | Sequence[Target]) -> str | None:
    """Returns the names of the layers beside `whole`, on the other side, that add up to it."""
    if whole.layer.kind != "kernel" or whole.share is not None:
        return None
    start = whole.words[: -1 - isinstance(whole.words[-1], int)] if whole.words else ()
    kernels = [o for o in others if o.layer.kind == "kernel" and o.share is None]
    near = [o for o in kernels if _holds(o.words, start)] or kernels
    if len(near) < 2 or sum(o.layer.size() for o in near) != whole.layer.size():
        return None
    usual = {("query",): 0, ("key",): 1, ("value",): 2}
    in_order = isinstance(near[0].layer, SourceLayer)
    near.sort(key=lambda o: (usual.get(o.words[-1:], 3), in_order or natural_order(o.layer.name)))  # type: ignore[arg-type]
    names = [other.parts[-1] for other in near]
    if len({other.layer.size() for other in near}) == 1:
        return ",".join(names)
    outputs = max(whole.layer.shape()[0], whole.layer.shape()[-1])
    sizes = [other.layer.size() * outputs // whole.layer.size() for other in near]
    return ",".join(f"{name}={size}" for name, size in zip(names, sizes, strict=True))


def _holds(name: Sequence[object], part: Sequence[object]) -> bool:
    return any(name[at : at + len(part)] == part for at in range(len(name)))
