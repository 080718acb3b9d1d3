"""Predictions: writing them beside a run's saves, reading them back, and analysing them.

Only the names in `__all__` are public. The others are imported here for the command line.
"""

from jaxckpt.evaluation._metrics.multiclass import evaluate
from jaxckpt.evaluation._plots import plot_confusion, plot_history, plot_reliability, plot_set_sizes
from jaxckpt.evaluation._statistics.compare import COMPARED_METRICS as COMPARED_METRICS
from jaxckpt.evaluation._statistics.compare import compare
from jaxckpt.evaluation._statistics.compare import comparison_rows as comparison_rows
from jaxckpt.evaluation._statistics.conformal import conformal
from jaxckpt.evaluation._store.column import PredictionColumn
from jaxckpt.evaluation._store.directory import PredictionInfo, list_predictions
from jaxckpt.evaluation._store.exporting import export_predictions as export_predictions
from jaxckpt.evaluation._store.pickles import (
    PickleReader,
    PickleWriter,
    create_writer,
    load_predictions,
)
from jaxckpt.evaluation._store.predict import predict
from jaxckpt.evaluation._store.reader import PredictionReader
from jaxckpt.evaluation._store.writer import PredictionWriter

__all__ = [
    "PickleReader",
    "PickleWriter",
    "PredictionColumn",
    "PredictionInfo",
    "PredictionReader",
    "PredictionWriter",
    "compare",
    "conformal",
    "create_writer",
    "evaluate",
    "list_predictions",
    "load_predictions",
    "plot_confusion",
    "plot_history",
    "plot_reliability",
    "plot_set_sizes",
    "predict",
]
