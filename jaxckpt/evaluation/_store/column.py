"""One column of a reader, which acts as the array that it holds."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, overload

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jaxckpt._display import printable
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._store.selection import SelectedRows

_BinaryMethod: TypeAlias = Callable[["PredictionColumn", Any], HostArray]

# These would change a temporary copy, and seem to have worked.
_IN_PLACE_METHODS = ("fill", "partition", "put", "resize", "setfield", "setflags", "sort")


def _unary(function: Callable[[Any], Any]) -> Callable[["PredictionColumn"], HostArray]:
    return lambda column: function(column[:])


def _binary(function: Callable[[Any, Any], Any]) -> _BinaryMethod:
    return lambda column, other: function(column[:], _loaded(other))


def _both_ways(function: Callable[[Any, Any], Any]) -> tuple[_BinaryMethod, _BinaryMethod]:
    """Returns an operator's method, and its method for a column on the right."""
    return _binary(function), _binary(lambda array, other: function(other, array))


def _loaded(value: Any) -> Any:
    return value[:] if isinstance(value, PredictionColumn) else value


class PredictionColumn:
    """One column of a `PredictionReader`, which `reader[name]` returns.

    It acts as a read-only NumPy array: in comparisons and arithmetic, with methods such as `mean`,
    as an index, and as an argument to NumPy, JAX and pandas. Each such use reads the whole column.
    Indexing it with an integer, a slice, a list or a mask reads only those rows. To index a
    JAX array or a DataFrame, which accept only real arrays, use `column[:]`.

    Attributes:
        shape: The shape of the whole column, with the rows first.
        dtype: The dtype of the arrays that it returns.
        ndim, size, nbytes: As for an array. None of these attributes reads any rows.

    Example:
        >>> with jaxckpt.PredictionWriter("runs/a", "eval_test") as writer:
        ...     writer.append({"logits": np.eye(3), "labels": [0, 1, 1]})
        >>> reader = jaxckpt.PredictionReader("runs/a", "eval_test")
        >>> reader["logits"].shape, reader["logits"][1]
        ((3, 3), array([0., 1., 0.]))
        >>> reader["logits"].argmax(1) == reader["labels"]
        array([ True,  True, False])
    """

    def __init__(self, rows: SelectedRows, name: str) -> None:
        self._rows, self._name = rows, name
        self._type = rows.table.types[name]
        empty = self._type.empty(0)
        self.shape, self.dtype = (len(rows), *empty.shape[1:]), empty.dtype
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return printable(f"<column {self._name}: {len(self):,} rows of {self._type}>")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return np.asarray(self[:], dtype)

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self[:])

    def __getattr__(self, name: str) -> Any:
        if name in _IN_PLACE_METHODS:
            raise AttributeError(
                f"A stored column is read-only. Call {name} on a copy, which column[:] returns."
            )
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"Neither a PredictionColumn nor an array has {name!r}.")
        return getattr(self[:], name)

    def __iter__(self) -> Iterator[Any]:
        for start, end in itertools.pairwise([0, *self._rows.record_batch_ends()]):
            yield from self[start:end]

    def __contains__(self, value: object) -> bool:
        return value in self[:]

    def __bool__(self) -> bool:
        # Two rows are enough for NumPy to say that the truth of several values is ambiguous.
        return bool(self[:2])

    @overload
    def __getitem__(
        self, index: "slice | list[int] | HostArray | PredictionColumn"
    ) -> HostArray: ...
    @overload
    def __getitem__(self, index: object) -> HostArray | np.generic | str | bytes | None: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._read(index)
        if isinstance(index, tuple):
            return self._with_several_indices(tuple(map(_loaded, index)))
        rows = np.asarray(index)
        if rows.ndim == 0 and rows.dtype.kind in "iu":
            return self._read(rows[None])[0]
        if rows.ndim == 1:
            return self._read(rows)
        if rows.dtype.kind in "iu":
            return self._read(rows.ravel()).reshape(*rows.shape, *self.shape[1:])
        return self[:][_loaded(index)]

    def _with_several_indices(self, index: tuple[Any, ...]) -> Any:
        first, rest = index[0] if index else ..., index[1:]
        if isinstance(first, slice):
            return self._read(first)[(slice(None), *rest)]
        if isinstance(first, bool) or not isinstance(first, int | np.integer):
            return self[:][index]
        row = self._read([first])
        return row[0][rest] if self._type.ragged else row[(0, *rest)]

    def _read(self, index: Any) -> HostArray:
        return self._rows.select(index).read([self._name])[self._name]

    __eq__ = _binary(operator.eq)  # type: ignore[assignment]
    __ne__ = _binary(operator.ne)  # type: ignore[assignment]
    __lt__, __gt__ = _binary(operator.lt), _binary(operator.gt)
    __le__, __ge__ = _binary(operator.le), _binary(operator.ge)
    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __matmul__, __rmatmul__ = _both_ways(operator.matmul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __divmod__, __rdivmod__ = _both_ways(divmod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(operator.abs), _unary(operator.invert)


# `jax.jit` and `jax.vmap` take only arrays and pytrees. As a pytree, a column becomes its array.
jax.tree_util.register_pytree_node(
    PredictionColumn, lambda column: ([column[:]], None), lambda _, arrays: arrays[0]
)
