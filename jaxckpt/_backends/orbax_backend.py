"""The Orbax backend: the save's folder is itself an Orbax checkpoint.

Orbax has no checksums on array data, so there are two layers of ours. One is over its files. The
other is over each array, and lets a partial restore check what it read without reading the rest.
"""

import sys
from collections.abc import Collection, Mapping
from typing import Any

import jax

from jaxckpt._backends import orbax_calls
from jaxckpt._backends.orbax_tree import from_orbax, orbax_tree, to_orbax
from jaxckpt._errors import CorruptError
from jaxckpt._storage import checksums
from jaxckpt._storage.location import Location
from jaxckpt._storage.manifest import Contents
from jaxckpt._tree.dtypes import HostArray, aligned_empty, as_bytes
from jaxckpt._tree.nodes import Array, Data, Node, arrays, leaves, path_name


def prepare() -> bool:
    # Orbax cannot be imported once the interpreter has begun to exit.
    orbax_calls.import_orbax()
    # These releases refuse to start a thread from then on, and Orbax starts several.
    return not (3, 12, 0) <= sys.version_info[:3] < (3, 12, 3)


def write(folder: Location, items: Mapping[str, Node], data: Data) -> Contents:
    orbax_calls.save_tree(folder, orbax_tree(items, lambda node: to_orbax(node, data[node])))
    files = {}
    for name, is_folder in folder.walk():
        (folder / name).sync()
        if not is_folder:
            files[name] = checksums.sum_file(folder / name)
    layout = {name: [_digest(data[leaf]) for leaf in arrays(node)] for name, node in items.items()}
    return Contents(dict(items), files, layout)


def _digest(array: HostArray) -> str:
    return checksums.digest(as_bytes(array))


def read(folder: Location, contents: Contents, names: Collection[str]) -> Data:
    whole = set(names) >= {name for name, node in contents.items.items() if arrays(node)}
    _check_files(folder, contents, with_data=whole)
    try:
        data = _restore(folder, {name: contents.items[name] for name in names})
        for name in names:
            found = [(p, n) for p, n in leaves(contents.items[name], (name,)) if n in data]
            for (path, node), saved in zip(found, contents.layout[name], strict=True):
                assert isinstance(node, Array)
                if _digest(data[node]) != saved:
                    raise CorruptError(f"{path_name(path)} in {folder} fails its checksum.")
    except Exception:
        # If a file is damaged, that is the cause to report.
        _check_files(folder, contents, with_data=True)
        raise
    return data


def _check_files(folder: Location, contents: Contents, *, with_data: bool) -> None:
    for name, expected in contents.files.items():
        if with_data or "d" not in name.split("/")[:-1]:
            checksums.read_file(folder / name, expected)
        else:
            checksums.check_size(folder / name, expected)


def _restore(folder: Location, items: Mapping[str, Node]) -> dict[Array, HostArray]:
    nodes = [leaf for node in items.values() for leaf in arrays(node)]
    data = {n: aligned_empty(n.stored_shape, n.stored_dtype) for n in nodes if not n.nbytes}
    if len(data) == len(nodes):
        return data
    places = orbax_tree(items, lambda node: node)
    wanted = jax.tree.map(lambda leaf: isinstance(leaf, Array), places)
    _collect(places, orbax_calls.restore_tree(folder, wanted), data)
    return data


def _collect(places: Any, restored: Any, data: dict[Array, HostArray]) -> None:
    if isinstance(places, Array):
        data[places] = from_orbax(places, restored)
    elif isinstance(places, dict | list):
        for key, place in places.items() if isinstance(places, dict) else enumerate(places):
            _collect(place, restored[key], data)
