"""The description of a tree: its containers, and each leaf's shape and type."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxckpt._tree.dtypes import dtype_from_name

Path: TypeAlias = tuple[Hashable, ...]
ArrayKind: TypeAlias = Literal["jax", "numpy", "scalar", "key"]
BranchKind: TypeAlias = Literal[
    "none",
    "list",
    "tuple",
    "namedtuple",
    "dict",
    "ordered",
    "frozen",
    "state",
    "variable",
    "object",
]

MAX_DEPTH = 100


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Array:
    """An array leaf. It hashes by identity, so that it can key its own data.

    Attributes:
        dtype: A name from `dtype_name`, or that of a PRNG key type, such as `key<fry>`.
        kind: What it comes back as: a JAX array, a NumPy array, a NumPy scalar or a PRNG key.
        impl: For a key, the generator's name.
        words: For a key, how many uint32 values each element takes.
        origin: The live array that this describes, or a function that reads it from a file.
        stands_for: The container of scalars that it is stored in place of. See `stacking`.
    """

    shape: tuple[int, ...]
    dtype: str
    kind: ArrayKind
    weak: bool = False
    impl: str = ""
    words: int = 0
    origin: Any = None
    stands_for: "Branch | None" = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape, self.words) if self.kind == "key" else self.shape

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        return dtype_from_name("uint32" if self.kind == "key" else self.dtype)

    @property
    def is_inexact(self) -> bool:
        """Whether it is floating or complex."""
        return _is_inexact(self.stored_dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored_shape) * self.stored_dtype.itemsize


@functools.lru_cache(maxsize=256)
def _is_inexact(dtype: np.dtype[Any]) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Constant:
    """A leaf that is no array, held by value.

    Attributes:
        is_code: In a template, whether it is a function or the like, which is never stored.
    """

    value: Any
    is_code: bool = False


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Branch:
    """A container. `None` is one with no children, as it is to JAX.

    Attributes:
        details: What rebuilding it takes beyond its kind: a class name, a variable's metadata.
        origin: The live container that this describes.
        role: In a template, what sets it apart from a plain container. A `graph` is an NNX module,
            whose empty attributes need not be stored. A `stateful` object, such as an iterator,
            takes whatever was stored for it.
        identity: In a template, a key that all places of one shared object have in common.
    """

    kind: BranchKind
    children: dict[Hashable, "Node"]
    details: dict[str, Any] | None = None
    origin: Any = None
    role: Literal["graph", "stateful"] | None = None
    identity: Hashable = None

    def map_children(self, function: Callable[["Node"], "Node"]) -> "Branch":
        """Returns a copy of this branch with `function` applied to each child."""
        children = {key: function(child) for key, child in self.children.items()}
        return dataclasses.replace(self, children=children)


Node: TypeAlias = Array | Constant | Branch
Data: TypeAlias = Mapping[Array, np.ndarray[Any, Any]]

NONE = Branch("none", {})


def is_none(node: Node) -> bool:
    return isinstance(node, Branch) and node.kind == "none"


def child_path(path: Path, kind: BranchKind, key: Hashable) -> Path:
    """Extends a path. An NNX variable goes by its own name, with no `value` after it."""
    return path if kind == "variable" else (*path, key)


def leaves(node: Node, path: Path = ()) -> Iterator[tuple[Path, Array | Constant]]:
    """Yields every leaf with its path, in stored order."""
    if isinstance(node, Branch):
        for key, child in node.children.items():
            yield from leaves(child, child_path(path, node.kind, key))
    else:
        yield path, node


def arrays_at(node: Node, path: Path = ()) -> Iterator[tuple[Path, Array]]:
    """Yields every array with its path, in stored order."""
    return ((at, leaf) for at, leaf in leaves(node, path) if isinstance(leaf, Array))


def arrays(node: Node) -> list[Array]:
    """Returns the array leaves in stored order."""
    if not isinstance(node, Branch):
        return [node] if isinstance(node, Array) else []
    found: list[Array] = []
    for child in node.children.values():
        found += (child,) if isinstance(child, Array) else arrays(child)
    return found


def path_name(path: Path) -> str:
    """Returns the name by which users know a leaf: `params/head/kernel`."""
    return "/".join(map(str, path)) if path else "(root)"


def type_name(node: Node) -> str:
    """Returns a node's type as errors show it: `float32[128,10]`, `int`, `a dict of 3`."""
    if isinstance(node, Array):
        return f"{node.dtype}[{','.join(map(str, node.shape))}]"
    if isinstance(node, Constant):
        return type(node.value).__name__
    if node.kind == "none":
        return "None"
    if node.role == "stateful":
        return type(node.origin).__name__
    noun = node.kind if node.kind in ("list", "tuple", "namedtuple") else "dict"
    return f"a {noun} of {len(node.children)}"
