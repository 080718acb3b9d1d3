"""Compares runs by their metrics, and by the config fields in which they differ."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from jaxckpt._display import analysis_library
from jaxckpt._errors import CheckpointError
from jaxckpt._run.opening import existing
from jaxckpt._run.run import Run, not_abandoned
from jaxckpt._storage.location import PathLike
from jaxckpt.evaluation._metrics.multiclass import ROW_METRICS, evaluate
from jaxckpt.evaluation._store.reader import PredictionReader

if TYPE_CHECKING:
    import pandas  # type: ignore[import-not-found, import-untyped, unused-ignore]

Runs: TypeAlias = PathLike | Iterable[PathLike] | Mapping[str, PathLike]

COMPARED_METRICS = ("rows", *ROW_METRICS, "ece")
"""The keys of `evaluate`'s result that become columns of a comparison."""

# Every run has its own path, so these fields would always differ.
_PATH_FIELDS = ("path", "checkpoint.path")


def compare(runs: Runs, name: str = "eval_test", *, trusted: bool = False) -> "pandas.DataFrame":
    """Evaluates the predictions of several runs, and puts the results side by side.

    It needs pandas, which is in the `analysis` extra.

    Args:
        runs: The runs' folders, or a dict from a label to a folder.
        name: The name of the predictions to evaluate in each run.
        trusted: Whether predictions that are stored as a pickle may run code when they are read.

    Returns:
        A DataFrame with a row for each run, indexed by its label or path. The columns are the
        scalar metrics of `evaluate`, and then the config fields in which the runs differ.

    Example:
        >>> for run, labels in [("runs/a", [0, 1]), ("runs/b", [0, 0])]:
        ...     with jaxckpt.PredictionWriter(run, "eval_test") as writer:
        ...         writer.append({"logits": np.eye(2), "labels": labels})
        >>> jaxckpt.compare(["runs/a", "runs/b"])["accuracy"].to_dict()
        {'runs/a': 1.0, 'runs/b': 0.5}
    """
    data_frame = analysis_library("pandas", "compare").DataFrame
    return data_frame(comparison_rows(runs, name, trusted)).set_index("run")


def comparison_rows(runs: Runs, name: str, trusted: bool) -> list[dict[str, Any]]:
    """Returns the rows of `compare` as dicts, with the label under `run`. It needs no pandas."""
    runs = [runs] if isinstance(runs, str | os.PathLike) else runs
    labelled = list(runs.items()) if isinstance(runs, Mapping) else [(str(r), r) for r in runs]
    if not labelled:
        raise CheckpointError("There are no runs to compare.")
    rows, configs = [], []
    for label, path in labelled:
        metrics = evaluate(PredictionReader(path, name, trusted=trusted))
        rows.append({"run": label, **{key: metrics[key] for key in COMPARED_METRICS}})
        configs.append(dict(_dotted_fields(_newest_config(path))))
    for field in dict.fromkeys(field for config in configs for field in config):
        values = [config.get(field) for config in configs]
        # Compared as JSON text, so that NaN equals itself.
        if field not in _PATH_FIELDS and len({json.dumps(value) for value in values}) > 1:
            column = f"config.{field}" if field in rows[0] else field
            for row, value in zip(rows, values, strict=True):
                row[column] = value
    return rows


def _newest_config(path: PathLike) -> Mapping[str, Any]:
    """Returns the config of the newest save that has one, or an empty dict."""
    summaries = reversed(not_abandoned(Run(existing(path)).summaries()).values())
    return next((summary.info.config for summary in summaries if summary.info.config), {})


def _dotted_fields(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value of a nested config under a name such as `optimizer.params.momentum`."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _dotted_fields(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
