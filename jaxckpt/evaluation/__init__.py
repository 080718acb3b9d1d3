"""Predictions: writing them beside a run's saves, reading them back, and analysing them."""

from jaxckpt.evaluation._compare import compare
from jaxckpt.evaluation._conformal import conformal
from jaxckpt.evaluation._metrics import evaluate
from jaxckpt.evaluation._pickles import PickleReader, PickleWriter, create_writer, load_predictions
from jaxckpt.evaluation._plots import plot_confusion, plot_history, plot_reliability, plot_set_sizes
from jaxckpt.evaluation._predict import predict
from jaxckpt.evaluation._reader import PredictionReader
from jaxckpt.evaluation._store import list_predictions
from jaxckpt.evaluation._writer import PredictionWriter

__all__ = [
    "PickleReader",
    "PickleWriter",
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
