"""Validates a batch of columns and converts it to NumPy, and operates on the resulting rows."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxckpt._errors import CheckpointError, MismatchError, columns
from jaxckpt._formats.arrow import TEXT, ColumnType, Rows
from jaxckpt._tree.dtypes import HostArray, dtype_name

Batch: TypeAlias = Mapping[str, Any]
"""Columns by name, as a user passes them: arrays, or lists of numbers, strings or sequences."""

ColumnTypes: TypeAlias = dict[str, ColumnType]

PYTHON_SEQUENCES = (list, tuple, range)

MASK = "mask="
"""What error messages call the `mask` argument, where they list it among the columns."""

# Two computations of one example count as equal if they differ by at most the absolute tolerance,
# plus a fraction of the row's largest value: the relative tolerance, or for a coarse dtype a few
# times its machine epsilon.
_ABSOLUTE_TOLERANCE = 1e-6
_RELATIVE_TOLERANCE = 1e-4
_EPSILONS_TOLERATED = 4


class _BadColumnError(Exception):
    """What is wrong with one column, worded to follow the column's name."""


def checked_batch(
    batch: Batch, mask: Any, known: ColumnTypes | None, where: str
) -> tuple[ColumnTypes, Rows]:
    """Returns the types of a batch's columns, and its rows without those that `mask` drops.

    Args:
        known: The types that earlier batches have fixed, if there were any.
        where: What error messages call the table.
    """
    if not isinstance(batch, Mapping) or not batch or not all(isinstance(n, str) for n in batch):
        raise CheckpointError(f"{where} takes a dict of named columns, not {batch!r:.80}.")
    types, rows = {}, {}
    problems = [(name, "is missing") for name in known or () if name not in batch]
    for name, values in batch.items():
        wanted = known.get(name) if known else None
        try:
            if known and wanted is None:
                raise _BadColumnError("was not in the first batch")
            types[name], rows[name] = _convert_column(values, wanted)
            if wanted is not None and types[name] != wanted:
                raise _BadColumnError(f"has rows of {types[name]}, wanted {wanted}")
        except (_BadColumnError, TypeError, ValueError, OverflowError) as error:
            problems.append((name, str(error)))
    lengths = {name: len(values) for name, values in rows.items()}
    if mask is not None:
        mask = np.asarray(mask)
        if mask.ndim != 1 or mask.dtype.kind in "OSU" or not ((mask == 0) | (mask == 1)).all():
            problems.append((MASK, "must be true or false for each row"))
        else:
            lengths[MASK] = len(mask)
    if len(set(lengths.values())) > 1:
        problems += [(name, f"has {length:,} rows") for name, length in lengths.items()]
    if problems:
        raise MismatchError(f"The batch does not fit {where}:\n{columns(problems)}")
    return known or types, rows if mask is None or mask.all() else take_rows(rows, mask != 0)


def take_rows(rows: Rows, index: slice | HostArray) -> Rows:
    return {name: values[index] for name, values in rows.items()}


def row_count(rows: Rows) -> int:
    return len(next(iter(rows.values()), ()))


def concatenate_rows(pieces: list[Rows]) -> Rows:
    if len(pieces) == 1:
        return pieces[0]
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def rows_nbytes(rows: Rows) -> int:
    def size(value: Any) -> int:
        if isinstance(value, np.ndarray):
            return value.nbytes + (sum(map(size, value.flat)) if value.dtype == object else 0)
        return len(value)

    return sum(map(size, rows.values()))


def _is_untyped(values: object) -> bool:
    """Whether these are Python objects, with no dtype or fixed shape of their own."""
    return isinstance(values, PYTHON_SEQUENCES) or getattr(values, "dtype", None) == np.dtype("O")


def _convert_column(values: Any, wanted: ColumnType | None) -> tuple[ColumnType, HostArray]:
    """Returns a column's type and values. Python numbers take the `wanted` dtype if they fit it."""
    is_nested = _is_untyped(values) and any(np.ndim(row) for row in values)
    is_ragged = wanted.ragged if wanted else is_nested
    return _convert_ragged(values, wanted) if is_ragged else _convert_fixed(values, wanted)


def _convert_ragged(values: Any, wanted: ColumnType | None) -> tuple[ColumnType, HostArray]:
    """Converts a column in which each row is a sequence of any length."""
    item = wanted and ColumnType(wanted.dtype, wanted.shape)
    # An empty list says nothing about the type of its items, so it is left as None for now.
    found = [
        _convert_fixed(row, item) if len(row) or not _is_untyped(row) else None for row in values
    ]
    kinds = {pair[0] for pair in found if pair}
    if wanted is None and {kind.dtype for kind in kinds} == {"int64", "float64"}:
        # In a column of Python floats, some rows may happen to hold only integers.
        return _convert_ragged(values, ColumnType("float64", kinds.pop().shape, ragged=True))
    if len(kinds) > 1:
        names = ", ".join(sorted(map(str, kinds)))
        raise _BadColumnError(f"has sequences of several types: {names}")
    item = kinds.pop() if kinds else item or ColumnType("int64")
    rows = np.empty(len(found), object)
    for index, pair in enumerate(found):
        rows[index] = pair[1].copy() if pair else item.empty(0)
    return ColumnType(item.dtype, item.shape, ragged=True), rows


def _convert_fixed(values: Any, wanted: ColumnType | None) -> tuple[ColumnType, HostArray]:
    """Converts a column in which every row has the same shape."""
    if isinstance(values, np.ma.MaskedArray):
        raise _BadColumnError("is a masked array; store its data and its mask as two columns")
    is_untyped = _is_untyped(values)
    # With `dtype=object`, NumPy neither turns numbers into strings nor drops trailing NULs.
    array = np.array(values, object) if is_untyped else np.asarray(values)
    if array.ndim == 0 or 0 in array.shape[1:]:
        raise _BadColumnError("must have a value for each row")
    if wanted is not None and array.dtype.kind in "OUST" and not array.size:
        return wanted, wanted.empty(0)
    if array.dtype.kind in "OUST":
        array = array.astype(object)
        for name, cls in (("str", str), ("bytes", bytes)):
            if any(isinstance(value, cls) for value in array.flat):
                if not all(isinstance(value, cls) for value in array.flat):
                    raise _BadColumnError(f"mixes {name} with other values")
                # This raises for a lone surrogate, which Arrow's UTF-8 strings cannot hold.
                "".join(array.flat if cls is str else ()).encode()
                return ColumnType(name, array.shape[1:]), array
        are_integers = all(isinstance(value, int | np.integer) for value in array.flat)
        array = np.array(list(values))
        # NumPy turns a mix of integers below and above 2**63 into floats, which rounds hashed ids.
        if are_integers and array.dtype.kind == "f" and array.size:
            array = np.array(list(values), np.uint64)
    if (
        wanted is not None
        and is_untyped
        and wanted.dtype not in TEXT
        and array.dtype.kind in "biuf"
    ):
        with np.errstate(all="ignore"):
            cast = array.astype(wanted.item_dtype)
        array = cast if np.array_equal(cast, array) else array
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    stored = dtype_name(array.dtype)
    is_long_double = array.dtype.char in "gG"
    if stored is None or is_long_double:
        raise _BadColumnError(f"has the dtype {array.dtype}, which cannot be stored")
    return ColumnType(stored, array.shape[1:]), array


def rows_that_differ(first: HostArray, second: HostArray) -> HostArray:
    """Returns, for each row, whether two columns differ by more than rounding error."""
    if first.dtype == object and first.size and isinstance(first.flat[0], np.ndarray):
        pairs = zip(first, second, strict=True)
        return np.array(
            [a.shape != b.shape or rows_that_differ(a[None], b[None])[0] for a, b in pairs]
        )
    a, b = (values.reshape(len(values), math.prod(values.shape[1:])) for values in (first, second))
    if a.dtype == object or not jnp.issubdtype(a.dtype, jnp.inexact):
        return np.asarray((a != b).any(1))
    relative = max(_RELATIVE_TOLERANCE, _EPSILONS_TOLERATED * float(jnp.finfo(a.dtype).eps))
    a, b = (
        values.astype(np.complex128 if a.dtype.kind == "c" else np.float64) for values in (a, b)
    )
    largest = np.abs(a).max(1, keepdims=True, where=np.isfinite(a), initial=0)
    close = np.isclose(a, b, rtol=0, atol=relative * largest + _ABSOLUTE_TOLERANCE, equal_nan=True)
    return np.asarray(~close.all(1))
