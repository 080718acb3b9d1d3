"""Casts loaded values to the dtype of the leaf that they fill."""

from typing import Any

import numpy as np

from jaxckpt._errors import ConversionError
from jaxckpt._tree.dtypes import HostArray, converted


def cast(values: HostArray, dtype: np.dtype[Any], name: str) -> HostArray:
    """Returns `values` in `dtype`. Raises if that would overflow, naming the leaf `name`."""
    result, lost = converted(values, dtype)
    if lost:
        raise ConversionError(f"{name} is {dtype}, which cannot hold its {values.dtype} values.")
    return result
