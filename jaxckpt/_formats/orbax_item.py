"""Reads one Orbax item, which is a folder that holds one tree, from Orbax 0.2 or later.

Orbax itself cannot open all of its older layouts, and cannot list shapes without a device for each
array. So this module reads the tree's structure from the metadata files, and the arrays through
TensorStore.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
import numpy as np

from jaxckpt._backends.orbax_calls import os_error, plain_path
from jaxckpt._compat import paths
from jaxckpt._errors import CorruptError
from jaxckpt._formats.lazy import lazy_array
from jaxckpt._formats.msgpack_file import read_msgpack
from jaxckpt._formats.parsing import parsing, read_json, too_deep
from jaxckpt._storage.location import Location
from jaxckpt._tree.dtypes import HostArray, checked_shape
from jaxckpt._tree.nodes import MAX_DEPTH

_T = TypeVar("_T")

# The `value_type`s that Orbax gives to a leaf with no data, and the container that each means.
_EMPTY = {"None": None, "NamedTuple": None, "Dict": dict, "List": list, "Tuple": tuple}
_PLACEHOLDER = "PLACEHOLDER://"
_SEQUENCE_KEY = 1
_CACHE_POOL = "cache_pool#ocdbt"
# A small folder can describe a huge array of zeros, so file sizes do not bound an array's size.
_MAX_ARRAY_BYTES = 1 << 40


def is_item(folder: Location, names: Collection[str]) -> bool:
    """Whether `folder`, whose entries are `names`, is an Orbax item."""
    if not {"_METADATA", "_sharding", "manifest.ocdbt"}.isdisjoint(names):
        return True
    # Old Orbax wrote a msgpack file named `checkpoint`. TensorFlow writes a text file of that name.
    aggregate = folder / "checkpoint"
    return "checkpoint" in names and aggregate.is_file() and aggregate.read_bytes(1) >= b"\x80"


def read_item(folder: Location, only: Collection[str] | None = None) -> Any:
    """Returns the item's tree, in which most arrays are lazy.

    Args:
        folder: The item's folder.
        only: The top-level keys to read. Other keys get None, because opening arrays is slow.
    """
    with parsing(folder, "Orbax checkpoint"):
        item = _ItemReader(folder)
        if (folder / "checkpoint").is_file():
            tree = read_msgpack((folder / "checkpoint").open())
            if only is not None and isinstance(tree, dict):
                tree = {key: child if key in only else None for key, child in tree.items()}
            return item.resolve_placeholders(tree)
        tree = item.from_metadata(only)
        # Orbax stores a tree that is a single array under the key "checkpoint".
        return tree["checkpoint"] if list(tree) == ["checkpoint"] and not item.ocdbt else tree


class _ItemReader:
    """Reads the leaves of one item, using its metadata files."""

    def __init__(self, folder: Location) -> None:
        import tensorstore

        self._folder, names = folder, folder.names()
        self._context = tensorstore.Context({_CACHE_POOL: {"total_bytes_limit": 10**8}})
        has_tree = "_METADATA" in names or not (folder / "checkpoint").is_file()
        self._metadata = read_json(folder / "_METADATA") if has_tree else {}
        self._strings = read_json(folder / "_strings.json") if "_strings.json" in names else {}
        self.ocdbt = self._metadata.get("use_ocdbt") or "manifest.ocdbt" in names
        self._types = {
            ".".join(str(part["key"]) for part in entry["key_metadata"]): entry["value_metadata"]
            for entry in self._metadata.get("tree_metadata", {}).values()
        }
        self._key_impls = _key_impls(folder / "array_metadatas")
        self._names_read: set[str] = set()

    def resolve_placeholders(self, node: Any, depth: int = 0) -> Any:
        """Returns an old item's msgpack tree, with each placeholder string replaced by its leaf."""
        if depth > MAX_DEPTH:
            raise too_deep(self._folder)
        if isinstance(node, dict):
            return {key: self.resolve_placeholders(child, depth + 1) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return type(node)(self.resolve_placeholders(child, depth + 1) for child in node)
        if isinstance(node, str) and node.startswith(_PLACEHOLDER):
            return self._leaf(node.removeprefix(_PLACEHOLDER))
        return node

    def from_metadata(self, only: Collection[str] | None) -> Any:
        """Returns the tree that `_METADATA` describes. `only` is as for `read_item`."""
        root: dict[Any, Any] = {}
        for entry in self._metadata["tree_metadata"].values():
            parts, value = entry["key_metadata"], entry["value_metadata"]
            if len(parts) > MAX_DEPTH:
                raise too_deep(self._folder)
            keys = [
                int(p["key"]) if p["key_type"] == _SEQUENCE_KEY else str(p["key"]) for p in parts
            ]
            if only is not None and keys[0] not in only:
                root[keys[0]] = None
                continue
            parent = functools.reduce(lambda node, key: node.setdefault(key, {}), keys[:-1], root)
            if value["value_type"] in _EMPTY:
                empty = _EMPTY[value["value_type"]]
                parent[keys[-1]] = empty and empty()
            elif value.get("skip_deserialize"):
                raise CorruptError(f"{self._folder / 'checkpoint'} is missing.")
            else:
                parent[keys[-1]] = self._leaf(".".join(map(str, keys)))
        return _restore_lists(root)

    def _leaf(self, name: str) -> Any:
        """Returns the leaf whose keys, joined with dots, are `name`."""
        if name in self._names_read:
            raise CorruptError(
                f"{self._folder} has two leaves whose keys join to {name!r}, and Orbax stored only "
                "one value for both."
            )
        self._names_read.add(name)
        kind = self._types.get(name, {}).get("value_type")
        if kind == "string" or name in self._strings:
            return functools.reduce(lambda node, part: node[part], name.split("/"), self._strings)
        if ".." in paths.with_slashes(name).split("/") or name.startswith("/"):
            raise ValueError(f"the array {name!r} lies outside the folder")
        shape, dtype = self._with_array(name, lambda store: (store.shape, store.dtype.numpy_dtype))
        read: Callable[[], Any] = functools.partial(self._with_array, name, _read)
        is_jax = bool(kind) and kind != "np.ndarray"
        array = lazy_array(checked_shape(shape), dtype, read, "jax" if is_jax else "numpy")
        if array.nbytes > _MAX_ARRAY_BYTES:
            raise ValueError(f"the array {name!r} is over the limit of 1 TiB")
        if kind == "scalar":
            return read().item()
        if name in self._key_impls:
            return jax.random.wrap_key_data(read(), impl=self._key_impls[name])
        return array

    def _with_array(self, name: str, action: Callable[[Any], _T]) -> _T:
        """Opens an array with TensorStore, and returns the result of calling `action` on it."""
        import tensorstore

        with plain_path(self._folder) as path:
            store = _kvstore_spec(f"{path}/{name}")
            if self.ocdbt:
                base = _kvstore_spec(f"{path}/")
                store = {"driver": "ocdbt", "base": base, "path": name, "cache_pool": _CACHE_POOL}
            zarr3 = self._metadata.get("use_zarr3", False)
            spec = {"driver": "zarr3" if zarr3 else "zarr", "kvstore": store}
            try:
                strict = {**spec, "fill_missing_data_reads": False}
                opened = tensorstore.open(strict, read=True, context=self._context).result()
                # A missing chunk means corruption, unless the writer omits all-zero chunks.
                stores_all = self._metadata.get("store_array_data_equal_to_fill_value")
                if not stores_all and opened.fill_value is not None:
                    opened = tensorstore.open(spec, read=True, context=self._context).result()
                return action(opened)
            except ValueError as error:
                cause = str(error).partition(" [")[0]
                damage = CorruptError(f"{name} in {self._folder} cannot be read: {cause}")
                raise os_error(error, self._folder) or damage from error


def _key_impls(folder: Location) -> dict[str, str]:
    """Returns the PRNG implementation of each array of typed keys, by the array's name."""
    found = {}
    for name in folder.names():
        entries = read_json(folder / name)["array_metadatas"] if name.startswith("process_") else []
        for entry in entries:
            extra = entry["array_metadata"].get("ext_metadata") or {}
            if "random_key_impl" in extra:
                found[entry["array_metadata"]["param_name"]] = extra["random_key_impl"]
    return found


def _kvstore_spec(path: str) -> dict[str, Any]:
    if not path.startswith("gs://"):
        return {"driver": "file", "path": path}
    bucket, _, within = path.removeprefix("gs://").partition("/")
    return {"driver": "gcs", "bucket": bucket, "path": within}


def _read(store: Any) -> HostArray:
    return np.asarray(store.read().result())


def _restore_lists(node: Any) -> Any:
    """Turns each dict whose keys are exactly 0 to n - 1 into a list."""
    if not isinstance(node, dict):
        return node
    children = {key: _restore_lists(child) for key, child in node.items()}
    if children and children.keys() == set(range(len(children))):
        return [children[index] for index in range(len(children))]
    return children
