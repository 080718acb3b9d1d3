"""How many weights a model has, what they look like, and what it costs to run."""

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
from jaxckpt.training._leaves import LeafSelection, selected


class ParameterCount(NamedTuple):
    total: int
    trainable: int
    frozen: int


class LeafSummary(NamedTuple):
    """`mean` and `std` are None for a leaf that has no values."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    size: int
    mean: float | None
    std: float | None
    trains: bool


@dataclasses.dataclass(frozen=True, repr=False)
class ModelSummary:
    """A row for each parameter, their count, and the forward pass's FLOPs. It prints as a table."""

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


def _parameters(weights: Any, trainable: LeafSelection | None) -> tuple[dict[str, Any], set[str]]:
    leaves = open_weights(weights).leaves
    found = {name: leaf.node.origin for name, leaf in leaves.items() if leaf.purpose == "parameter"}
    if not found:
        raise CheckpointError("Nothing is trainable: the weights have no parameters.")
    return found, set(found) if trainable is None else selected(found, trainable, "trainable")


def count_parameters(weights: Any, trainable: LeafSelection | None = None) -> ParameterCount:
    """Counts the values of the parameters, without statistics.

    Args:
        weights: Parameters, variables, an NNX or Equinox module, or Haiku's pair. They may be
            abstract.
        trainable: As for `freeze`. By default, all. If it picks none, that is an error.
    """
    found, names = _parameters(weights, trainable)
    total, trained = (sum(math.prod(found[name].shape) for name in some) for some in (found, names))
    return ParameterCount(total, trained, total - trained)


def summary(
    weights: Any,
    trainable: LeafSelection | None = None,
    *,
    forward: Callable[..., Any] | None = None,
    sample: Any = None,
) -> ModelSummary:
    """Describes each parameter. The first two arguments are as for `count_parameters`.

    Args:
        forward, sample: With both, XLA counts the FLOPs of `forward(weights, sample)`. A tuple is
            several arguments. It counts the body of a scan once.
    """
    if (forward is None) != (sample is None):
        raise CheckpointError("Counting FLOPs needs both forward= and sample=.")
    found, names = _parameters(weights, trainable)
    rows = [
        LeafSummary(name, x.shape, str(x.dtype), math.prod(x.shape), *_moments(x), name in names)
        for name, x in found.items()
    ]
    flops = None
    if forward is not None:
        arguments = sample if type(sample) is tuple else (sample,)
        compiled = jax.jit(lambda arrays, *rest: forward(with_settings(arrays, weights), *rest))
        cost: Any = compiled.lower(without_settings(weights), *arguments).compile().cost_analysis()
        flops = float(cost.get("flops", 0)) if cost else None
    return ModelSummary(rows, count_parameters(weights, trainable), flops)


def _moments(leaf: Any) -> tuple[float | None, float | None]:
    if isinstance(leaf, jax.ShapeDtypeStruct) or not leaf.size:
        return None, None
    values = jnp.abs(leaf) if jnp.iscomplexobj(leaf) else jnp.asarray(leaf, jnp.float32)
    return float(values.mean()), float(values.std())
