"""One tree in a folder that Orbax wrote, from version 0.2 on.

Orbax cannot open all of its own older layouts, nor list shapes without a device for each array,
so this reads the tree from its metadata and the arrays through TensorStore.
"""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jaxckpt._backends.orbax_calls import os_error, plain_path
from jaxckpt._compat import paths
from jaxckpt._errors import CheckpointError, CorruptError
from jaxckpt._formats.lazy import lazy_array
from jaxckpt._formats.msgpack_file import read_msgpack
from jaxckpt._formats.parsing import parsing, read_json
from jaxckpt._storage.location import Location
from jaxckpt._tree.dtypes import HostArray, checked_shape
from jaxckpt._tree.nodes import MAX_DEPTH

_EMPTY = {"None": None, "NamedTuple": None, "Dict": dict, "List": list, "Tuple": tuple}
_PLACEHOLDER = "PLACEHOLDER://"
_SEQUENCE_KEY = 1
# Compressed zeros let a small folder stand for a large array, but not for one of any size.
_MAX_ARRAY = 1 << 40


def is_item(folder: Location, names: Collection[str]) -> bool:
    if not {"_METADATA", "_sharding", "manifest.ocdbt"}.isdisjoint(names):
        return True
    # TensorFlow has a text file of the same name.
    aggregate = folder / "checkpoint"
    return "checkpoint" in names and aggregate.is_file() and aggregate.read_bytes(1) >= b"\x80"


def read_item(folder: Location, only: Collection[str] | None = None) -> Any:
    """Returns the item's tree, with arrays that may have yet to be read.

    Args:
        only: The top-level keys that matter. The others get None, since opening arrays is slow.
    """
    with parsing(folder, "Orbax checkpoint"):
        item = _Item(folder)
        if (folder / "checkpoint").is_file():
            tree = read_msgpack((folder / "checkpoint").open())
            if only is not None and isinstance(tree, dict):
                tree = {key: child if key in only else None for key, child in tree.items()}
            return item.filled(tree)
        tree = item.from_metadata(only)
        # This is how Orbax stores one bare array.
        return tree["checkpoint"] if list(tree) == ["checkpoint"] and not item.ocdbt else tree


class _Item:
    def __init__(self, folder: Location) -> None:
        import tensorstore

        self._folder, names = folder, folder.names()
        self._context = tensorstore.Context({"cache_pool#ocdbt": {"total_bytes_limit": 10**8}})
        has_tree = "_METADATA" in names or not (folder / "checkpoint").is_file()
        self._metadata = read_json(folder / "_METADATA") if has_tree else {}
        self._strings = read_json(folder / "_strings.json") if "_strings.json" in names else {}
        self.ocdbt = self._metadata.get("use_ocdbt") or "manifest.ocdbt" in names
        self._types = {
            ".".join(str(part["key"]) for part in entry["key_metadata"]): entry["value_metadata"]
            for entry in self._metadata.get("tree_metadata", {}).values()
        }
        self._key_impls = {
            array["array_metadata"]["param_name"]: extra["random_key_impl"]
            for name in (folder / "array_metadatas").names()
            if name.startswith("process_")
            for array in read_json(folder / "array_metadatas" / name)["array_metadatas"]
            if "random_key_impl" in (extra := array["array_metadata"].get("ext_metadata") or {})
        }
        self._used: set[str] = set()

    def filled(self, node: Any, depth: int = 0) -> Any:
        """Returns the tree of the msgpack file, with arrays in place of its references to them."""
        if depth > MAX_DEPTH:
            raise CheckpointError(f"{self._folder} is nested over {MAX_DEPTH} deep.")
        if isinstance(node, dict):
            return {key: self.filled(child, depth + 1) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return type(node)(self.filled(child, depth + 1) for child in node)
        if isinstance(node, str) and node.startswith(_PLACEHOLDER):
            return self._leaf(node.removeprefix(_PLACEHOLDER))
        return node

    def from_metadata(self, only: Collection[str] | None) -> Any:
        root: dict[Any, Any] = {}
        for entry in self._metadata["tree_metadata"].values():
            parts, value = entry["key_metadata"], entry["value_metadata"]
            if len(parts) > MAX_DEPTH:
                raise CheckpointError(f"{self._folder} is nested over {MAX_DEPTH} deep.")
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
        return _with_lists(root)

    def _leaf(self, name: str) -> Any:
        if name in self._used:
            raise CorruptError(
                f"{self._folder} has two leaves whose keys join to {name!r}, and Orbax stored only "
                "one value for both."
            )
        self._used.add(name)
        kind = self._types.get(name, {}).get("value_type")
        if kind == "string" or name in self._strings:
            return functools.reduce(lambda node, part: node[part], name.split("/"), self._strings)
        if ".." in paths.with_slashes(name).split("/") or name.startswith("/"):
            raise ValueError(f"the array {name!r} lies outside the folder")
        shape, dtype = self._with_array(name, lambda store: (store.shape, store.dtype.numpy_dtype))
        read = functools.partial(self._with_array, name, _read)
        array = lazy_array(
            checked_shape(shape), dtype, read, "numpy" if kind == "np.ndarray" else "jax"
        )
        if array.nbytes > _MAX_ARRAY:
            raise ValueError(f"the array {name!r} is over the limit of 1 TiB")
        if kind == "scalar":
            return read().item()
        if name in self._key_impls:
            return jax.random.wrap_key_data(read(), impl=self._key_impls[name])
        return array if kind else dataclasses.replace(array, kind="numpy")

    def _with_array(self, name: str, action: Any) -> Any:
        import tensorstore

        with plain_path(self._folder) as path:
            store = _store_at(f"{path}/{name}")
            if self.ocdbt:
                base = _store_at(f"{path}/")
                store = {
                    "driver": "ocdbt",
                    "base": base,
                    "path": name,
                    "cache_pool": "cache_pool#ocdbt",
                }
            zarr3 = self._metadata.get("use_zarr3", False)
            spec = {"driver": "zarr3" if zarr3 else "zarr", "kvstore": store}
            try:
                strict = {**spec, "fill_missing_data_reads": False}
                opened = tensorstore.open(strict, read=True, context=self._context).result()
                # A missing chunk is damage, unless the writer left out those that were all zeros.
                stores_all = self._metadata.get("store_array_data_equal_to_fill_value")
                if not stores_all and opened.fill_value is not None:
                    opened = tensorstore.open(spec, read=True, context=self._context).result()
                return action(opened)
            except ValueError as error:
                cause = str(error).partition(" [")[0]
                damage = CorruptError(f"{name} in {self._folder} cannot be read: {cause}")
                raise os_error(error, self._folder) or damage from error


def _store_at(path: str) -> dict[str, Any]:
    if not path.startswith("gs://"):
        return {"driver": "file", "path": path}
    bucket, _, within = path.removeprefix("gs://").partition("/")
    return {"driver": "gcs", "bucket": bucket, "path": within}


def _read(store: Any) -> HostArray:
    return np.asarray(store.read().result())


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    children = {key: _with_lists(child) for key, child in node.items()}
    if children and children.keys() == set(range(len(children))):
        return [children[index] for index in range(len(children))]
    return children
