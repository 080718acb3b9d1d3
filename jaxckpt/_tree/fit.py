"""Lays a stored tree over a template, and lists where the two differ."""

import dataclasses
import re
from collections.abc import Collection, Hashable
from typing import Literal, TypeAlias

from jaxckpt._errors import CheckpointError, MismatchError, choices, columns, count
from jaxckpt._tree.nodes import (
    Array,
    Branch,
    Constant,
    Node,
    Path,
    child_path,
    leaves,
    path_name,
    type_name,
)

Dtypes: TypeAlias = Literal["match", "saved", "cast"]
_SEQUENCES = ("list", "tuple")


def check_dtypes(dtypes: object) -> None:
    if dtypes not in (known := ("match", "saved", "cast")):
        raise CheckpointError(f"dtypes={dtypes!r} is not an option. {choices(dtypes, known)}")


@dataclasses.dataclass(frozen=True)
class Difference:
    path: Path
    cause: Literal["missing", "unexpected", "shape", "dtype"]
    saved: Node | None
    wanted: Node | None

    def __str__(self) -> str:
        saved = "not saved" if self.saved is None else f"saved {type_name(self.saved)}"
        wanted = "not wanted" if self.wanted is None else f"wanted {type_name(self.wanted)}"
        return f"{saved}, {wanted}"


@dataclasses.dataclass
class Fitting:
    """One comparison of stored nodes with a template's.

    Attributes:
        loose: Whether the source is of a format that forgets the types of keys and containers.
        targets: For each stored array that was placed, the template leaf that it goes to.
        differences: Everything that did not fit.
    """

    dtypes: Dtypes = "match"
    loose: bool = False
    targets: dict[Array, Array] = dataclasses.field(default_factory=dict)
    differences: list[Difference] = dataclasses.field(default_factory=list)

    def fit(self, saved: Node, wanted: Node, path: Path = ()) -> Node:
        """Returns the template's containers around the stored leaves."""
        if _is_variable(wanted):
            assert isinstance(wanted, Branch)
            value = self.fit(_unboxed(saved), wanted.children["value"], path)
            return dataclasses.replace(wanted, children={"value": value})
        if _is_variable(saved) and not _is_box(wanted):
            return self.fit(_unboxed(saved), wanted, path)
        if isinstance(saved, Branch) and isinstance(wanted, Branch):
            return self._fit_branch(saved, wanted, path)
        if isinstance(saved, Array) and isinstance(wanted, Array):
            self._fit_array(saved, wanted, path)
        elif not _constants_match(saved, wanted):
            self.differences.append(Difference(path, "shape", saved, wanted))
        return saved

    def _fit_branch(self, saved: Branch, wanted: Branch, path: Path) -> Node:
        stored = self._rekeyed(saved, wanted)
        children = {}
        for key, template in wanted.children.items():
            here = child_path(path, wanted.kind, key)
            if key in stored:
                children[key] = self.fit(stored[key], template, here)
            elif self.loose and not any(leaves(template)):
                children[key] = template
            else:
                self.missing(template, here)
        for key, child in stored.items():
            if key not in wanted.children and (not self.loose or any(leaves(child))):
                self.differences += [
                    Difference(at, "unexpected", leaf, None)
                    for at, leaf in _leaves_or_itself(child, (*path, key))
                ]
        return dataclasses.replace(wanted, children=children)

    def missing(self, wanted: Node, path: Path) -> None:
        """Records that nothing is stored for `wanted`."""
        self.differences += [
            Difference(at, "missing", None, leaf) for at, leaf in _leaves_or_itself(wanted, path)
        ]

    def _rekeyed(self, saved: Branch, wanted: Branch) -> dict[Hashable, Node]:
        """Returns the stored children under the keys that the template has for them."""
        stored = saved.children
        if not self.loose or stored.keys() == wanted.children.keys():
            return stored
        names = {str(key): key for key in wanted.children}
        if wanted.kind == "namedtuple" and len(stored) == len(names):
            positions = [str(index) for index in range(len(names))]
            if saved.kind in _SEQUENCES or set(stored) == set(positions):
                names = dict(zip(positions, wanted.children, strict=True))
        stored = _nested(stored, names)
        rekeyed = {names.get(str(key), key): child for key, child in stored.items()}
        unambiguous = len(names) == len(wanted.children) and len(rekeyed) == len(stored)
        return rekeyed if unambiguous else stored

    def _fit_array(self, saved: Array, wanted: Array, path: Path) -> None:
        convertible = self.dtypes == "saved" or (
            self.dtypes == "cast" and "key" not in (saved.kind, wanted.kind)
        )
        if saved.shape != wanted.shape:
            self.differences.append(Difference(path, "shape", saved, wanted))
        elif saved.dtype != wanted.dtype and not convertible:
            self.differences.append(Difference(path, "dtype", saved, wanted))
        elif self.dtypes == "cast" or saved.dtype == wanted.dtype:
            self.targets[saved] = wanted
        else:
            self.targets[saved] = dataclasses.replace(wanted, dtype=saved.dtype)

    def check(self, source: str, template: str, advice: str) -> None:
        """Raises one `MismatchError` that lists every difference, if there is any."""
        if not self.differences:
            return
        if all(difference.cause == "dtype" for difference in self.differences):
            advice = 'Pass dtypes="saved" to keep the stored dtypes, or "cast" to convert them.'
        names = [path_name(difference.path) for difference in self.differences]
        if len(set(names)) < len(names):
            advice = f'Keys are told apart by type as well: 0 is not "0". {advice}'
        rows = list(zip(names, map(str, self.differences), strict=True))
        raise MismatchError(
            f"{source} does not fit {template} in {count(len(rows), 'place')}:\n"
            f"{columns(rows)}\n{advice}"
        )


def _nested(stored: dict[Hashable, Node], names: Collection[str]) -> dict[Hashable, Node]:
    """Groups flat keys, such as an .npz's `dense/kernel`, under those `names` that start them."""
    result: dict[Hashable, Node] = {}
    groups: dict[str, dict[Hashable, Node]] = {}
    for key, child in stored.items():
        text = key if isinstance(key, str) and key not in names else ""
        cuts = [cut.start() for cut in re.finditer("[/.]", text) if text[: cut.start()] in names]
        if cuts and text[: cuts[-1]] not in stored:
            groups.setdefault(text[: cuts[-1]], {})[text[cuts[-1] + 1 :]] = child
        else:
            result[key] = child
    result.update((name, Branch("dict", group)) for name, group in groups.items())
    return (
        result
        if sum(map(len, groups.values())) - len(groups) + len(result) == len(stored)
        else stored
    )


def _is_variable(node: Node) -> bool:
    return isinstance(node, Branch) and node.kind == "variable"


def _is_box(node: Node) -> bool:
    """Whether `node` is an NNX variable, or the `{"value": x}` that other tools store for one."""
    return isinstance(node, Branch) and list(node.children) == ["value"]


def _unboxed(node: Node) -> Node:
    return node.children["value"] if isinstance(node, Branch) and _is_box(node) else node


def _leaves_or_itself(node: Node, path: Path) -> list[tuple[Path, Node]]:
    return [*leaves(node, path)] or [(path, node)]


def _constants_match(saved: Node, wanted: Node) -> bool:
    """A Python number matches any scalar; any other constant matches one of its own type."""
    if _is_number(saved) and _is_number(wanted):
        return True
    if isinstance(saved, Constant) and isinstance(wanted, Constant):
        first, second = saved.value, wanted.value
        return isinstance(first, type(second)) or isinstance(second, type(first))
    return False


def _is_number(node: Node) -> bool:
    if isinstance(node, Array):
        return node.shape == () and node.kind != "key" and node.stored_dtype.kind not in "SUMm"
    return isinstance(node, Constant) and isinstance(node.value, int | float | complex)
