"""Words the errors for ambiguous matches, each with the argument that would settle it."""

import re
from collections.abc import Mapping, Sequence

from jaxckpt._errors import columns, count, some
from jaxckpt.convert._by_name.entries import SourceEntry, TargetEntry
from jaxckpt.convert._by_name.layouts import LayoutQuestion
from jaxckpt.convert._by_name.words import last_name, natural_order, shared_start

RUN_INSTEAD = "Or pass the PyTorch module as the source, with sample=, to match by running."
NEVER_RAN = "Running the sample did not settle these layers. Use skip= to leave them out."
_MOST_ROWS = 12


def which_source(
    candidates: Mapping[TargetEntry, Sequence[SourceEntry]], ordered: bool, *, with_renames: bool
) -> str:
    """Lists the sources that fit each target, and suggests a `rename=` that pairs them in order.

    Args:
        ordered: Whether the sources are in the module's order.
        with_renames: Whether to include the suggestion.
    """
    rows = [
        (target.layer.name, f"{target.layer.summary()} fits {some(_torch_names(sources), 6)}")
        for target, sources in candidates.items()
    ]
    table = columns(rows, _MOST_ROWS)
    text = f"Names and shapes leave a choice for {count(len(rows), 'layer')}:\n{table}"
    if not with_renames:
        return text
    pairs = [f"({_raw(a)}, {_raw(b)})," for a, b in _renames(candidates, ordered)]
    # The user pastes every rule, so a long list is not cut short but has several rules on a line.
    step = -(-len(pairs) // _MOST_ROWS) or 1
    rules = "".join(f"    {' '.join(pairs[at : at + step])}\n" for at in range(0, len(pairs), step))
    return (
        f"{text}\nIf the two models list these layers in the same order, which you must check, "
        f"add:\n  rename=[\n{rules}  ]"
    )


def which_layout(questions: Sequence[LayoutQuestion]) -> str:
    """Lists the layouts that each layer may have, and suggests a `layouts=` of the likeliest."""
    rows = [
        (q.source.torch_name, f"{q.reason}: {' or '.join(map(repr, q.answers))}") for q in questions
    ]
    likeliest = {q.source.torch_name or q.source.stored()[0]: q.answers[0] for q in questions}
    return (
        f"Shapes do not tell the layout of {count(len(rows), 'layer')}:\n"
        f"{columns(rows, _MOST_ROWS)}\nPass the right one, as in:\n  {_layouts_entry(likeliest)}"
    )


def for_leftovers(fused: Mapping[str, str], tied: dict[str, str]) -> list[str]:
    """Suggests a `layouts=` for layers that look fused, and a `tied=` for heads that look tied."""
    advice = []
    if fused:
        advice.append(
            "Some layers look fused on one side, and shapes cannot show the order of their parts. "
            f"If this order is right, add:\n  {_layouts_entry(fused)}"
        )
    if tied:
        advice.append(f"A file may omit a head that is tied. If this one does, add:\n  {tied=}")
    return advice


def _layouts_entry(layouts: Mapping[str, str]) -> str:
    """Returns `layouts={...}`, with one regex for names that differ only in a block's number."""
    general: dict[str, dict[str, str]] = {}
    for name, layout in layouts.items():
        pattern = re.sub(r"(?<=[./_])\d+(?=\\?[./])", r"\\d+", re.escape(name))
        general.setdefault(pattern, {})[name] = layout
    entries = {}
    for pattern, members in general.items():
        if len(members) > 1 and len(set(members.values())) == 1:
            entries[pattern] = next(iter(members.values()))
        else:
            entries |= {re.escape(name): layout for name, layout in members.items()}
    listed = ", ".join(f'{_raw("^" + pattern)}: "{text}"' for pattern, text in entries.items())
    return f"layouts={{{listed}}}"


def _torch_names(sources: Sequence[SourceEntry]) -> list[str]:
    return [s.layer.torch_name + (f" ({s.parts[-1]})" if s.fused_slice else "") for s in sources]


def _raw(text: str) -> str:
    return f'r"{text}"' if '"' not in text and text.isprintable() else repr(text)


def _renames(
    candidates: Mapping[TargetEntry, Sequence[SourceEntry]], ordered: bool
) -> list[tuple[str, str]]:
    """Returns the `rename` rules that give each target the likeliest source that is still free."""
    rules: dict[str, str] = {}
    taken: set[SourceEntry] = set()
    for target in sorted(candidates, key=lambda target: natural_order(target.layer.name)):
        free = [source for source in candidates[target] if source not in taken]
        if not ordered:
            free.sort(key=lambda source: natural_order(source.layer.stored()[0]))
        if free:
            source = max(free, key=lambda source: _likeness(source, target))
            taken.add(source)
            rules.setdefault(*_rule(source, target))
    return _generalised(rules)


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
