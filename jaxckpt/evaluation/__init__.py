"""Predictions: writing them beside a run's saves, reading them back, and analysing them.

Only the names in `__all__` are public. The others are imported here for the command line.
"""

from jaxckpt.evaluation._plots.classifiers import (
    plot_confusion,
    plot_precision_recall,
    plot_reliability,
    plot_roc,
    plot_set_sizes,
)
from jaxckpt.evaluation._plots.history import plot_history
from jaxckpt.evaluation._plots.residuals import plot_residuals
from jaxckpt.evaluation._plots.slices import plot_slices
from jaxckpt.evaluation._statistics.calibration import Calibration, calibrate
from jaxckpt.evaluation._statistics.compare import compare
from jaxckpt.evaluation._statistics.compare import comparison_rows as comparison_rows
from jaxckpt.evaluation._statistics.compare import named_slices as named_slices
from jaxckpt.evaluation._statistics.conformal import conformal
from jaxckpt.evaluation._statistics.evaluate import evaluate, per_example
from jaxckpt.evaluation._statistics.paired import paired
from jaxckpt.evaluation._statistics.result import interval_text as interval_text
from jaxckpt.evaluation._statistics.runs import labelled_runs as labelled_runs
from jaxckpt.evaluation._statistics.runs import reader_at as reader_at
from jaxckpt.evaluation._statistics.temperature import fit_temperature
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
    "Calibration",
    "PickleReader",
    "PickleWriter",
    "PredictionColumn",
    "PredictionInfo",
    "PredictionReader",
    "PredictionWriter",
    "calibrate",
    "compare",
    "conformal",
    "create_writer",
    "evaluate",
    "fit_temperature",
    "list_predictions",
    "load_predictions",
    "paired",
    "per_example",
    "plot_confusion",
    "plot_history",
    "plot_precision_recall",
    "plot_reliability",
    "plot_residuals",
    "plot_roc",
    "plot_set_sizes",
    "plot_slices",
    "predict",
]
