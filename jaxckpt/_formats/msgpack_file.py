"""Reads the msgpack files that Flax writes, and that Orbax wrote before version 0.6."""

import functools
from typing import Any

import numpy as np

from jaxckpt._formats.parsing import cut_short, parsing
from jaxckpt._storage.location import Reader
from jaxckpt._tree.dtypes import checked_shape, dtype_from_name
from jaxckpt._tree.nodes import MAX_DEPTH

# The codes of the msgpack extension types that Flax and Orbax define.
_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4


def read_msgpack(reader: Reader) -> Any:
    """Returns the file's tree. The format has no index, so this reads its arrays too."""
    import msgpack

    reader.stream.seek(0)
    with parsing(reader.location, "Flax msgpack file", msgpack.UnpackException):
        # The limit stops a corrupt length field from allocating more than the file's size.
        unpacker = msgpack.Unpacker(
            reader.stream, max_buffer_size=reader.size + 1024, **_options(0)
        )
        try:
            tree = unpacker.unpack()
        except (msgpack.OutOfData, ValueError) as error:
            if isinstance(error, msgpack.OutOfData) or "exceeds max_" in str(error):
                raise cut_short(reader.location, "it ends inside its msgpack data") from None
            raise
        if unpacker.tell() != reader.size:
            raise ValueError("it has bytes after its end")
    return tree


def _options(depth: int) -> dict[str, Any]:
    extension = functools.partial(_decode_extension, depth)
    return {"strict_map_key": False, "object_hook": _join_chunks, "ext_hook": extension}


def _decode_extension(depth: int, code: int, data: bytes) -> Any:
    import msgpack

    if code == _COMPLEX:
        return complex(*msgpack.unpackb(data))
    if code == _TUPLE and depth < MAX_DEPTH:
        return tuple(msgpack.unpackb(data, **_options(depth + 1)))
    if code not in (_ARRAY, _SCALAR):
        raise ValueError(f"unknown or too deeply nested extension type {code}")
    shape, name, buffer = msgpack.unpackb(data)
    array = np.frombuffer(buffer, dtype_from_name(name)).reshape(checked_shape(shape))
    return array[()] if code == _SCALAR else array.copy()


def _join_chunks(node: dict[Any, Any]) -> Any:
    """Reassembles an array of over 1 GiB, which Flax stores as a dict of chunks."""
    if "__msgpack_chunked_array__" not in node:
        return node
    shape = checked_shape(_as_list(node["shape"]))
    return np.concatenate(_as_list(node["chunks"])).reshape(shape)


def _as_list(stored: dict[str, Any]) -> list[Any]:
    """Flax stores a sequence as a dict with the keys "0", "1" and so on."""
    return [stored[str(index)] for index in range(len(stored))]
