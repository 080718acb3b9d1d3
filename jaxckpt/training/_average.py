"""The mean of the weights of several saves."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxckpt._checkpoint.fitting import fit_tree
from jaxckpt._errors import CheckpointError, MismatchError
from jaxckpt._formats.files import ReadOptions
from jaxckpt._formats.source import Source, refuse_unreadable
from jaxckpt._models.flattening import flatten_template
from jaxckpt._run.info import SaveInfo
from jaxckpt._run.opening import with_source
from jaxckpt._storage.location import PathLike
from jaxckpt._tree.dtypes import HostArray, aligned_empty
from jaxckpt._tree.fit import Fitting
from jaxckpt._tree.nodes import Array, Branch, Constant, Node, is_none, leaves, path_name, type_name

# Checksums are over blocks, so leaves smaller than this are read together.
_BATCH_BYTES = 8 << 20


def average(
    sources: Sequence[PathLike | SaveInfo],
    *,
    weights: Sequence[float] | None = None,
    like: Any = None,
) -> Any:
    """Returns the mean of the `params` of several saves, in their dtypes.

    It sums in float64, one leaf at a time, so it needs little more memory than its result. Leaves
    that are not floating come from the last source.

    Args:
        sources: `SaveInfo`s, as from `ckpt.history()`, or paths that `load` opens.
        weights: How much each source counts. They are divided by their sum.
        like: A template for the result, as for `load`, such as an NNX or Equinox module.

    Raises:
        MismatchError: If the trees differ in their keys, shapes or dtypes.
    """
    if isinstance(sources, str | os.PathLike | SaveInfo) or not (sources := list(sources)):
        raise CheckpointError(f"average needs a list of one or more saves, not {sources!r:.80}.")
    shares = _checked_weights(weights, len(sources))
    opened = [_params_of(s.path if isinstance(s, SaveInfo) else s) for s in sources]
    last = opened[-1]
    twins = [_paired_leaves(source, last) for source in opened]
    root = _with_mean_floats(last.root, twins, shares)

    def read_means(nodes: Sequence[Array], boxes: object) -> dict[Array, HostArray]:
        means = dict(last.read([node for node in nodes if not node.is_inexact]))
        for batch in _batches([node for node in nodes if node.is_inexact]):
            means.update(_means(batch, opened, twins, shares))
        return means

    mean = Source(last.label, root, loose=last.loose, read_parts=read_means)
    if like is None:
        return mean.load()
    fitted = fit_tree(mean, flatten_template(like, "like"), "match")
    return mean.fetch(fitted.root, fitted.fitting, None)()


def _checked_weights(weights: Sequence[float] | None, count: int) -> list[float]:
    try:
        values = [1.0] * count if weights is None else [float(weight) for weight in weights]
    except (TypeError, ValueError):
        values = []
    total = sum(values)
    if len(values) != count or not math.isfinite(total) or total <= 0:
        raise CheckpointError(
            f"weights must be {count} finite numbers with a sum above 0, not {weights!r:.80}."
        )
    return values


def _params_of(path: PathLike) -> Source:
    """A tree with no `params` of its own, such as one from `jaxckpt.save`, is taken whole."""
    source = with_source(path, lambda found: found, ReadOptions(), ["params"])
    root = source.root
    if isinstance(root, Branch) and "params" in root.children:
        root = root.children["params"]
    if is_none(root):
        raise CheckpointError(f"{source.label} has no params to average.")
    refuse_unreadable(root, source.label)
    return Source(source.label, root, loose=source.loose, read_parts=source.read_parts)


def _paired_leaves(source: Source, last: Source) -> dict[Node, Node]:
    """Returns, for each leaf of the last source, this source's leaf at the same place."""
    fitting = Fitting(loose=source.loose or last.loose)
    fitted = fitting.fit(source.root, last.root, ("params",))
    fitting.check(
        source.label, last.label, "Only trees of one form can be averaged.", has_dtypes_option=False
    )
    pairs: dict[Node, Node] = {}
    for (path, ours), (_, theirs) in zip(
        leaves(last.root, ("params",)), leaves(fitted), strict=True
    ):
        if type(ours) is not type(theirs):
            raise MismatchError(
                f"{path_name(path)} is {type_name(theirs)} in {source.label}, and "
                f"{type_name(ours)} in {last.label}."
            )
        pairs[ours] = theirs
    return pairs


def _with_mean_floats(node: Node, twins: list[dict[Node, Node]], shares: list[float]) -> Node:
    """Averages the Python floats, which the nodes hold themselves."""
    if isinstance(node, Branch):
        children = {k: _with_mean_floats(v, twins, shares) for k, v in node.children.items()}
        return Branch(node.kind, children, node.details, node.origin)
    if not isinstance(node, Constant) or not isinstance(node.value, float):
        return node
    values: list[Any] = [getattr(twin[node], "value", None) for twin in twins]
    if all(value == node.value for value in values):
        return node
    products = (share * value for share, value in zip(shares, values, strict=True) if share)
    return Constant(sum(products) / sum(shares))


def _batches(nodes: list[Array]) -> Iterator[list[Array]]:
    batch: list[Array] = []
    size = 0
    for node in nodes:
        if batch and size + node.nbytes > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(node)
        size += node.nbytes
    if batch:
        yield batch


def _means(
    batch: list[Array], sources: list[Source], twins: list[dict[Node, Any]], shares: list[float]
) -> dict[Array, HostArray]:
    is_complex = {node: node.stored_dtype.kind == "c" for node in batch}
    sums = {node: np.zeros(node.shape, complex if is_complex[node] else float) for node in batch}
    for source, twin, share in zip(sources, twins, shares, strict=True):
        data = source.read([twin[node] for node in batch]) if share else {}
        for node in batch if share else ():
            _add_scaled(sums[node], data[twin[node]], share)
    means = {node: aligned_empty(node.shape, node.stored_dtype) for node in batch}
    for node, mean in means.items():
        sums[node] /= sum(shares)
        mean[...] = sums[node]
    return means


def _add_scaled(total: HostArray, values: HostArray, share: float) -> None:
    """Works in pieces, so that no second array of the total's size is made."""
    flat, addend, piece = total.reshape(-1), values.reshape(-1), 1 << 18
    for start in range(0, flat.size, piece):
        flat[start : start + piece] += addend[start : start + piece].astype(total.dtype) * share
