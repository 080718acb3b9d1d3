"""Parses the `rename` and `skip` arguments, and other regexes over the names of weights."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from jaxckpt._errors import CheckpointError, choices, warn
from jaxckpt._models.weights import WeightLeaf

Regex: TypeAlias = str | re.Pattern[str]
Renames: TypeAlias = Iterable[tuple[Regex, Any]] | Mapping[str, Any]
Skips: TypeAlias = Regex | Iterable[Regex]


@dataclasses.dataclass(frozen=True)
class NameRules:
    """The caller's `rename` and `skip`.

    Attributes:
        renames: Each regex with its replacement, in the order in which they apply.
        skips: The compiled form of each regex in `skip`, by the regex as it was given.
    """

    renames: list[tuple[re.Pattern[str], Any]]
    skips: dict[Regex, re.Pattern[str]]

    @staticmethod
    def of(rename: Renames, skip: Skips) -> "NameRules":
        pairs: list[Any] = list(rename.items() if isinstance(rename, Mapping) else rename or ())
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise CheckpointError(f"rename takes a list of (regex, replacement), not {rename!r}.")
        renames = [(_compiled(pattern, "rename"), replacement) for pattern, replacement in pairs]
        return NameRules(renames, component_regexes(skip, "skip"))

    def renamed(self, name: str) -> str:
        for pattern, replacement in self.renames:
            try:
                name = pattern.sub(replacement, name)
            except (re.error, IndexError, TypeError) as error:
                raise CheckpointError(
                    f"rename has the bad replacement {replacement!r}: {error}."
                ) from None
        return name

    def skips_leaf(self, leaf: WeightLeaf) -> bool:
        return any(matches_any(skip, leaf_spellings(leaf)) for skip in self.skips.values())

    def skips_tensor(self, name: str) -> bool:
        spellings = name, self.renamed(name)
        return any(matches_any(skip, spellings) for skip in self.skips.values())

    def spellings(self, tensors: Iterable[str], leaves: Iterable[WeightLeaf]) -> list[str]:
        """Returns every name by which a regex can select one of these tensors or leaves."""
        names = [spelling for name in tensors for spelling in (name, self.renamed(name))]
        return names + [spelling for leaf in leaves for spelling in leaf_spellings(leaf)]

    def warn_of_unmatched_skips(self, tensors: Iterable[str], leaves: Iterable[WeightLeaf]) -> None:
        """Warns of a likely typo, which would load the weights that were meant to be left out."""
        names = self.spellings(tensors, leaves) if self.skips else []
        for given, pattern in self.skips.items():
            if not matches_any(pattern, names):
                components = dict.fromkeys(re.split("[./]", "/".join(names)))
                warn(
                    f"skip={given!r} leaves nothing out: it matches no whole component of a name "
                    f"in the source or the target. {choices(given, components)}"
                )


def component_regexes(given: Skips, argument: str) -> dict[Regex, re.Pattern[str]]:
    """Returns the `component_regex` of each regex that is given, by that regex.

    Args:
        given: One regex, or several.
        argument: The name of the user's argument, for errors.
    """
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return {regex: component_regex(regex, argument) for regex in listed if regex is not None}


def leaf_spellings(leaf: WeightLeaf) -> tuple[str, str]:
    """Returns a leaf's path with its collection, and without."""
    return leaf.name, "/".join(leaf.parts)


def matches_any(pattern: re.Pattern[str], names: Iterable[str]) -> bool:
    """Whether `pattern` matches one of `names`, with dots and slashes interchangeable."""
    return any(
        pattern.search(spelling)
        for name in names
        for spelling in (name, name.replace("/", "."), name.replace(".", "/"))
    )


def _compiled(pattern: Any, argument: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, TypeError) as error:
        raise CheckpointError(f"{argument} has the bad regex {pattern!r}: {error}.") from None


def component_regex(pattern: Any, argument: str) -> re.Pattern[str]:
    """Compiles a regex so that it starts and ends only at a dot, a slash or an end of the name."""
    given = _compiled(pattern, argument)
    # Flags such as (?i) are in `given.flags`, and are allowed only at the start of a regex.
    text = re.sub(r"^\(\?[a-zA-Z]+\)", "", given.pattern)
    return re.compile(rf"(?<![^./])(?:{text})(?:(?![^./])|(?<=[./]))", given.flags)
