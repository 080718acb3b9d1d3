"""Words the errors for ambiguous matches, each with the argument that would settle it.

An argument can be pasted only if names or shapes speak for it, and is then called a guess. Any
other is a form with blanks in angle brackets, which Python does not parse.
"""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxckpt._errors import columns, count, some
from jaxckpt.convert._by_name import axes
from jaxckpt.convert._by_name.entries import SourceEntry, TargetEntry
from jaxckpt.convert._by_name.layouts import EntryPair, LayoutQuestion
from jaxckpt.convert._by_name.order import DefinitionOrder, is_numbered_series
from jaxckpt.convert._by_name.words import last_name, natural_order, shared_start

RUN_INSTEAD = "Or pass the PyTorch module as the source, with sample=, to match by running."
NEVER_RAN = "Running the sample did not settle these layers. Use skip= to leave them out."
HOW_TO_CHECK = (
    "A wrong answer gives wrong weights. To check yours, pass sample= and PyTorch's outputs for it "
    "as expected=."
)
_MOST_ROWS = 12


class Suggestion(NamedTuple):
    """A value for one entry of `layouts`.

    Attributes:
        answers: The layouts to choose from.
        has_favourite: Whether names or shapes speak for the first.
        kept: The layouts to give with it.
    """

    answers: tuple[str, ...]
    has_favourite: bool
    kept: tuple[str, ...] = ()

    def __str__(self) -> str:
        quoted = [f'"{answer}"' for answer in self.answers]
        if not self.has_favourite:
            last = f"<{' or '.join(quoted)}>"
        elif "->" in "".join(self.kept):
            last = quoted[0]
        else:
            return f'"{" ".join([*self.kept, self.answers[0]])}"'
        listed = "".join(f'"{text}", ' for text in self.kept)
        return f"[{listed}{last}]" if listed else last


def which_source(
    candidates: Mapping[TargetEntry, Sequence[SourceEntry]],
    order: DefinitionOrder,
    *,
    with_renames: bool,
) -> str:
    """Lists the sources that fit each target, and if `with_renames`, suggests a `rename=`."""
    rows = [
        (target.layer.name, f"{target.layer.summary()} fits {some(_torch_names(sources), 6)}")
        for target, sources in candidates.items()
    ]
    table = columns(rows, _MOST_ROWS)
    text = f"Names and shapes leave a choice for {count(len(rows), 'layer')}:\n{table}"
    if not with_renames:
        return text
    likely, blank = _renames(candidates, order)
    pairs = [f"({_raw(a)}, {_raw(b)})," for a, b in likely]
    pairs += [f"({_raw(a)}, <{_raw(b)}>)," for a, b in blank]
    # The user pastes every rule, so a long list is not cut short but has several rules on a line.
    step = -(-len(pairs) // _MOST_ROWS) or 1
    rules = "".join(f"    {' '.join(pairs[at : at + step])}\n" for at in range(0, len(pairs), step))
    lead = "As a guess, if the two models list these layers in the same order, add:"
    if blank:
        lead = "Fill in this form. Each <...> is only a guess by order, to confirm or replace:"
    return f"{text}\n{lead}\n  rename=[\n{rules}  ]"


def which_layout(questions: Sequence[LayoutQuestion]) -> str:
    """Lists the layouts that each layer may have, and suggests a `layouts=`."""
    rows = [
        (q.source.torch_name, f"{q.reason}: {' or '.join(map(repr, q.answers))}") for q in questions
    ]
    suggestions = {
        q.source.torch_name or q.source.stored()[0]: Suggestion(
            q.answers, q.has_favourite, tuple(map(str, q.kept))
        )
        for q in questions
    }
    is_form = not all(question.has_favourite for question in questions)
    lead = "Choose one for each <...> in:" if is_form else "Pass the right one. This is a guess:"
    return (
        f"Shapes do not tell the layout of {count(len(rows), 'layer')}:\n"
        f"{columns(rows, _MOST_ROWS)}\n{lead}\n  {_layouts_entry(suggestions)}"
    )


def for_leftovers(fused: Mapping[str, Suggestion], tied: dict[str, str]) -> list[str]:
    """Suggests a `layouts=` for layers that look fused, and a `tied=` for heads that look tied."""
    advice = []
    if fused:
        is_form = not all(suggestion.has_favourite for suggestion in fused.values())
        lead = "Put the parts of each <...> in order in" if is_form else "This is a guess"
        advice.append(
            "Some layers look fused on one side. Shapes cannot show the order of their parts, or "
            f"whether those alternate head by head, which needs ':HEADS' at the end. {lead}:\n"
            f"  {_layouts_entry(fused)}"
        )
    if tied:
        advice.append(f"A file may omit a head that is tied. As a guess, add:\n  {tied=}")
    return advice


def for_unfitting(pairs: Sequence[EntryPair]) -> list[str]:
    """Suggests patterns for the matrices that have the size of their leaves, but not the shape."""
    suggestions = {}
    for pair in pairs:
        source, target = pair.source.layer, pair.target.layer
        is_skipped = pair.source.skipped or pair.target.skipped
        if is_skipped or not axes.spreads_a_matrix(pair.source, pair.target):
            continue
        readings = axes.readings(pair.source, pair.target) if source.size() == target.size() else []
        if readings:
            patterns = tuple(axes.pattern_for(reading, target.shape()) for reading in readings)
            kept = tuple(map(str, pair.source.given))
            suggestions[source.torch_name or source.stored()[0]] = Suggestion(patterns, False, kept)
    lead = "Some matrices may fit in another order of axes. Confirm or replace each <...> in:"
    return [f"{lead}\n  {_layouts_entry(suggestions)}"] if suggestions else []


def _layouts_entry(layouts: Mapping[str, Suggestion]) -> str:
    """Returns `layouts={...}`, with one regex for names that differ only in a block's number."""
    general: dict[str, dict[str, Suggestion]] = {}
    for name, layout in layouts.items():
        pattern = re.sub(r"(?<=[./_])\d+(?=\\?[./])", r"\\d+", re.escape(name))
        general.setdefault(pattern, {})[name] = layout
    entries = {}
    for pattern, members in general.items():
        if len(members) > 1 and len(set(members.values())) == 1:
            entries[pattern] = next(iter(members.values()))
        else:
            entries |= {re.escape(name): layout for name, layout in members.items()}
    listed = ", ".join(f"{_raw('^' + pattern)}: {value}" for pattern, value in entries.items())
    return f"layouts={{{listed}}}"


def _torch_names(sources: Sequence[SourceEntry]) -> list[str]:
    return [s.layer.torch_name + (f" ({s.parts[-1]})" if s.fused_slice else "") for s in sources]


def _raw(text: str) -> str:
    return f'r"{text}"' if '"' not in text and text.isprintable() else repr(text)


def _renames(
    candidates: Mapping[TargetEntry, Sequence[SourceEntry]], order: DefinitionOrder
) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Gives each target the likeliest source that is still free.

    Returns:
        The `rename` rules that names or numbers speak for, and the others.
    """
    wanted_by = collections.defaultdict(list)
    for target, sources in candidates.items():
        for source in sources:
            wanted_by[source].append(target)
    rules: dict[str, str] = {}
    blank: set[str] = set()
    taken: set[SourceEntry] = set()
    for target in sorted(candidates, key=order.key):
        free = [source for source in candidates[target] if source not in taken]
        if not order.has_sources:
            free.sort(key=lambda source: natural_order(source.layer.stored()[0]))
        if free:
            source = max(free, key=lambda source: _likeness(source, target))
            taken.add(source)
            pattern, replacement = _rule(source, target)
            rules.setdefault(pattern, replacement)
            sources, targets = candidates[target], wanted_by[source]
            if _likeness(source, target)[0]:
                sources = [other for other in sources if _likeness(other, target)[0]]
                targets = [other for other in targets if _likeness(source, other)[0]]
            if not _run_in_step(sources, targets, order):
                blank.add(pattern)
    likely = {pattern: new for pattern, new in rules.items() if pattern not in blank}
    return _generalised(likely), _generalised({p: rules[p] for p in rules if p in blank})


def _run_in_step(
    sources: Sequence[SourceEntry], targets: Sequence[TargetEntry], order: DefinitionOrder
) -> bool:
    """Whether the targets are known only by number, and as many sources have a known order."""
    is_ordered = order.has_sources or len({re.sub(r"\d+", "", s.layer.name) for s in sources}) == 1
    return len(sources) == len(targets) and is_ordered and is_numbered_series(targets)


def _likeness(source: SourceEntry, target: TargetEntry) -> tuple[bool, int]:
    name = last_name(source.words)
    is_same_word = len(name) == 1 and isinstance(name[0], str) and name == last_name(target.words)
    return is_same_word, shared_start(source.words, target.words)


def _rule(source: SourceEntry, target: TargetEntry) -> tuple[str, str]:
    """Returns the regex and the replacement that give `source` the name of `target`."""
    (pattern, end), parts = source.layer.rename_rule, target.parts
    if source.fused_slice is not None:
        # The parts of a fused layer can only be renamed together, by renaming their parent module.
        pattern = "^" + re.escape("".join(f"{part}." for part in source.parts[:-1]))
        end, parts = "/", parts[:-1]
    elif source.layer.kind == "bare" and target.layer.kind != "bare":
        end = "/weight"
    if target.stacked:
        # A slice of a stack has no name of its own, so the source keeps its block's name.
        numbered = [index for index, part in enumerate(source.parts) if part.isdigit()]
        parts = (*source.parts[: min(numbered, default=0) + 1], *parts[target.stacked :])
    return pattern, "/".join(parts).replace("\\", "\\\\") + end


def _generalised(rules: dict[str, str]) -> list[tuple[str, str]]:
    """Merges the rules that differ only in a number which is the same in both names."""
    merged: dict[str, dict[str, str]] = {}
    replacements: dict[str, set[str]] = {}
    for pattern, replacement in rules.items():
        in_source, in_target = re.search(r"\d+", pattern), re.search(r"\d+", replacement)
        general = re.sub(r"\d+", r"(?P<n>\\d+)", pattern, count=1)
        merged.setdefault(general, {})[pattern] = replacement
        is_kept = in_source and in_target and in_source[0] == in_target[0]
        kept = re.sub(r"\d+", r"\\g<n>", replacement, count=1) if is_kept else ""
        replacements.setdefault(general, set()).add(kept)
    result: list[tuple[str, str]] = []
    for general, members in merged.items():
        replacement, *others = replacements[general]
        is_general = replacement and not others and len(members) > 2
        result += [(general, replacement)] if is_general else members.items()
    return result
