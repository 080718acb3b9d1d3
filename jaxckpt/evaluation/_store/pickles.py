"""Writes and reads predictions as one plain pickle, `<run>/<name>.pkl`."""

import os
import pickle
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxckpt._checkpoint.config import config_path
from jaxckpt._errors import CheckpointError, MismatchError
from jaxckpt._storage.location import PathLike
from jaxckpt._typing import PyTree
from jaxckpt.evaluation._store.directory import PredictionStore
from jaxckpt.evaluation._store.opening import open_result, read_pickled


class _PickleFile:
    def __init__(self, path: PathLike, name: str) -> None:
        self._store = PredictionStore.of(path, name)
        self._file = self._store.pickle
        self.path = os.path.join(os.path.expanduser(path), f"{name}.pkl")


class PickleWriter(_PickleFile):
    """Writes predictions as one plain pickle. Nothing is created until `write` is called.

    For predictions that are large, or that need checksums, use `PredictionWriter`.

    Args:
        path: The run's folder, or its URL.
        name: The file's name, without `.pkl`.

    Attributes:
        path: The file, `<path>/<name>.pkl`.

    Example:
        >>> jaxckpt.PickleWriter("runs/a", "eval_test").path
        'runs/a/eval_test.pkl'
    """

    def write(self, values: PyTree) -> None:
        """Replaces the file atomically and durably.

        Args:
            values: Anything that can be pickled. Usually a dict of `logits` and `labels`.

        Example:
            >>> writer = jaxckpt.PickleWriter("runs/a", "eval_test")
            >>> writer.write({"logits": np.eye(2), "labels": np.arange(2)})
        """
        self._store.check_writable()
        self._file.parent.make_folder()
        try:
            with self._file.replace() as write:
                pickle.dump(values, types.SimpleNamespace(write=write), protocol=4)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise CheckpointError(f"Cannot write {self._file}: {error}") from error
        self._store.mark_superseded()


class PickleReader(_PickleFile):
    """Reads the pickle that `PickleWriter` writes.

    Args:
        path: The run's folder, or its URL.
        name: The file's name, without `.pkl`.
        trusted: Whether the pickle may run code. By default, one that would raises
            `UnsafePickleError`.

    Attributes:
        path: The file, `<path>/<name>.pkl`.

    Example:
        >>> jaxckpt.PickleReader("runs/a", "eval_test").path
        'runs/a/eval_test.pkl'
    """

    def __init__(self, path: PathLike, name: str, *, trusted: bool = False) -> None:
        super().__init__(path, name)
        self._trusted = trusted

    def read(self) -> PyTree:
        """Reads the predictions into memory.

        Returns:
            The object in the pickle. If `PredictionWriter` has written a table in its place, or
            there is no pickle, a dict of that table's columns.

        Example:
            >>> jaxckpt.PickleWriter("runs/a", "eval_test").write({"labels": np.arange(3)})
            >>> jaxckpt.PickleReader("runs/a", "eval_test").read()
            {'labels': array([0, 1, 2])}
        """
        opened = open_result(self._store)
        if opened is None:
            return read_pickled(self._file, self._trusted)
        table = opened.table
        return table.read(list(table.types), range(len(table)))


def create_writer(config: Any, key: str) -> PickleWriter:
    """Creates a `PickleWriter` for the run that a config names.

    Args:
        config: A config with a `path`, such as the one from `default_config`.
        key: The file's name, without `.pkl`.

    Returns:
        A writer for `<config.path>/<key>.pkl`.

    Example:
        >>> config = jaxckpt.default_config()
        >>> config.path = "runs/a"
        >>> jaxckpt.create_writer(config, "eval_test").path
        'runs/a/eval_test.pkl'
    """
    return PickleWriter(config_path(config), key)


def load_predictions(
    path: PathLike, key: str = "eval", val_examples: int = 0, *, trusted: bool = False
) -> dict[str, Any]:
    """Reads the logits and labels of a run's test split and, optionally, its validation split.

    Each split may have been written by `PickleWriter` or by `PredictionWriter`.

    Args:
        path: The run's folder, or its URL.
        key: The predictions are named `<key>_test` and `<key>_val`.
        val_examples: If it is above 0, all of the validation split is read, whatever the number.
        trusted: Whether a pickle may run code.

    Returns:
        A dict of `test_logits`, `test_labels`, `val_logits` and `val_labels`. The last two are
        empty arrays if the validation split was not read. It also has `data`, which is always
        `{"groups": {}}`.

    Example:
        >>> writer = jaxckpt.PickleWriter("runs/a", "eval_test")
        >>> writer.write({"logits": np.eye(2), "labels": np.arange(2)})
        >>> jaxckpt.load_predictions("runs/a")["test_labels"]
        array([0, 1])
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
