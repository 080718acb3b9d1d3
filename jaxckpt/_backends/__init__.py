"""The two ways to lay a save's data out in its folder: pickles, and an Orbax checkpoint."""

from collections.abc import Collection, Mapping, Set
from typing import Protocol

from jaxckpt._backends import orbax_backend, orbax_calls, pickle_backend
from jaxckpt._errors import CheckpointError, choices
from jaxckpt._storage.location import Location
from jaxckpt._storage.manifest import Contents
from jaxckpt._tree.nodes import Array, Node
from jaxckpt._tree.shards import Boxes, HostValues


class Backend(Protocol):
    def prepare(self) -> bool:
        """Imports what `write` needs. Returns whether a write can go on while Python exits."""

    def arrange(
        self, items: Mapping[str, Node], data: HostValues
    ) -> tuple[Mapping[str, Node], HostValues]:
        """Returns the items and their data in the form in which this backend stores them."""

    def write(self, folder: Location, items: Mapping[str, Node], data: HostValues) -> Contents:
        """Writes `items` into `folder`, and syncs every file and subfolder."""

    def read(
        self,
        folder: Location,
        contents: Contents,
        names: Collection[str],
        wanted: Set[Array],
        boxes: Boxes,
    ) -> HostValues:
        """Returns the `wanted` arrays of the named items, or their `boxes`, under checksums."""


_BACKENDS: dict[str, Backend] = {"pickle": pickle_backend, "orbax": orbax_backend}


def backend_named(name: str) -> Backend:
    if not isinstance(name, str) or name not in _BACKENDS:
        raise CheckpointError(f"There is no backend {name!r}. {choices(name, _BACKENDS)}")
    return _BACKENDS[name]


def backend_for_saving(name: str | None, root: Location, processes: int) -> str:
    """Returns the name of the backend that a save uses, if it can be made at all."""
    name = name if name is not None else "pickle" if processes == 1 else "orbax"
    if backend_named(name) is orbax_backend:
        orbax_calls.check_reachable(root)
    elif processes > 1:
        raise CheckpointError(
            f"The pickle backend cannot save to {root} from {processes} processes, since one would "
            'have to hold the whole state. Leave out backend=, or pass backend="orbax".'
        )
    return name
