"""What `describe` returns."""

import dataclasses
from collections.abc import Iterator, Mapping

from jaxckpt._display import html_table, size_text
from jaxckpt._errors import columns, count
from jaxckpt._formats.source import Source
from jaxckpt._tree.nodes import Array, leaves, path_name, type_name


@dataclasses.dataclass(frozen=True)
class LeafInfo:
    """One leaf of a `Description`.

    Attributes:
        path: The leaf's keys, joined with `/`.
        shape: The array's shape, or `()` for a Python value.
        dtype: The array's dtype, or the name of a Python value's type.
        nbytes: The array's size, or 0 for a Python value.

    Example:
        >>> jaxckpt.save("weights", {"w": jnp.ones(2)})
        >>> jaxckpt.describe("weights")["w"]
        LeafInfo(path='w', shape=(2,), dtype='float32', nbytes=8)
    """

    path: str
    shape: tuple[int, ...]
    dtype: str
    nbytes: int


class Description(Mapping[str, LeafInfo]):
    """What `describe` returns: a mapping from each leaf's path to a `LeafInfo`. Prints as a table.

    Example:
        >>> jaxckpt.save("weights", {"w": jnp.ones(2), "step": 3})
        >>> description = jaxckpt.describe("weights")
        >>> list(description), description.nbytes
        (['w', 'step'], 8)
    """

    def __init__(self, source: Source) -> None:
        self._label = source.label
        self._leaves: dict[str, LeafInfo] = {}
        self._types: list[str] = []
        for path, leaf in leaves(source.root):
            name = path_name(path)
            if name in self._leaves:
                # As for `0` beside `"0"`, or `"a/b"` beside `"a"` and `"b"`.
                name = "".join(f"[{key!r}]" for key in path)
            self._types.append(type_name(leaf))
            self._leaves[name] = (
                LeafInfo(name, leaf.shape, leaf.dtype, leaf.nbytes)
                if isinstance(leaf, Array)
                else LeafInfo(name, (), type_name(leaf), 0)
            )

    @property
    def nbytes(self) -> int:
        """The size of all the arrays."""
        return sum(leaf.nbytes for leaf in self._leaves.values())

    def __getitem__(self, path: str) -> LeafInfo:
        return self._leaves[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._leaves)

    def __len__(self) -> int:
        return len(self._leaves)

    def _title(self) -> str:
        return f"{self._label}: {count(len(self), 'value')}, {size_text(self.nbytes)}"

    def _repr_html_(self) -> str:
        sizes = [size_text(leaf.nbytes) if leaf.nbytes else "" for leaf in self._leaves.values()]
        rows = zip(self._leaves, self._types, sizes, strict=True)
        return html_table(self._title(), ["path", "type", "size"], rows)

    def __repr__(self) -> str:
        width = max(map(len, self._types), default=0)
        rows = [
            (leaf.path, f"{kind:<{width}}  {size_text(leaf.nbytes):>10}" if leaf.nbytes else kind)
            for leaf, kind in zip(self._leaves.values(), self._types, strict=True)
        ]
        return f"{self._title()}\n{columns(rows, None)}".rstrip()
