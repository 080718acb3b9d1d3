"""Runs a model over batches, and writes its predictions."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from jaxckpt.evaluation._store.columns import PYTHON_SEQUENCES, Batch
from jaxckpt.evaluation._store.writer import PredictionWriter

_Input = TypeVar("_Input")

_COPIED_FROM_BATCH = ("labels", "ids", "mask")


def predict(
    fn: Callable[[_Input], Batch | ArrayLike], batches: Iterable[_Input], writer: PredictionWriter
) -> None:
    """Appends `fn(batch)` to a writer for each batch, with a progress bar.

    Args:
        fn: Returns a dict of columns to store. Or `fn` returns only the logits, and the `labels`,
            `ids` and `mask` are taken from the batch, if the batch is a dict that has them. A
            `mask` with one value per row drops the rows where it is false, and is not stored. A
            mask of positions, such as one of shape `(rows, length)`, is stored as a column.
        batches: The inputs to `fn`.
        writer: Receives the rows. It is closed at the end, unless you have entered it in a `with`
            block.

    Example:
        >>> batches = [{"x": jnp.eye(2), "labels": jnp.arange(2)}] * 3
        >>> writer = jaxckpt.PredictionWriter("runs/a", "eval_test")
        >>> jaxckpt.predict(lambda batch: 2 * batch["x"], batches, writer)
        >>> jaxckpt.PredictionReader("runs/a", "eval_test").read("labels")
        {'labels': array([0, 1, 0, 1, 0, 1], dtype=int32)}
    """
    if not writer._is_entered:
        with writer:
            return predict(fn, batches, writer)
    for index, batch in enumerate(_with_progress_bar(batches)):
        output = fn(batch)
        if isinstance(output, Mapping):
            columns = dict(output)
        else:
            given = batch if isinstance(batch, Mapping) else {}
            columns = {"logits": output} | {n: given[n] for n in _COPIED_FROM_BATCH if n in given}
        mask = None if _masks_positions(columns.get("mask")) else columns.pop("mask", None)
        if index == 0:
            writer._check_not_starting_over(columns, mask)
        writer.append(columns, mask)


def _masks_positions(mask: Any) -> bool:
    is_object_array = isinstance(mask, np.ndarray) and mask.dtype == object and mask.ndim == 1
    if isinstance(mask, PYTHON_SEQUENCES) or is_object_array:
        return any(np.ndim(row) for row in mask)
    return bool(np.ndim(mask) > 1)


def _with_progress_bar(batches: Iterable[_Input]) -> Iterable[_Input]:
    """Adds a bar only where one can be drawn: on a terminal, or in Jupyter with ipywidgets."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    can_draw = importlib.util.find_spec("ipywidgets") if console.is_jupyter else console.is_terminal
    return track(batches, "Predicting", console=console) if can_draw else batches
