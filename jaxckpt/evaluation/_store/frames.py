"""Turns columns into the cells of a DataFrame, and arrays into the text of a CSV cell."""

import dataclasses
import json
import types
from typing import Any, SupportsIndex

import jax.numpy as jnp
import numpy as np

from jaxckpt._formats.arrow import Rows
from jaxckpt._tree.dtypes import EXTENDED, HostArray

_JSON_NAMES = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


class CellArray(np.ndarray[Any, Any]):
    """An array in a cell of a DataFrame. Its `str`, which `to_csv` writes, has every value.

    What is computed from it, or pickled, is a plain array.
    """

    __array_priority__ = -1.0

    def __str__(self) -> str:
        return array_text(np.asarray(self))

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


def for_pandas(values: HostArray) -> HostArray:
    """Returns a column with one axis, in a dtype that pandas has."""
    is_ragged = values.dtype == object and values.size and isinstance(values.flat[0], np.ndarray)
    if values.ndim > 1 or is_ragged:
        return np.fromiter((row.view(CellArray) for row in values), object, len(values))
    return values.astype(np.float32) if values.dtype.name in EXTENDED else values


def records(columns: Rows) -> HostArray:
    """Returns an object array with a dataclass instance for each row.

    pandas takes the names of a DataFrame's columns from no other kind of array element.
    """
    # `make_dataclass` would refuse a name that is not an identifier, such as "top-5".
    members = {"__annotations__": dict.fromkeys(columns, Any), "__doc__": "A row of predictions."}
    record: Any = type("PredictionRow", (types.SimpleNamespace,), members)
    dataclasses.dataclass(record, init=False, repr=False, eq=False)
    rows = zip(*map(for_pandas, columns.values()), strict=True)
    return np.fromiter((record(**dict(zip(columns, row, strict=True))) for row in rows), object)


def widened(values: HostArray) -> HostArray:
    """Returns values of a dtype that NumPy itself lacks, such as bfloat16, in one that it has."""
    if values.dtype.name not in EXTENDED:
        return values
    return values.astype(np.float32 if jnp.issubdtype(values.dtype, jnp.floating) else np.int8)


def array_text(values: HostArray) -> str:
    """Returns all values on one line, as nested lists that Python's `json.loads` reads."""
    if values.ndim > 1:
        return f"[{', '.join(map(array_text, values))}]"
    values = widened(values)
    if values.dtype.kind == "f" and values.ndim:
        # These are the fewest digits that identify each value in its own dtype.
        texts = values.astype(str).tolist()
        return f"[{', '.join(_JSON_NAMES.get(text, text) for text in texts)}]"
    items = values.astype(str) if values.dtype.kind in "cMm" else values
    return json.dumps(items.tolist(), ensure_ascii=False, default=repr)
