"""Predictions: writing them beside a run's saves, and reading them back."""

from jaxckpt.evaluation._pickles import PickleReader, PickleWriter, create_writer, load_predictions

__all__ = ["PickleReader", "PickleWriter", "create_writer", "load_predictions"]
