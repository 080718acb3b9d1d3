"""Parts of a tree, named by paths such as `params/encoder`."""

import dataclasses
from collections.abc import Collection, Hashable, Iterator, Mapping

from jaxckpt._errors import NotFoundError, choices
from jaxckpt._tree.nodes import Branch, Node, Path, path_name


@dataclasses.dataclass(frozen=True)
class Selection:
    """The leaves at or below some paths. A key may have slashes of its own, as Haiku's do."""

    names: frozenset[str]

    def covers(self, path: Path) -> bool:
        """Whether everything at `path` is selected."""
        name = path_name(path)
        ends = (index for index, character in enumerate(f"{name}/") if character == "/")
        return any(name[:end] in self.names for end in ends)

    def touches(self, path: Path) -> bool:
        """Whether anything at `path` is selected."""
        start = f"{path_name(path)}/"
        return self.covers(path) or any(name.startswith(start) for name in self.names)

    def part_of(self, node: Node, path: Path = ()) -> Node:
        """Returns the selected part of a stored tree. A container that is cut becomes a dict."""
        if not isinstance(node, Branch) or node.kind == "variable" or (path and self.covers(path)):
            return node
        children = {
            key: self.part_of(child, (*path, key))
            for key, child in node.children.items()
            if self.touches((*path, key))
        }
        return Branch("state" if node.kind == "state" else "dict", children)

    def left_out(self, node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
        """Yields the largest parts of a tree of which nothing is selected."""
        if path and not self.touches(path):
            yield path, node
        elif not (path and self.covers(path)):
            for key, child in _named_children(node).items():
                yield from self.left_out(child, (*path, key))

    def check_within(self, trees: Collection[Node], label: str) -> None:
        """Raises `NotFoundError` for a path that none of the trees has."""
        for name in sorted(self.names):
            known = [path for tree in trees for path in _paths_toward(name, tree, ())]
            if not any(f"{path}/".startswith(f"{name}/") for path in known):
                raise NotFoundError(
                    f"{label} has no {name!r}. {choices(name, dict.fromkeys(known))}"
                )


def node_at(node: Node, path: Path) -> Node | None:
    """Returns what a tree has at a path, if anything."""
    for key in path:
        found = _named_children(node).get(key)
        if found is None:
            return None
        node = found
    return node


def _named_children(node: Node) -> Mapping[Hashable, Node]:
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
