"""The pickle backend: real pickles, which jaxckpt itself never unpickles.

Each item is one file. The opcodes are written here, one by one, so that the offset of every
array's bytes is known; reading goes straight to those offsets.
"""

import functools
import math
import pickle
import struct
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from jaxckpt._errors import CorruptError
from jaxckpt._storage import checksums
from jaxckpt._storage.location import Buffer, Location
from jaxckpt._storage.manifest import Contents
from jaxckpt._tree import classes
from jaxckpt._tree.constants import decode_constant, encode_constant
from jaxckpt._tree.dtypes import EXTENDED, aligned_empty, as_bytes
from jaxckpt._tree.nodes import Array, Branch, Constant, Data, Node, arrays, is_none

ALWAYS_WRITTEN = ("params", "model_state", "optimizer_state", "epoch", "tree")


def prepare() -> bool:
    return True


def write(folder: Location, items: Mapping[str, Node], data: Data) -> Contents:
    files = {}
    layout: dict[str, list[Any]] = {}
    for name, node in items.items():
        if name in ALWAYS_WRITTEN or not _is_unset(node):
            layout[name] = []
            pieces = _pieces(node, data, layout[name])
            files[f"{name}.pkl"] = checksums.write_file(folder / f"{name}.pkl", pieces)
    return Contents(dict(items), files, layout)


def _is_unset(node: Node) -> bool:
    return is_none(node) or (isinstance(node, Branch) and not node.children)


def read(folder: Location, contents: Contents, names: Collection[str]) -> Data:
    data = {}
    for name in names:
        nodes, file = arrays(contents.items[name]), folder / f"{name}.pkl"
        if file.name not in contents.files and not nodes:
            continue
        offsets = contents.layout.get(name, [])
        if file.name not in contents.files or not _in_bounds(
            nodes, offsets, contents.files[file.name].size
        ):
            raise CorruptError(f"The manifest places arrays outside {file}.")
        checksums.check_size(file, contents.files[file.name])
        into = []
        for node, offset in zip(nodes, offsets, strict=True):
            data[node] = aligned_empty(node.stored_shape, node.stored_dtype)
            into.append((offset, as_bytes(data[node]).data))
        checksums.read_file(file, contents.files[file.name], into)
    return data


def _in_bounds(nodes: list[Array], offsets: list[Any], size: int) -> bool:
    end = 0
    for node, offset in zip(nodes, offsets, strict=False):
        if type(offset) is not int or offset < end:
            return False
        end = offset + node.nbytes
    return len(nodes) == len(offsets) and end <= size


def _pieces(root: Node, data: Data, offsets: list[int]) -> Iterator[Buffer]:
    """Yields the pickle of `root`, and appends the offset of each array to `offsets`."""
    position, pending = 0, [pickle.PROTO, b"\x05"]
    for part in _opcodes(root):
        if isinstance(part, bytes):
            pending.append(part)
            continue
        opcodes, pending = b"".join(pending), []
        offsets.append(position + len(opcodes))
        position = offsets[-1] + data[part].nbytes
        yield opcodes
        yield as_bytes(data[part])
    yield b"".join([*pending, pickle.STOP])


def _opcodes(node: Node) -> Iterator[bytes | Array]:
    """Yields opcodes that need no class but NumPy's, optax's, Flax's and Python's own."""
    if isinstance(node, Constant):
        yield _literal(node.value)
    elif isinstance(node, Array):
        yield _array_header(node.stored_shape, node.stored_dtype)
        yield node
        yield pickle.TUPLE3 + pickle.REDUCE
    elif node.kind == "variable":
        yield from _opcodes(node.children["value"])
    else:
        opening, keyed, closing = _container(node)
        yield opening
        for key, child in node.children.items():
            if keyed:
                yield _literal(key)
            yield from _opcodes(child)
        yield closing


def _container(node: Branch) -> tuple[bytes, bool, bytes]:
    """Returns the opcodes before the children, whether they have keys, and the opcodes after."""
    details = node.details or {}
    match node.kind:
        case "none":
            return pickle.NONE, False, b""
        case "list":
            return pickle.MARK, False, pickle.LIST
        case "tuple":
            return pickle.MARK, False, pickle.TUPLE
        case "ordered":
            empty = _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
            return empty + pickle.MARK, True, pickle.SETITEMS
        case "frozen":
            call = pickle.DICT + pickle.TUPLE1 + pickle.REDUCE
            return _global("flax.core", "FrozenDict") + pickle.MARK, True, call
        case "namedtuple" if classes.in_package(details["module"], "optax"):
            name = details["name"]
            # A public name lasts longer than the private module that defines it.
            module = "optax" if classes.already_imported("optax", name) else details["module"]
            if getattr(classes.already_imported(module, name), "_fields", 0) == (*node.children,):
                return _global(module, name) + pickle.MARK, False, pickle.TUPLE + pickle.NEWOBJ
    return pickle.MARK, True, pickle.DICT


@functools.lru_cache(maxsize=1024)
def _array_header(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """Returns `numpy.ndarray(shape, dtype, bytearray(`, which the array's bytes follow."""
    argument = _global("ml_dtypes", dtype.name) if dtype.name in EXTENDED else _literal(dtype.str)
    call = _global("numpy", "dtype") + argument + pickle.TUPLE1 + pickle.REDUCE
    length = pickle.BYTEARRAY8 + struct.pack("<Q", math.prod(shape) * dtype.itemsize)
    return _global("numpy", "ndarray") + _literal(shape) + call + length


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _literal(value: Any) -> bytes:
    if type(value) is tuple:
        return pickle.MARK + b"".join(map(_literal, value)) + pickle.TUPLE
    if type(value) not in (int, str):
        # A subclass, such as an enum, would make the file depend on the user's code.
        value = decode_constant(encode_constant(value))
    # Protocol 3 has no frames, and it numbers its memo entries itself, so its opcodes can be
    # spliced into another pickle once they are without PROTO and STOP.
    return pickle.dumps(value, protocol=3)[2:-1]
