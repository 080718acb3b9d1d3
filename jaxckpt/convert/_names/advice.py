"""Words the choices that names and shapes leave open, with the entries that would settle them."""

import re
from collections.abc import Mapping, Sequence

from jaxckpt._errors import columns, count, some
from jaxckpt.convert._names.entries import Source, Target
from jaxckpt.convert._names.forms import Question
from jaxckpt.convert._names.words import natural_order, shared_start

_MOST_ROWS = 12
_RUN_INSTEAD = "With the PyTorch module as the source, and sample=, a run settles this instead."


def which_source(candidates: Mapping[Target, Sequence[Source]], ordered: bool) -> str:
    rows = [
        (target.layer.name, f"{target.layer.summary()} fits {some(_origins(sources), 6)}")
        for target, sources in candidates.items()
    ]
    rules = "".join(f"    ({_raw(a)}, {_raw(b)}),\n" for a, b in _renames(candidates, ordered))
    return (
        f"Names and shapes leave a choice for {count(len(rows), 'layer')}:\n{_table(rows)}\n"
        "If the two models list these layers in the same order, which you must check, add:\n"
        f"  rename=[\n{rules}  ]\n{_RUN_INSTEAD}"
    )


def which_layout(questions: Sequence[Question]) -> str:
    rows = [(q.source.origin, f"{q.doubt}: {' or '.join(map(repr, q.answers))}") for q in questions]
    return (
        f"Shapes do not tell the layout of {count(len(rows), 'layer')}:\n{_table(rows)}\n"
        "Say which, as in:\n"
        f"  {layouts_entry({q.source.origin or 'weight': q.answers[0] for q in questions})}\n"
        f"{_RUN_INSTEAD}"
    )


def layouts_entry(layouts: Mapping[str, str]) -> str:
    """Returns `layouts={...}`, with one regex for the layers that differ only in their numbers."""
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


def _table(rows: list[tuple[str, str]]) -> str:
    more = [("...", f"and {len(rows) - _MOST_ROWS} more")] if len(rows) > _MOST_ROWS else []
    return columns(rows[:_MOST_ROWS] + more)


def _origins(sources: Sequence[Source]) -> list[str]:
    return [s.layer.origin + (f" ({s.parts[-1]})" if s.share else "") for s in sources]


def _raw(text: str) -> str:
    return f'r"{text}"' if '"' not in text and text.isprintable() else repr(text)


def _renames(candidates: Mapping[Target, Sequence[Source]], ordered: bool) -> list[tuple[str, str]]:
    """Pairs the layers in order, and returns the rules for that."""
    rules: dict[str, str] = {}
    taken: set[Source] = set()
    for target in sorted(candidates, key=lambda target: natural_order(target.layer.name)):
        free = [source for source in candidates[target] if source not in taken]
        if not ordered:
            free.sort(key=lambda source: natural_order(source.layer.name))
        if not free:
            continue
        source = max(
            free,
            key=lambda s: (
                s.words[-1:] == target.words[-1:] and isinstance(s.words[-1], str),
                shared_start(s.words, target.words),
            ),
        )
        taken.add(source)
        (pattern, end), parts = source.layer.rule, target.parts
        if source.share is not None:
            # The shares of a fused layer can only move together.
            pattern = "^" + re.escape("".join(f"{part}." for part in source.parts[:-1]))
            end, parts = "/", parts[:-1]
        elif source.layer.kind == "bare" and target.layer.kind != "bare":
            end = "/weight"
        if target.layer.first.index:
            # A slice of a stack has no name of its own, so its layers keep their numbers.
            start = [part for part in source.parts[:-1]]
            parts = (
                (*start[: max(i for i, p in enumerate(start) if p[-1].isdigit()) + 1], *parts[1:])
                if any(p[-1].isdigit() for p in start)
                else parts
            )
        rules.setdefault(pattern, "/".join(parts).replace("\\", "\\\\") + end)
    return _generalised(rules)


def _generalised(rules: dict[str, str]) -> list[tuple[str, str]]:
    """Merges the rules that differ only in a number that both of their sides have."""
    merged: dict[str, dict[str, str]] = {}
    replacements: dict[str, set[str]] = {}
    for pattern, replacement in rules.items():
        theirs, ours = re.search(r"\d+", pattern), re.search(r"\d+", replacement)
        general = re.sub(r"\d+", r"(\\d+)", pattern, count=1)
        merged.setdefault(general, {})[pattern] = replacement
        is_kept = theirs and ours and theirs[0] == ours[0]
        kept = re.sub(r"\d+", r"\\g<1>", replacement, count=1) if is_kept else ""
        replacements.setdefault(general, set()).add(kept)
    result = []
    for general, members in merged.items():
        replacement, *others = replacements[general]
        is_general = replacement and not others and len(members) > 2
        result += [(general, replacement)] if is_general else members.items()
    return result
