"""Counts a model's parameters and FLOPs, and summarizes each parameter."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxckpt._display import html_table, number_text
from jaxckpt._errors import CheckpointError
from jaxckpt._models.settings import with_settings, without_settings
from jaxckpt._models.weights import open_weights
from jaxckpt._typing import PyTree
from jaxckpt.training._leaves import LeafSelection, select_names


class ParameterCount(NamedTuple):
    """The result of `count_parameters`. Each count is of scalar values, and not of arrays.

    Attributes:
        total: The number of parameters.
        trainable: The number that the `trainable` argument selected.
        frozen: The number of the others.

    Example:
        >>> total, trainable, frozen = jaxckpt.training.count_parameters({"w": jnp.ones((2, 3))})
        >>> total
        6
    """

    total: int
    trainable: int
    frozen: int


class LeafSummary(NamedTuple):
    """One parameter array, as a row of a `ModelSummary`.

    Attributes:
        path: Its path, such as `params/head/kernel`.
        shape: Its shape.
        dtype: The name of its dtype.
        size: The number of values in it.
        mean: The mean of those values, or of their magnitudes if they are complex. None if the
            array is empty or abstract.
        std: Their standard deviation, in the same way.
        trains: Whether the `trainable` argument selected it.

    Example:
        >>> jaxckpt.training.summary({"w": jnp.ones(3)}).rows[0]
        LeafSummary(path='w', shape=(3,), dtype='float32', size=3, mean=1.0, std=0.0, trains=True)
    """

    path: str
    shape: tuple[int, ...]
    dtype: str
    size: int
    mean: float | None
    std: float | None
    trains: bool


@dataclasses.dataclass(frozen=True, repr=False)
class ModelSummary:
    """The result of `summary`. It displays as a table, in a terminal and in a notebook.

    Attributes:
        rows: A `LeafSummary` for each parameter array.
        count: The totals, as from `count_parameters`.
        flops: The FLOPs of the forward pass, or None if they were not counted.

    Example:
        >>> jaxckpt.training.summary({"w": jnp.ones(3)}).count.total
        3
    """

    rows: list[LeafSummary]
    count: ParameterCount
    flops: float | None

    def _totals(self) -> str:
        text = "{:,} parameters: {:,} trainable, {:,} frozen".format(*self.count)
        return text if self.flops is None else f"{text}; {self.flops:,.0f} FLOPs"

    def __repr__(self) -> str:
        cells = [["" if c is None else str(number_text(c)) for c in row] for row in self.rows]
        table = [list(LeafSummary._fields), *cells]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n".join([*lines, self._totals()])

    def _repr_html_(self) -> str:
        return html_table(self._totals(), LeafSummary._fields, self.rows)


def count_parameters(weights: PyTree, trainable: LeafSelection | None = None) -> ParameterCount:
    """Counts a model's parameters. Running statistics and random keys do not count.

    Args:
        weights: Parameters, Linen variables, an NNX or Equinox module, or Haiku's
            `(params, state)`. They may be abstract, as from `jax.eval_shape`.
        trainable: The parameters that train, as for `freeze`. By default, all of them. Selecting
            none is an error.

    Returns:
        The `total`, `trainable` and `frozen` numbers of scalar values.

    Example:
        >>> params = {"body": jnp.ones((4, 4)), "head": jnp.ones((4, 2))}
        >>> jaxckpt.training.count_parameters(params, trainable="head")
        ParameterCount(total=24, trainable=8, frozen=16)
    """
    return _count(*_parameters(weights, trainable))


def summary(
    weights: PyTree,
    trainable: LeafSelection | None = None,
    *,
    forward: Callable[..., PyTree] | None = None,
    sample: PyTree = None,
) -> ModelSummary:
    """Describes each of a model's parameters, and optionally counts its FLOPs.

    Args:
        weights: Parameters, Linen variables, an NNX or Equinox module, or Haiku's
            `(params, state)`. They may be abstract, as from `jax.eval_shape`.
        trainable: The parameters that train, as for `freeze`. By default, all of them.
        forward: If given, `forward(weights, sample)` is compiled, and XLA estimates its FLOPs. XLA
            counts the body of a `scan` only once.
        sample: The input for `forward`. A tuple is passed as several arguments.

    Returns:
        A `ModelSummary`, which prints as a table.

    Example:
        >>> jaxckpt.training.summary({"body": jnp.ones((4, 4)), "head": jnp.zeros(4)}, "head")
        path  shape   dtype    size  mean  std  trains
        body  (4, 4)  float32  16    1     0    False
        head  (4,)    float32  4     0     0    True
        20 parameters: 4 trainable, 16 frozen
    """
    if (forward is None) != (sample is None):
        raise CheckpointError("Counting FLOPs needs both forward= and sample=.")
    arrays, trained = _parameters(weights, trainable)
    rows = [
        LeafSummary(name, x.shape, str(x.dtype), math.prod(x.shape), *_moments(x), name in trained)
        for name, x in arrays.items()
    ]
    flops = None if forward is None else _flops(forward, weights, sample)
    return ModelSummary(rows, _count(arrays, trained), flops)


def _parameters(
    weights: PyTree, trainable: LeafSelection | None
) -> tuple[dict[str, Any], set[str]]:
    """Returns the parameter arrays by name, and the names of those that train."""
    leaves = open_weights(weights).leaves
    found = {name: leaf.node.origin for name, leaf in leaves.items() if leaf.purpose == "parameter"}
    if not found:
        raise CheckpointError("Nothing is trainable: the weights have no parameters.")
    return found, set(found) if trainable is None else select_names(found, trainable, "trainable")


def _count(arrays: dict[str, Any], trained: set[str]) -> ParameterCount:
    sizes = {name: math.prod(array.shape) for name, array in arrays.items()}
    total, trainable = sum(sizes.values()), sum(sizes[name] for name in trained)
    return ParameterCount(total, trainable, total - trainable)


def _flops(forward: Callable[..., PyTree], weights: PyTree, sample: PyTree) -> float | None:
    inputs = sample if type(sample) is tuple else (sample,)
    jitted = jax.jit(lambda arrays, *rest: forward(with_settings(arrays, weights), *rest))
    cost: Any = jitted.lower(without_settings(weights), *inputs).compile().cost_analysis()
    return float(cost.get("flops", 0)) if cost else None


def _moments(leaf: Any) -> tuple[float | None, float | None]:
    """Returns the mean and the standard deviation, if the leaf has values."""
    if isinstance(leaf, jax.ShapeDtypeStruct) or not leaf.size:
        return None, None
    values = jnp.abs(leaf) if jnp.iscomplexobj(leaf) else jnp.asarray(leaf, jnp.float32)
    return float(values.mean()), float(values.std())


Summary = ModelSummary
"""The name that users' own pickles of a `ModelSummary` may have for it."""
