"""State dicts whose tensors are read on demand, and the dotted keys that pick a part of one."""

import re
from collections.abc import Hashable, Iterator, Mapping

from jaxckpt._errors import NotFoundError, choices, count
from jaxckpt._formats.source import Source
from jaxckpt._tree.dtypes import HostArray
from jaxckpt._tree.nodes import Array, Branch, Node


class LazyTensors(Mapping[str, HostArray]):
    """Tensors by name. Each look-up reads that tensor from the file, and nothing is cached."""

    def __init__(self, label: str, tensors: Mapping[str, Array]) -> None:
        self._label = label
        self._tensors = tensors

    def __getitem__(self, name: str) -> HostArray:
        tensor = self._tensors[name]
        return Source(self._label, tensor).lookup()(tensor)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<{count(len(self), 'tensor')} in {self._label}>"


def unread(weights: LazyTensors) -> tuple[str, Mapping[str, Array]]:
    """Returns the label of `weights`, and the nodes of its tensors."""
    return weights._label, weights._tensors


def descend(node: Node, key: str, label: str) -> Node:
    """Returns the subtree at a dotted key, which may be a prefix of a state dict's names."""
    children = {str(k): v for k, v in node.children.items()} if isinstance(node, Branch) else {}
    if key in children:
        return children[key]
    for name in sorted(children, key=len, reverse=True):
        if key.startswith(f"{name}."):
            return descend(children[name], key.removeprefix(f"{name}."), label)
    for names in (list(children), unwrapped(list(children))):
        below: dict[Hashable, Node] = {
            name.removeprefix(f"{key}."): child
            for name, child in zip(names, children.values(), strict=True)
            if name.startswith(f"{key}.")
        }
        if below:
            return Branch("dict", below)
    known = list(dict.fromkeys(name.partition(".")[0] for name in children))
    raise NotFoundError(f"{label} has nothing under {key!r}. {choices(key, known[:50])}")


def unwrapped(names: list[str]) -> list[str]:
    """Removes the prefixes of `torch.compile` and `DataParallel`, unless names would collide.

    `_orig_mod.` is removed anywhere in a name, and `module.` only if every name starts with it.
    """
    plain = [re.sub(r"(?<![^.])_orig_mod\.", "", name) for name in names]
    while plain and all(name.startswith("module.") for name in plain):
        plain = [name.removeprefix("module.") for name in plain]
    return plain if len(set(plain)) == len(names) else names
