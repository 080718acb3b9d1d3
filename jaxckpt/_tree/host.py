"""Brings a tree's arrays to the host, and looks at their values there."""

import cmath
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxckpt._tree.dtypes import HostArray
from jaxckpt._tree.nodes import Array, Data, Node, leaves, path_name

_CHUNK = 1 << 20


def snapshot(live: Mapping[Array, Any], *, copy_numpy: bool) -> dict[Array, HostArray]:
    """Returns the values of `live` as NumPy arrays.

    On the CPU a JAX array gives a view, at no cost. JAX does not reuse a buffer that has a view,
    so the view outlives donation. A NumPy leaf outlives changes only with `copy_numpy`.
    """
    values = {
        node: jax.random.key_data(value) if node.kind == "key" else value
        for node, value in live.items()
    }
    on_device = ("jax", "key")
    if jax.default_backend() != "cpu":
        for node, value in values.items():
            if node.kind in on_device:
                value.copy_to_host_async()
    return {
        node: np.array(value, order="C")
        if copy_numpy and node.kind not in on_device
        else np.asarray(value)
        for node, value in values.items()
    }


def non_finite(root: Node, data: Data) -> list[tuple[str, str]]:
    """Returns the name of each leaf that holds NaN or infinity, and how much of it does."""
    found = []
    for path, leaf in leaves(root):
        if not isinstance(leaf, Array):
            if isinstance(leaf.value, float | complex) and not cmath.isfinite(leaf.value):
                found.append((path_name(path), f"is {leaf.value}"))
        elif leaf.is_inexact:
            flat = data[leaf].reshape(-1)
            finite = sum(
                np.count_nonzero(np.isfinite(flat[start : start + _CHUNK]))
                for start in range(0, flat.size, _CHUNK)
            )
            if finite < flat.size:
                found.append((path_name(path), f"{flat.size - finite:,} of {flat.size:,} values"))
    return found
