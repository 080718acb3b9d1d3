"""Runs a function over batches, into a writer."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxckpt._errors import CheckpointError
from jaxckpt.evaluation._store.columns import differing, length
from jaxckpt.evaluation._store.writer import PredictionWriter

_CARRIED = ("labels", "ids", "mask")


def predict(fn: Callable[[Any], Any], batches: Iterable[Any], writer: PredictionWriter) -> None:
    """Appends `fn(batch)` for each batch, under a progress bar.

    Args:
        fn: Returns a dict of columns, in which `mask` is taken for the mask. Or it returns just the
            logits, which are stored with any `labels`, `ids` and `mask` that the batch has.
        writer: It is closed at the end, unless it is in a `with` block of the caller's.
    """
    if not writer._is_entered:
        with writer:
            return predict(fn, batches, writer)
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    is_seen = (
        bool(importlib.util.find_spec("ipywidgets")) if console.is_jupyter else console.is_terminal
    )
    if is_seen:
        batches = track(batches, "Predicting", console=console)
    for index, batch in enumerate(batches):
        columns = fn(batch)
        if not isinstance(columns, Mapping):
            given = batch if isinstance(batch, Mapping) else {}
            columns = {"logits": columns, **{n: given[n] for n in _CARRIED if n in given}}
        mask, columns = columns.get("mask"), {n: v for n, v in columns.items() if n != "mask"}
        if index == 0 and "ids" not in columns and writer.rows == writer._resumed_rows > 0:
            _check_goes_on(writer, columns, mask)
        writer.append(columns, mask)


def _check_goes_on(writer: PredictionWriter, columns: Mapping[str, Any], mask: Any) -> None:
    """Without ids, a resumed evaluation that starts over would store its first rows twice."""
    _, rows = writer._checked(columns, mask)
    if size := min(length(rows), writer.rows):
        stored = writer._appender.stored(np.arange(size))
        if not any(differing(stored[name], rows[name][:size]).any() for name in rows):
            raise CheckpointError(
                f"{writer._store} has {writer.rows:,} rows already, and the batches start from the "
                "first again. Skip those rows, or add an ids column."
            )
