"""Several runs side by side."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxckpt._display import analysis_library
from jaxckpt._errors import CheckpointError
from jaxckpt._run.opening import existing
from jaxckpt._run.run import Run, not_abandoned
from jaxckpt._storage.location import PathLike
from jaxckpt.evaluation._metrics.multiclass import MEANS, evaluate
from jaxckpt.evaluation._store.reader import PredictionReader

COMPARED_METRICS = ("rows", *MEANS, "ece")
Runs = PathLike | Iterable[PathLike] | Mapping[str, PathLike]


def compare(runs: Runs, name: str = "eval_test", *, trusted: bool = False) -> Any:
    """Returns a DataFrame with a row for each run: its metrics, and the config fields that differ.

    Args:
        runs: Their folders, or a dict from a label to each.
        name: The predictions to evaluate.
    """
    pandas = analysis_library("pandas", "compare")
    return pandas.DataFrame(comparison_rows(runs, name, trusted)).set_index("run")


def comparison_rows(runs: Runs, name: str, trusted: bool) -> list[dict[str, Any]]:
    runs = [runs] if isinstance(runs, str | os.PathLike) else runs
    labelled = list(runs.items()) if isinstance(runs, Mapping) else [(str(r), r) for r in runs]
    if not labelled:
        raise CheckpointError("There are no runs to compare.")
    rows, configs = [], []
    for label, path in labelled:
        metrics = evaluate(PredictionReader(path, name, trusted=trusted))
        rows.append({"run": label, **{key: metrics[key] for key in COMPARED_METRICS}})
        configs.append(_config(path))
    for field in dict.fromkeys(field for config in configs for field in config):
        values = [config.get(field) for config in configs]
        # As text, so that NaN equals itself.
        if len({json.dumps(value) for value in values}) > 1:
            column = f"config.{field}" if field in rows[0] else field
            for row, value in zip(rows, values, strict=True):
                row[column] = value
    return rows


def _config(path: PathLike) -> dict[str, Any]:
    """Returns the newest stored config, without the fields that only say where the run is."""
    summaries = reversed(not_abandoned(Run(existing(path)).summaries()).values())
    config = next((summary.info.config for summary in summaries if summary.info.config), {})
    return {
        name: value for name, value in _fields(config) if name not in ("path", "checkpoint.path")
    }


def _fields(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _fields(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
