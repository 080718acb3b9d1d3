"""The tree that Orbax is given: the user's own, but for what Orbax cannot hold."""

import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from jaxckpt._tree.constants import decode_constant, encode_constant
from jaxckpt._tree.dtypes import HostArray, as_bytes
from jaxckpt._tree.nodes import Array, Branch, Constant, Node

_NATIVE_DTYPES = re.compile(
    r"bool|u?int(8|16|32|64)|int[24]|b?float16|float(32|64)|complex(64|128)|float4_e2m1fn"
    r"|float8_(e3m4|e4m3b11fnuz|e4m3fn|e4m3fnuz|e5m2|e5m2fnuz|e8m0fnu)"
)
# Orbax uses a leaf's name as a path, which is normalised on the way to the store.
_BREAKS_PATHS = re.compile(r"(^|/)\.{0,2}(/|\Z)|[\\\0\ud800-\udfff]|(^|/)\.zarray")


def orbax_tree(items: Mapping[str, Node], leaf: Callable[[Array], Any]) -> dict[str, Any]:
    """Returns the tree for Orbax, with `leaf(array)` in place of each array that has values."""
    single = items.get("tree")
    if isinstance(single, Branch) and single.children and single.kind not in ("list", "tuple"):
        return dict(_convert(single, leaf))
    return {name: _convert(node, leaf) for name, node in items.items()}


def _convert(node: Node, leaf: Callable[[Array], Any], path: str = "") -> Any:
    if isinstance(node, Array):
        return leaf(node) if node.nbytes else None
    if isinstance(node, Constant):
        value = _constant(node.value)
        # Orbax files a string under its path as a JSON pointer, in which these two are special.
        if isinstance(value, str) and ("~" in path or "/" in path):
            return np.frombuffer(value.encode(), np.uint8) if value else None
        return value
    if node.kind in ("list", "tuple"):
        return [_convert(child, leaf, path) for child in node.children.values()]
    if node.kind in ("none", "namedtuple") and not node.children:
        return None
    names = _names(node)
    return {
        names[key]: _convert(child, leaf, path + names[key]) for key, child in node.children.items()
    }


def _constant(value: Any) -> Any:
    """jaxckpt reads constants from the manifest. This copy is for readers of the Orbax files."""
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**63 else hex(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str):
        return str.encode(value, errors="backslashreplace").decode()
    return np.asarray(value) if isinstance(value, complex) else repr(bytes(value))


def _names(node: Branch) -> dict[Hashable, str]:
    """Returns a name for each key, such that no two paths are equal once joined with dots."""
    names: dict[Hashable, str] = {}
    taken: dict[str, Node] = {}
    # Strings and short names choose first, so `0` yields to `"0"`, and `"a.b"` to `"a"`.
    for key in sorted(node.children, key=lambda k: (_text(k).count("."), not isinstance(k, str))):
        name = _text(key)
        prefixes = (name[: dot.start()] for dot in re.finditer(r"\.", name))
        if _BREAKS_PATHS.search(name) or any(isinstance(taken.get(p), Branch) for p in prefixes):
            escaped = re.sub(r"[./\\\0\ud800-\udfff]", lambda m: f"%{ord(m[0]):02X}", name)
            name = escaped or "%"
        while name in taken:
            name += "~"
        names[key], taken[name] = name, node.children[key]
    return names


def _text(key: Any) -> str:
    """Spells a key the same before and after its trip through the manifest."""
    return key if type(key) is str else str(decode_constant(encode_constant(key)))


def to_orbax(node: Array, array: HostArray) -> HostArray:
    """Returns the array, or its bytes if Orbax does not know its dtype."""
    if node.kind == "key" or _NATIVE_DTYPES.fullmatch(node.dtype):
        return array
    return as_bytes(array)


def from_orbax(node: Array, array: HostArray) -> HostArray:
    """The inverse of `to_orbax`."""
    return as_bytes(np.asarray(array)).view(node.stored_dtype).reshape(node.stored_shape)
