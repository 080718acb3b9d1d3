"""Selects parts of a tree by path, such as "params/encoder", for the argument `only=`."""

import dataclasses
from collections.abc import Collection, Hashable, Iterator, Mapping

from jaxckpt._errors import NotFoundError, choices
from jaxckpt._tree.nodes import Branch, Node, Path, path_name


@dataclasses.dataclass(frozen=True)
class Selection:
    """The leaves at or below any of the paths in `names`.

    Paths are compared as strings, because a key may itself contain slashes, as Haiku's keys do.
    """

    names: frozenset[str]

    def covers(self, path: Path) -> bool:
        """Whether every leaf at or below `path` is selected."""
        name = path_name(path)
        ends = (index for index, character in enumerate(f"{name}/") if character == "/")
        return any(name[:end] in self.names for end in ends)

    def touches(self, path: Path) -> bool:
        """Whether `path` is selected, or leads to a path that is."""
        start = f"{path_name(path)}/"
        return self.covers(path) or any(name.startswith(start) for name in self.names)

    def part_of(self, node: Node, path: Path = ()) -> Node:
        """Returns the selected part of a tree. A partly selected container becomes a dict."""
        if not isinstance(node, Branch) or node.kind == "variable" or (path and self.covers(path)):
            return node
        children = {
            key: self.part_of(child, (*path, key))
            for key, child in node.children.items()
            if self.touches((*path, key))
        }
        return Branch("state" if node.kind == "state" else "dict", children)

    def left_out(self, node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
        """Yields the largest subtrees in which nothing is selected, with their paths."""
        if path and not self.touches(path):
            yield path, node
        elif not (path and self.covers(path)):
            for key, child in _named_children(node).items():
                yield from self.left_out(child, (*path, key))

    def check_within(self, trees: Collection[Node], label: str) -> None:
        """Raises `NotFoundError` if a selected path exists in none of `trees`."""
        for name in sorted(self.names):
            known = [path for tree in trees for path in _paths_toward(name, tree, ())]
            if not any(f"{path}/".startswith(f"{name}/") for path in known):
                raise NotFoundError(
                    f"{label} has no {name!r}. {choices(name, dict.fromkeys(known))}"
                )


def node_at(node: Node, path: Path) -> Node | None:
    """Returns the node at `path`, or None if there is none."""
    for key in path:
        found = _named_children(node).get(key)
        if found is None:
            return None
        node = found
    return node


def _named_children(node: Node) -> Mapping[Hashable, Node]:
    """Returns the children that a path can name. A variable's "value" is not part of a path."""
    if not isinstance(node, Branch):
        return {}
    if node.kind == "variable":
        return _named_children(node.children["value"]) if node.children else {}
    return node.children


def _paths_toward(name: str, node: Node, path: Path) -> Iterator[str]:
    """Yields the paths of the children of each container on the way to `name`."""
    for key, child in _named_children(node).items():
        here = path_name((*path, key))
        yield here
        if name.startswith(f"{here}/"):
            yield from _paths_toward(name, child, (*path, key))
