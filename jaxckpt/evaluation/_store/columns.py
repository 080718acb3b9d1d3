"""Validates a batch of columns and converts it to NumPy, and operates on the resulting rows."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxckpt._display import printable
from jaxckpt._errors import CheckpointError, MismatchError, columns
from jaxckpt._formats.arrow import TEXT, ColumnType, Rows
from jaxckpt._tree.dtypes import HostArray, dtype_name

Batch: TypeAlias = Mapping[str, Any]
"""Columns by name, as a user passes them: arrays, or lists of numbers, strings or sequences."""

ColumnTypes: TypeAlias = dict[str, ColumnType]

PYTHON_SEQUENCES = (list, tuple, range)

MASK = "mask="
"""What error messages call the `mask` argument, where they list it among the columns."""

# Two computations of one value count as equal if they differ by at most the absolute tolerance,
# plus a fraction of the value: the relative tolerance, or for a coarse dtype a few times its
# machine epsilon.
_ABSOLUTE_TOLERANCE = 1e-6
_RELATIVE_TOLERANCE = 1e-4
_EPSILONS_TOLERATED = 4

# Arrow stores an offset for each string, even an empty one.
_OFFSET_BYTES = 8
_ONLY_TEXT = "only text may be None; use NaN for a missing number"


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
            name.encode()  # Arrow's names are UTF-8, which cannot hold a lone surrogate.
            if known and wanted is None:
                raise _BadColumnError("was not in the first batch")
            types[name], rows[name] = _convert_column(values, wanted)
            if wanted is not None:
                _check_fits(types[name], wanted)
        except (_BadColumnError, TypeError, ValueError, OverflowError) as error:
            problems.append((printable(name), str(error)))
    lengths = {name: len(values) for name, values in rows.items()}
    if mask is not None:
        mask = np.asarray(mask)
        if mask.ndim != 1 or mask.dtype.kind in "OSU" or not ((mask == 0) | (mask == 1)).all():
            advice = "; store a mask of positions as a column" if mask.ndim > 1 else ""
            problems.append((MASK, f"must be true or false for each row{advice}"))
        else:
            lengths[MASK] = len(mask)
    if len(set(lengths.values())) > 1:
        problems += [(name, f"has {length:,} rows") for name, length in lengths.items()]
    if problems:
        raise MismatchError(f"The batch does not fit {where}:\n{columns(problems)}")
    types = {name: types[name] for name in known or types}
    return types, rows if mask is None or mask.all() else take_rows(rows, mask != 0)


def _fits(found: ColumnType, earlier: ColumnType) -> bool:
    """Whether rows of the type `earlier` can be stored in a column of the type `found`."""
    if not earlier.is_guess or found.ragged != earlier.ragged:
        return found == earlier
    return earlier.ragged or (found.dtype in TEXT and found.shape == earlier.shape)


def _check_fits(found: ColumnType, earlier: ColumnType) -> None:
    if _fits(found, earlier):
        return
    if earlier.is_guess and found.dtype not in TEXT:
        raise _BadColumnError(f"has rows of {found} after rows of None, but {_ONLY_TEXT}")
    raise _BadColumnError(f"has rows of {found}, wanted {earlier}")


def common_types(first: ColumnTypes, second: ColumnTypes) -> ColumnTypes | None:
    """Returns the types that hold the rows of two tables, or None if there are no such types."""
    if first.keys() != second.keys():
        return None
    types = {name: second[name] if kind.is_guess else kind for name, kind in first.items()}
    fit = all(_fits(kind, table[name]) for name, kind in types.items() for table in (first, second))
    return types if fit else None


def retyped(rows: Rows, before: ColumnTypes, after: ColumnTypes) -> Rows:
    """Gives the empty sequences of each guessed column the type that has since been settled."""
    result = dict(rows)
    for name, kind in after.items():
        if kind.ragged and kind != before[name]:
            result[name] = kind.empty(len(rows[name]))
            result[name].fill(ColumnType(kind.dtype, kind.shape).empty(0))
    return result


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
        return _OFFSET_BYTES + len(value or ())

    return sum(map(size, rows.values()))


def _is_untyped(values: object) -> bool:
    """Whether these are Python objects, with no dtype or fixed shape of their own."""
    return isinstance(values, PYTHON_SEQUENCES) or getattr(values, "dtype", None) == np.dtype("O")


def _is_sequence(row: Any) -> bool:
    # `np.ndim` makes an array of a Python value, which is slow for a long list of them.
    if type(row) in (str, int, float):
        return False
    return isinstance(row, PYTHON_SEQUENCES) or np.ndim(row) > 0


def _has_no_rows(values: object) -> bool:
    if isinstance(values, PYTHON_SEQUENCES):
        return not values
    return tuple(getattr(values, "shape", ()))[:1] == (0,)


def _convert_column(values: Any, wanted: ColumnType | None) -> tuple[ColumnType, HostArray]:
    """Returns a column's type and values. Python numbers take the `wanted` dtype if they fit it."""
    if wanted is not None and _has_no_rows(values):
        return wanted, wanted.empty(0)
    is_nested = _is_untyped(values) and any(map(_is_sequence, values))
    is_ragged = wanted.ragged if wanted else is_nested
    return _convert_ragged(values, wanted) if is_ragged else _convert_fixed(values, wanted)


def _convert_ragged(values: Any, wanted: ColumnType | None) -> tuple[ColumnType, HostArray]:
    """Converts a column in which each row is a sequence of any length."""
    if not all(map(_is_sequence, values)):
        raise _BadColumnError("must have a sequence for each row; use [] for a row with no values")
    settled = None if wanted is None or wanted.is_guess else wanted
    item = settled and ColumnType(settled.dtype, settled.shape)
    # An empty sequence says nothing sure about the type of its items: `np.array([])` is float64.
    found = [_convert_fixed(row, item) if len(row) else None for row in values]
    kinds = {pair[0] for pair in found if pair}
    if settled is None and {kind.dtype for kind in kinds} == {"int64", "float64"}:
        # In a column of Python floats, some rows may happen to hold only integers.
        return _convert_ragged(values, ColumnType("float64", kinds.pop().shape, ragged=True))
    if len(kinds) > 1:
        names = ", ".join(sorted(map(str, kinds)))
        raise _BadColumnError(f"has sequences of several types: {names}")
    if kinds:
        item = kinds.pop()
        kind = ColumnType(item.dtype, item.shape, ragged=True)
    else:
        kind = wanted or _guess_from_empty(values)
    empty = ColumnType(kind.dtype, kind.shape).empty(0)
    rows = np.empty(len(found), object)
    for index, pair in enumerate(found):
        rows[index] = pair[1].copy() if pair else empty
    return kind, rows


def _guess_from_empty(sequences: Any) -> ColumnType:
    """Returns the type that a column keeps if all of its sequences stay empty."""
    arrays = [row for row in sequences if not _is_untyped(row)]
    item = _convert_fixed(arrays[0], None)[0] if arrays else ColumnType("int64")
    return dataclasses.replace(item, ragged=True, is_guess=True)


def _is_missing(value: object) -> bool:
    """Whether this is None, or one of the values that pandas has for missing text."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or type(value).__name__ == "NAType"


def _convert_text(
    array: HostArray, wanted: ColumnType | None
) -> tuple[ColumnType, HostArray] | None:
    """Converts an object array of strings or bytes. Returns None for one of other values."""
    shape, present = array.shape[1:], array.ravel().tolist()
    if not set(map(type, present)) <= {str, bytes, int, bool}:
        present = [value for value in present if not _is_missing(value)]
    classes = set(map(type, present))
    if any(issubclass(each, str | bytes) for each in classes):
        cls = str if any(issubclass(each, str) for each in classes) else bytes
        if not all(issubclass(each, cls) for each in classes):
            raise _BadColumnError(f"mixes {cls.__name__} with other values")
        # This raises for a lone surrogate, which Arrow's UTF-8 strings cannot hold.
        "".join(present if cls is str else ()).encode()
        kind = ColumnType(cls.__name__, shape)
    elif present or not array.size:
        return None
    elif wanted is not None and wanted.dtype in TEXT:
        kind = dataclasses.replace(wanted, shape=shape)
    elif wanted is None and not any(isinstance(value, float) for value in array.flat):
        kind = ColumnType("str", shape, is_guess=True)
    else:
        return None
    if len(present) < array.size:
        array[np.vectorize(_is_missing, [bool])(array)] = None
    return kind, array


def _convert_fixed(values: Any, wanted: ColumnType | None) -> tuple[ColumnType, HostArray]:
    """Converts a column in which every row has the same shape."""
    if isinstance(values, np.ma.MaskedArray):
        raise _BadColumnError("is a masked array; store its data and its mask as two columns")
    is_untyped = _is_untyped(values)
    # With `dtype=object`, NumPy neither turns numbers into strings nor drops trailing NULs.
    array = np.array(values, object) if is_untyped else np.asarray(values)
    if array.ndim == 0 or 0 in array.shape[1:]:
        raise _BadColumnError("must have a value for each row")
    if array.dtype.kind in "UST" and not array.size:
        kind = ColumnType("bytes" if array.dtype.kind == "S" else "str", array.shape[1:])
        return kind, kind.empty(0)
    if array.dtype.kind in "OUST":
        array = array.astype(object)
        text = _convert_text(array, wanted)
        if text is not None:
            return text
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
        has_none = array.dtype == object and any(value is None for value in array.flat)
        advice = f": {_ONLY_TEXT}" if has_none else ""
        raise _BadColumnError(f"has the dtype {array.dtype}, which cannot be stored{advice}")
    return ColumnType(stored, array.shape[1:]), array


def rows_that_differ(first: HostArray, second: HostArray) -> HostArray:
    """Returns, for each row, whether two columns differ by more than rounding error."""
    if first.dtype == object and first.size and isinstance(first.flat[0], np.ndarray):
        return np.array([_sequences_differ(a, b) for a, b in zip(first, second, strict=True)])
    a, b = (values.reshape(len(values), math.prod(values.shape[1:])) for values in (first, second))
    if a.dtype == object or not jnp.issubdtype(a.dtype, jnp.inexact):
        return np.asarray((a != b).any(1))
    relative = max(_RELATIVE_TOLERANCE, _EPSILONS_TOLERATED * float(jnp.finfo(a.dtype).eps))
    a, b = (
        values.astype(np.complex128 if a.dtype.kind == "c" else np.float64) for values in (a, b)
    )
    sizes = np.where(np.isfinite(a), np.abs(a), 0)
    # A value near zero, such as a logit, inherits the rounding error of the larger terms of its
    # sum. The cap at 1 keeps a huge value, such as a masked logit, from excusing the others.
    floor = np.minimum(sizes.max(1, keepdims=True, initial=0), 1)
    tolerance = relative * np.maximum(sizes, floor) + _ABSOLUTE_TOLERANCE
    return np.asarray(~np.isclose(a, b, rtol=0, atol=tolerance, equal_nan=True).all(1))


def _sequences_differ(first: HostArray, second: HostArray) -> bool:
    if not len(first) and not len(second):
        return False
    return first.shape != second.shape or bool(rows_that_differ(first[None], second[None])[0])
