"""Checks a caller's batch, and brings it into the form in which it is stored."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxckpt._errors import CheckpointError, MismatchError, columns
from jaxckpt._formats.arrow import TEXT, ColumnType, Rows
from jaxckpt._tree.dtypes import HostArray, dtype_name

ColumnTypes = dict[str, ColumnType]
# Two runs of one example may differ by this much of its largest value, or by a few last bits.
_ROUNDING, _LAST_BITS, _NEGLIGIBLE = 1e-4, 4, 1e-6


class _BadColumnError(Exception):
    """Says what is wrong with one column."""


def checked_batch(
    batch: Any, mask: Any, known: ColumnTypes | None, where: str
) -> tuple[ColumnTypes, Rows]:
    """Returns the batch's types, and its rows without those that `mask` drops."""
    if not isinstance(batch, Mapping) or not batch or not all(isinstance(n, str) for n in batch):
        raise CheckpointError(f"{where} takes a dict of named columns, not {batch!r:.80}.")
    types, rows = {}, {}
    problems = [(name, "is missing") for name in known or () if name not in batch]
    for name, values in batch.items():
        wanted = known.get(name) if known else None
        try:
            if known and wanted is None:
                raise _BadColumnError("was not in the first batch")
            types[name], rows[name] = _column(values, wanted)
            if wanted is not None and types[name] != wanted:
                raise _BadColumnError(f"has rows of {types[name]}, wanted {wanted}")
        except (_BadColumnError, TypeError, ValueError, OverflowError) as error:
            problems.append((name, str(error)))
    lengths = {name: len(values) for name, values in rows.items()}
    if mask is not None:
        mask = np.asarray(mask)
        if mask.ndim != 1 or mask.dtype.kind in "OSU" or not ((mask == 0) | (mask == 1)).all():
            problems.append(("mask=", "must be true or false for each row"))
        else:
            lengths["mask="] = len(mask)
    if len(set(lengths.values())) > 1:
        problems += [(name, f"has {length:,} rows") for name, length in lengths.items()]
    if problems:
        raise MismatchError(f"The batch does not fit {where}:\n{columns(problems)}")
    return known or types, rows if mask is None or mask.all() else taken(rows, mask != 0)


def taken(rows: Rows, index: Any) -> Rows:
    return {name: values[index] for name, values in rows.items()}


def length(rows: Rows) -> int:
    return len(next(iter(rows.values()), ()))


def joined(pieces: list[Rows]) -> Rows:
    if len(pieces) == 1:
        return pieces[0]
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def nbytes(rows: Rows) -> int:
    def size(value: Any) -> int:
        if isinstance(value, np.ndarray):
            return value.nbytes + (sum(map(size, value.flat)) if value.dtype == object else 0)
        return len(value)

    return sum(map(size, rows.values()))


def _is_loose(values: Any) -> bool:
    """Whether these are Python's values, which have no dtype or fixed shape of their own."""
    return isinstance(values, list | tuple | range) or getattr(values, "dtype", None) == np.dtype(
        "O"
    )


def _column(values: Any, wanted: ColumnType | None) -> tuple[ColumnType, HostArray]:
    is_nested = _is_loose(values) and any(np.ndim(row) for row in values)
    if not (wanted.ragged if wanted else is_nested):
        return _fixed(values, wanted)
    item = wanted and ColumnType(wanted.dtype, wanted.shape)
    # An empty list says nothing of its items' type.
    found = [_fixed(row, item) if len(row) or not _is_loose(row) else None for row in values]
    kinds = {pair[0] for pair in found if pair}
    if wanted is None and {kind.dtype for kind in kinds} == {"int64", "float64"}:
        # Python's lists of numbers may hold only whole ones here and there.
        return _column(values, ColumnType("float64", kinds.pop().shape, ragged=True))
    if len(kinds) > 1:
        raise _BadColumnError(
            f"has sequences of several types: {', '.join(sorted(map(str, kinds)))}"
        )
    item = kinds.pop() if kinds else item or ColumnType("int64")
    rows = np.empty(len(found), object)
    for index, pair in enumerate(found):
        rows[index] = pair[1].copy() if pair else item.empty(0)
    return ColumnType(item.dtype, item.shape, ragged=True), rows


def _fixed(values: Any, wanted: ColumnType | None) -> tuple[ColumnType, HostArray]:
    if isinstance(values, np.ma.MaskedArray):
        raise _BadColumnError("is a masked array; store its data and its mask apart")
    is_loose = _is_loose(values)
    # Through objects, NumPy neither turns numbers into text nor drops a text's trailing zeros.
    array = np.array(values, object) if is_loose else np.asarray(values)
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
                # Arrow's text is UTF-8, which cannot hold a lone surrogate.
                "".join(array.flat if cls is str else ()).encode()
                return ColumnType(name, array.shape[1:]), array
        are_whole = all(isinstance(value, int | np.integer) for value in array.flat)
        array = np.array(list(values))
        # NumPy makes floats of integers on both sides of 2**63, which would round hashed ids.
        if are_whole and array.dtype.kind == "f" and array.size:
            array = np.array(list(values), np.uint64)
    if wanted is not None and is_loose and wanted.dtype not in TEXT and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            cast = array.astype(wanted.item_dtype)
        array = cast if np.array_equal(cast, array) else array
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if (stored := dtype_name(array.dtype)) is None or array.dtype.char in "gG":
        raise _BadColumnError(f"has the dtype {array.dtype}, which cannot be stored")
    return ColumnType(stored, array.shape[1:]), array


def differing(first: HostArray, second: HostArray) -> HostArray:
    """Returns, for each row, whether the two differ by more than rounding."""
    if first.dtype == object and first.size and isinstance(first.flat[0], np.ndarray):
        pairs = zip(first, second, strict=True)
        return np.array([a.shape != b.shape or differing(a[None], b[None])[0] for a, b in pairs])
    a, b = (values.reshape(len(values), math.prod(values.shape[1:])) for values in (first, second))
    if a.dtype == object or not jnp.issubdtype(a.dtype, jnp.inexact):
        return np.asarray((a != b).any(1))
    share = max(_ROUNDING, _LAST_BITS * float(jnp.finfo(a.dtype).eps))
    a, b = (
        values.astype(np.complex128 if a.dtype.kind == "c" else np.float64) for values in (a, b)
    )
    largest = np.abs(a).max(1, keepdims=True, where=np.isfinite(a), initial=0)
    close = np.isclose(a, b, rtol=0, atol=share * largest + _NEGLIGIBLE, equal_nan=True)
    return np.asarray(~close.all(1))
