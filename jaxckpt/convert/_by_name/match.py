"""Matches layers without running either model."""

from collections.abc import Iterable, Sequence

from jaxckpt._errors import ConversionError
from jaxckpt._models.weights import WeightLeaf
from jaxckpt.convert._by_name import advice, entries, fusion
from jaxckpt.convert._by_name.entries import SourceEntry, TargetEntry
from jaxckpt.convert._by_name.flattening import flattening_questions
from jaxckpt.convert._by_name.layouts import EntryPair, LayoutChooser
from jaxckpt.convert._by_name.pairing import Pairing, fits
from jaxckpt.convert._layers.kinds import refusal
from jaxckpt.convert._layers.matching import Matching


def match_by_name(
    matching: Matching,
    names: Iterable[str],
    leaves: Sequence[WeightLeaf],
    *,
    after_run: bool = False,
) -> None:
    """Matches the named tensors with `leaves`, and adds the results to `matching`.

    Args:
        after_run: Whether these are what matching by running left over. It changes only the advice.

    Raises:
        ConversionError: If names and shapes allow more than one answer.
    """
    rules, ordered = matching.rules, matching.tensors.is_ordered()
    sources = entries.source_entries(matching.source_layers(names), rules)
    targets = entries.target_entries(matching, leaves, sources)
    sources = [entry for source in sources for entry in _unpacked(source, targets)]
    remedy = advice.NEVER_RAN if after_run else advice.RUN_INSTEAD
    pairing = Pairing(sources, targets, matching.assumptions)
    pairing.run()
    fused, tied = fusion.likely_layouts(pairing), fusion.likely_ties(pairing)
    matching.advice += advice.for_leftovers(fused, tied)
    if pairing.candidates:
        choice = advice.which_source(pairing.candidates, ordered, with_renames=not fused)
        raise ConversionError("\n".join([choice, *matching.advice, remedy]))
    position = {source: index for index, source in enumerate(sources)}
    pairs = [EntryPair.of(source, target, rules) for target, source in pairing.pairs.items()]
    pairs.sort(key=lambda pair: position[pair.source])
    chooser = LayoutChooser([pair for pair in pairs if pair.matches])
    matches = [chooser.choose(pair) for pair in chooser.pairs]
    questions = chooser.questions + flattening_questions(chooser.pairs, matches, ordered)
    skipped = {pair.source.layer for pair in pairs if pair.source.skipped or pair.target.skipped}
    questions = [question for question in questions if question.source not in skipped]
    if questions:
        raise ConversionError(f"{advice.which_layout(questions)}\n{remedy}")
    matching.matches += matches
    matching.assumptions += chooser.notes()
    unfitting = [pair for pair in pairs if not pair.matches]
    matching.mismatched |= {pair.target.layer: pair.source.layer for pair in unfitting}
    for target in pairing.targets:
        for source in pairing.sources:
            if not (source.skipped or target.skipped) and refusal(source.layer, target.layer):
                matching.mismatched.setdefault(target.layer, source.layer)


def _unpacked(source: SourceEntry, targets: Sequence[TargetEntry]) -> list[SourceEntry]:
    """Splits `MultiheadAttention`'s stacked projection, unless the target stacks it too."""
    layer = source.layer
    if not layer.is_packed_qkv or source.fused_slice is not None:
        return [source]
    parts = entries.split_entry(source, "query,key,value", layer.shape()[0])
    has_query = any(t.words[-1:] == ("query",) and fits(parts[0], t) for t in targets)
    return parts if has_query or not any(fits(source, t) for t in targets) else [source]
