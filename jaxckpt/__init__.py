"""A checkpoint and evaluation store for JAX and Flax."""

import importlib as _importlib
import typing as _typing

from jaxckpt._checkpoint.checkpoint import Checkpoint
from jaxckpt._checkpoint.config import create_checkpoint, default_config, load_checkpoint
from jaxckpt._checkpoint.functions import describe, latest_run, load, save, verify
from jaxckpt._checkpoint.state import State
from jaxckpt._errors import (
    CheckpointError,
    ConversionError,
    CorruptError,
    MismatchError,
    NotFoundError,
    UnsafePickleError,
)
from jaxckpt._run.info import SaveInfo
from jaxckpt._run.keep import Keep

if _typing.TYPE_CHECKING:
    from jaxckpt import convert as convert
    from jaxckpt import evaluation as evaluation
    from jaxckpt import training as training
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
else:
    # A program that only keeps checkpoints does not pay for importing these.
    _ON_FIRST_USE = ("evaluation", "convert", "training")

    def __getattr__(name):
        if name in _ON_FIRST_USE:
            return _importlib.import_module(f"{__name__}.{name}")
        for package in map(__getattr__, _ON_FIRST_USE if name in __all__ else ()):
            if name in package.__all__:
                globals()[name] = getattr(package, name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__, *_ON_FIRST_USE})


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
