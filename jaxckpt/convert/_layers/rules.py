"""Parses the `layouts` argument of `from_torch`, which joins `rename` and `skip`."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from jaxckpt._errors import CheckpointError, choices
from jaxckpt._loading.rules import NameRules, component_regex, matches_any
from jaxckpt._models.weights import WeightLeaf
from jaxckpt.convert._transforms.patterns import PatternError, check_pattern

Layouts: TypeAlias = Mapping[str, str | Sequence[str]]

PATTERN = "pattern"
"""The kind of a layout that is an einops pattern."""
OFFSETS = {"1+scale": -1, "1+weight": 1}
"""The layouts that add a number to a scale, each with that number."""
ROTARY = {"rope": True, "unrope": False}
"""The layouts that reorder rotary pairs, and whether each interleaves them."""

# A regex for a layout's arguments, and an example of them.
_NOTHING = ("", "")
_NUMBER = (r":[1-9]\d*", ":16")
_PARTS = (r":[^:,]+(,[^:,]+)+(:[1-9]\d*)?", ":query,key,value")
_LAYOUTS = {
    **dict.fromkeys(("linear", "in_out", "conv", "conv_transpose", "transpose_kernel"), _NOTHING),
    **dict.fromkeys(OFFSETS, _NOTHING),
    **dict.fromkeys(("flatten", "unflatten", *ROTARY), _NUMBER),
    **dict.fromkeys(("split", "join"), _PARTS),
}


@dataclasses.dataclass(frozen=True, order=True)
class GivenLayout:
    """One layout that the caller gave. These sort in the order in which they were given.

    Attributes:
        entry: The index of its entry in `layouts`.
        position: Its index within that entry.
        kind: The layout's name, or `PATTERN`.
        argument: The text after ":", or the pattern.
        regex: Selects its layers.
    """

    entry: int
    position: int
    kind: str
    argument: str
    regex: re.Pattern[str] = dataclasses.field(compare=False)

    def __str__(self) -> str:
        if self.kind == PATTERN:
            return self.argument
        return f"{self.kind}:{self.argument}" if self.argument else self.kind


GivenLayouts: TypeAlias = tuple[GivenLayout, ...]


def by_kind(given: Iterable[GivenLayout]) -> dict[str, str]:
    """Returns the argument of the last layout of each kind."""
    return {layout.kind: layout.argument for layout in given}


@dataclasses.dataclass(frozen=True)
class ConversionRules(NameRules):
    """The name rules, with the entries of `layouts`."""

    layouts: list[GivenLayout]

    @staticmethod
    def with_layouts(rules: NameRules, layouts: Layouts | None) -> "ConversionRules":
        if not isinstance(layouts, Mapping | None):
            raise CheckpointError(f"layouts takes a dict from regex to layout, not {layouts!r}.")
        parsed = [
            GivenLayout(entry, position, *_layout(text), component_regex(regex, "layouts"))
            for entry, (regex, value) in enumerate((layouts or {}).items())
            for position, text in enumerate(_texts(value))
        ]
        return ConversionRules(rules.renames, rules.skips, parsed)

    def layouts_for(self, *names: str) -> GivenLayouts:
        """Returns the layouts given for a layer with any of these names."""
        return tuple(layout for layout in self.layouts if matches_any(layout.regex, names))

    def has_layouts_beyond_a_run(self) -> bool:
        """Whether some layout is of a kind that matching by running does not search for."""
        return any(layout.kind in (PATTERN, *OFFSETS, *ROTARY) for layout in self.layouts)

    def check_layouts(self, tensors: Iterable[str], leaves: Iterable[WeightLeaf]) -> None:
        """Raises if an entry matches no layer, since a typo in it could give wrong weights."""
        names = self.spellings(tensors, leaves)
        names += [name.removesuffix("_weight") for name in self.spellings(tensors, ())]
        for layout in self.layouts:
            if not matches_any(layout.regex, names):
                text = layout.argument if layout.kind == PATTERN else layout.kind
                raise CheckpointError(f"layouts has an entry for {text!r} that matches no layer.")


def _texts(value: object) -> list[str]:
    """Returns each layout of one entry. Spaces separate layouts, except within a pattern."""
    items = [str(item) for item in (value if isinstance(value, list | tuple) else [value])]
    return [text for item in items for text in ([item] if "->" in item else item.split())]


def _layout(text: str) -> tuple[str, str]:
    if "->" in text:
        try:
            check_pattern(text)
        except PatternError as error:
            raise CheckpointError(
                f"The layout {text!r} is not one einops pattern that only rearranges. {error}. "
                "Give several layouts as a list."
            ) from None
        return PATTERN, text.strip()
    kind, _, rest = text.partition(":")
    if kind not in _LAYOUTS:
        raise CheckpointError(f"There is no layout {kind!r}. {choices(kind, _LAYOUTS)}")
    arguments, example = _LAYOUTS[kind]
    if not re.fullmatch(re.escape(kind) + arguments, text):
        raise CheckpointError(f"The layout {text!r} is not of the form {kind + example!r}.")
    return kind, rest
