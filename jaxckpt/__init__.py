"""A checkpoint and evaluation store for JAX and Flax."""

from jaxckpt._checkpoint.checkpoint import Checkpoint
from jaxckpt._checkpoint.config import create_checkpoint, default_config, load_checkpoint
from jaxckpt._checkpoint.functions import describe, latest_run, load, save, verify
from jaxckpt._checkpoint.info import SaveInfo
from jaxckpt._checkpoint.keep import Keep
from jaxckpt._checkpoint.state import State
from jaxckpt._errors import (
    CheckpointError,
    ConversionError,
    CorruptError,
    MismatchError,
    NotFoundError,
    UnsafePickleError,
)
from jaxckpt.convert import Conversion, from_torch, read_torch
from jaxckpt.evaluation import (
    PickleReader,
    PickleWriter,
    PredictionReader,
    PredictionWriter,
    compare,
    conformal,
    create_writer,
    evaluate,
    list_predictions,
    load_predictions,
    predict,
)
from jaxckpt.training import load_pretrained

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Conversion",
    "ConversionError",
    "CorruptError",
    "Keep",
    "MismatchError",
    "NotFoundError",
    "PickleReader",
    "PickleWriter",
    "PredictionReader",
    "PredictionWriter",
    "SaveInfo",
    "State",
    "UnsafePickleError",
    "compare",
    "conformal",
    "create_checkpoint",
    "create_writer",
    "default_config",
    "describe",
    "evaluate",
    "from_torch",
    "latest_run",
    "list_predictions",
    "load",
    "load_checkpoint",
    "load_predictions",
    "load_pretrained",
    "predict",
    "read_torch",
    "save",
    "verify",
]
