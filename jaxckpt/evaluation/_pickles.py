"""Predictions as single pickles, `<run>/<name>.pkl`."""

import os
import pickle
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxckpt._checkpoint.config import config_path
from jaxckpt._checkpoint.run import missing_path
from jaxckpt._checkpoint.saves import source_within_save
from jaxckpt._errors import CheckpointError, MismatchError
from jaxckpt._formats.pickles import pickle_source
from jaxckpt._storage.location import Location, PathLike


class _PickleFile:
    def __init__(self, path: PathLike, name: str) -> None:
        if not isinstance(name, str) or {"", ".."} & set(name.split("/")) or "\0" in name:
            raise CheckpointError(f"{name!r} is not the name of a file within {path}.")
        self._file = Location.of(path) / f"{name}.pkl"
        self.path = os.path.join(os.path.expanduser(path), f"{name}.pkl")


class PickleWriter(_PickleFile):
    """Writes `<path>/<name>.pkl`, which is its `.path`. Nothing is created before `write`."""

    def write(self, values: Any) -> None:
        """Replaces the file with a pickle of `values`, durably and all or nothing."""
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
        """Returns what the file holds."""
        if not self._file.exists():
            raise missing_path(self._file)
        source = source_within_save(self._file)
        return (source or pickle_source(self._file.open(), trusted=self._trusted)).load()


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
