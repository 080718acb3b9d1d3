"""Parses the `layouts` argument of `from_torch`, which joins `rename` and `skip`."""

import dataclasses
import re
from collections.abc import Iterable, Mapping

from jaxckpt._errors import CheckpointError, choices
from jaxckpt._loading.rules import NameRules, component_regex, matches_any
from jaxckpt._models.weights import WeightLeaf

# Each layout, with a regex for its arguments.
_LAYOUTS = {
    "linear": "",
    "in_out": "",
    "conv": "",
    "conv_transpose": "",
    "transpose_kernel": "",
    "flatten": r":[1-9]\d*",
    "unflatten": r":[1-9]\d*",
    "split": r":[^:,]+(,[^:,]+)+(:[1-9]\d*)?",
    "join": r":[^:,]+(,[^:,]+)+(:[1-9]\d*)?",
}


@dataclasses.dataclass(frozen=True)
class ConversionRules(NameRules):
    """The name rules, with the entries of `layouts`.

    Attributes:
        layouts: For each entry: a regex for its layers, the layout's name, and the text after ":".
    """

    layouts: list[tuple[re.Pattern[str], str, str]]

    @staticmethod
    def with_layouts(rules: NameRules, layouts: Mapping[str, str] | None) -> "ConversionRules":
        if not isinstance(layouts, Mapping | None):
            raise CheckpointError(f"layouts takes a dict from regex to layout, not {layouts!r}.")
        parsed = [
            (component_regex(pattern, "layouts"), *_layout(text))
            for pattern, entries in (layouts or {}).items()
            for text in str(entries).split()
        ]
        return ConversionRules(rules.renames, rules.skips, parsed)

    def layouts_for(self, *names: str) -> dict[str, str]:
        """Returns the layouts given for a layer with any of these names, with their arguments."""
        return {kind: rest for pattern, kind, rest in self.layouts if matches_any(pattern, names)}

    def check_layouts(self, tensors: Iterable[str], leaves: Iterable[WeightLeaf]) -> None:
        """Raises if an entry matches no layer, since a typo in it could give wrong weights."""
        names = self.spellings(tensors, leaves)
        names += [name.removesuffix("_weight") for name in self.spellings(tensors, ())]
        for pattern, kind, _ in self.layouts:
            if not matches_any(pattern, names):
                raise CheckpointError(f"layouts has an entry for {kind!r} that matches no layer.")


def _layout(text: str) -> tuple[str, str]:
    kind, _, rest = text.partition(":")
    if kind not in _LAYOUTS:
        raise CheckpointError(f"There is no layout {kind!r}. {choices(kind, _LAYOUTS)}")
    if not re.fullmatch(kind + _LAYOUTS[kind], text):
        example = {"": "", _LAYOUTS["flatten"]: ":16"}.get(_LAYOUTS[kind], ":query,key,value")
        raise CheckpointError(f"The layout {text!r} is not of the form {kind + example!r}.")
    return kind, rest
