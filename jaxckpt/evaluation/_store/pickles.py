"""Predictions as single pickles, `<run>/<name>.pkl`."""

import os
import pickle
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxckpt._checkpoint.config import config_path
from jaxckpt._errors import CheckpointError, MismatchError
from jaxckpt._storage.location import PathLike
from jaxckpt.evaluation._store.directory import PredictionStore
from jaxckpt.evaluation._store.reader import PredictionReader, read_pickled


class _PickleFile:
    def __init__(self, path: PathLike, name: str) -> None:
        self._store = PredictionStore.of(path, name)
        self._file = self._store.pickle
        self.path = os.path.join(os.path.expanduser(path), f"{name}.pkl")


class PickleWriter(_PickleFile):
    """Writes `<path>/<name>.pkl`, which is its `.path`. Nothing is created before `write`."""

    def write(self, values: Any) -> None:
        """Replaces the file with a pickle of `values`, durably and all or nothing."""
        self._store.check_writable()
        self._file.parent.make_folder()
        try:
            with self._file.replace() as write:
                pickle.dump(values, types.SimpleNamespace(write=write), protocol=4)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise CheckpointError(f"Cannot write {self._file}: {error}") from error


class PickleReader(_PickleFile):
    """Reads `<path>/<name>.pkl`, which is its `.path`. It runs no code unless `trusted`."""

    def __init__(self, path: PathLike, name: str, *, trusted: bool = False) -> None:
        super().__init__(path, name)
        self._trusted = trusted

    def read(self) -> Any:
        """Returns what the file holds, or the columns of a newer `PredictionWriter` result."""
        if self._store.newest() is None:
            return read_pickled(self._file, self._trusted)
        return PredictionReader(self._store.run.path, self._store.name).read()


def create_writer(config: Any, key: str) -> PickleWriter:
    """Returns a writer for `<config.path>/<key>.pkl`."""
    return PickleWriter(config_path(config), key)


def load_predictions(
    path: PathLike, key: str = "eval", val_examples: int = 0, *, trusted: bool = False
) -> dict[str, Any]:
    """Returns the logits and labels of `<key>_test`, and of `<key>_val` if `val_examples > 0`.

    Returns:
        A new dict of `data`, `test_logits`, `test_labels`, `val_logits` and `val_labels`. The last
        two are whole, whatever `val_examples` is, or else empty.
    """
    result: dict[str, Any] = {"data": {"groups": {}}}
    for split in ("test", "val"):
        if split == "val" and val_examples <= 0:
            result.update(val_logits=np.empty(0, np.float32), val_labels=np.empty(0, np.float32))
            continue
        reader = PickleReader(path, f"{key}_{split}", trusted=trusted)
        values = reader.read()
        if not isinstance(values, Mapping) or not {"logits", "labels"} <= set(values):
            found = list(values) if isinstance(values, Mapping) else type(values).__name__
            raise MismatchError(f"{reader.path} must hold 'logits' and 'labels', but has {found}.")
        result.update({f"{split}_{column}": values[column] for column in ("logits", "labels")})
    return result
