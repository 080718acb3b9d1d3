"""The two ways to lay a save's data out in its folder: pickles, and an Orbax checkpoint."""

from collections.abc import Collection, Mapping
from typing import Protocol

import jax

from jaxckpt._backends import orbax_backend, pickle_backend
from jaxckpt._errors import CheckpointError, choices
from jaxckpt._storage.location import Location
from jaxckpt._storage.manifest import Contents
from jaxckpt._tree.nodes import Data, Node


class Backend(Protocol):
    def prepare(self) -> bool:
        """Imports what `write` needs. Returns whether a write can go on while Python exits."""

    def write(self, folder: Location, items: Mapping[str, Node], data: Data) -> Contents:
        """Writes `items` into `folder`, and syncs every file and subfolder."""

    def read(self, folder: Location, contents: Contents, names: Collection[str]) -> Data:
        """Returns the arrays of the named items. Raises `CorruptError` on a failed checksum."""


_BACKENDS: dict[str, Backend] = {"pickle": pickle_backend, "orbax": orbax_backend}


def backend_named(name: str) -> Backend:
    if not isinstance(name, str) or name not in _BACKENDS:
        raise CheckpointError(f"There is no backend {name!r}. {choices(name, _BACKENDS)}")
    return _BACKENDS[name]


def backend_for_saving(name: str | None) -> str:
    """Returns the name of the backend that a save from this process uses."""
    if jax.process_count() > 1:
        raise CheckpointError(
            f"jaxckpt saves from one JAX process only, and this job has {jax.process_count()}."
        )
    return "pickle" if name is None else name
