"""The caller's `rename`, `skip`, `layouts` and `tied`."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from jaxckpt._errors import CheckpointError, choices
from jaxckpt.convert._target import Leaf

Regex: TypeAlias = str | re.Pattern[str]
Renames: TypeAlias = Iterable[tuple[Regex, Any]] | Mapping[str, Any]
Skips: TypeAlias = Regex | Iterable[Regex]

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
class Rules:
    renames: list[tuple[re.Pattern[str], Any]]
    skips: Callable[..., bool]
    layouts: list[tuple[re.Pattern[str], str, str]]

    @staticmethod
    def of(rename: Renames, skip: Skips, layouts: Mapping[str, str] | None) -> "Rules":
        pairs: list[Any] = list(rename.items() if isinstance(rename, Mapping) else rename or ())
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise CheckpointError(f"rename takes a list of (regex, replacement), not {rename!r}.")
        if not isinstance(layouts, Mapping | None):
            raise CheckpointError(f"layouts takes a dict from regex to layout, not {layouts!r}.")
        return Rules(
            [(_compiled(pattern, "rename"), replacement) for pattern, replacement in pairs],
            name_matcher(skip, "skip"),
            [
                (_whole_components(pattern, "layouts"), *_layout(text))
                for pattern, entries in (layouts or {}).items()
                for text in str(entries).split()
            ],
        )

    def renamed(self, name: str) -> str:
        for pattern, replacement in self.renames:
            try:
                name = pattern.sub(replacement, name)
            except (re.error, IndexError, TypeError) as error:
                raise CheckpointError(
                    f"rename has the bad replacement {replacement!r}: {error}."
                ) from None
        return name

    def skips_leaf(self, leaf: Leaf) -> bool:
        return self.skips(*_spellings(leaf))

    def skips_tensor(self, name: str) -> bool:
        return self.skips(name, self.renamed(name))

    def layouts_for(self, *names: str) -> dict[str, str]:
        """Returns each kind of layout that is given for a layer, with its arguments."""
        return {kind: rest for pattern, kind, rest in self.layouts if _matches(pattern, names)}

    def check_layouts(self, tensors: Iterable[str], leaves: Iterable[Leaf]) -> None:
        """Refuses an entry that matches nothing, since a typo there would change values."""
        names = [spelling for name in tensors for spelling in (name, self.renamed(name))]
        names += [name.removesuffix("_weight") for name in names]
        names += [spelling for leaf in leaves for spelling in _spellings(leaf)]
        for pattern, kind, _ in self.layouts:
            if not _matches(pattern, names):
                raise CheckpointError(f"layouts has an entry for {kind!r} that matches no layer.")


def name_matcher(given: Skips, argument: str) -> Callable[..., bool]:
    """Returns a test of whether one of the regexes matches whole components of a name given."""
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    patterns = [_whole_components(pattern, argument) for pattern in listed if pattern is not None]
    return lambda *names: any(_matches(pattern, names) for pattern in patterns)


def _spellings(leaf: Leaf) -> tuple[str, str]:
    return leaf.name, "/".join(leaf.parts)


def _matches(pattern: re.Pattern[str], names: Iterable[str]) -> bool:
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


def _whole_components(pattern: Any, argument: str) -> re.Pattern[str]:
    given = _compiled(pattern, argument)
    # Flags such as (?i) are in `given.flags`, and may stand only at the start.
    text = re.sub(r"^\(\?[a-zA-Z]+\)", "", given.pattern)
    return re.compile(rf"(?<![^./])(?:{text})(?:(?![^./])|(?<=[./]))", given.flags)


def _layout(text: str) -> tuple[str, str]:
    kind, _, rest = text.partition(":")
    if kind not in _LAYOUTS:
        raise CheckpointError(f"There is no layout {kind!r}. {choices(kind, _LAYOUTS)}")
    if not re.fullmatch(kind + _LAYOUTS[kind], text):
        example = {"": "", _LAYOUTS["flatten"]: ":16"}.get(_LAYOUTS[kind], ":query,key,value")
        raise CheckpointError(f"The layout {text!r} is not of the form {kind + example!r}.")
    return kind, rest
