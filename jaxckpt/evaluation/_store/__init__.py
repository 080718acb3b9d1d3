"""Writes predictions to a run's folder, and reads them back."""

from jaxckpt.evaluation._store.directory import PredictionInfo

# Users' own pickles of a `PredictionInfo` may name this module, so it stays importable here.
__all__ = ["PredictionInfo"]
