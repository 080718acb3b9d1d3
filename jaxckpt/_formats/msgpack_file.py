"""The msgpack files of Flax, and of Orbax before 0.6."""

import functools
from typing import Any

import numpy as np

from jaxckpt._formats.parsing import cut_short, parsing
from jaxckpt._storage.location import Reader
from jaxckpt._tree.dtypes import checked_shape, dtype_from_name
from jaxckpt._tree.nodes import MAX_DEPTH

_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4


def read_msgpack(reader: Reader) -> Any:
    """Returns the file's tree. The format has no index, so this reads its arrays too."""
    import msgpack

    reader.stream.seek(0)
    with parsing(reader.location, "Flax msgpack file", msgpack.UnpackException):
        # No length field can then claim more than the file has.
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
    extension = functools.partial(_extension, depth)
    return {"strict_map_key": False, "object_hook": _joined, "ext_hook": extension}


def _extension(depth: int, code: int, data: bytes) -> Any:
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


def _joined(node: dict[Any, Any]) -> Any:
    """Flax cuts an array of over 1 GiB into chunks."""
    if "__msgpack_chunked_array__" not in node:
        return node
    chunks, shape = (
        [part[str(i)] for i in range(len(part))] for part in (node["chunks"], node["shape"])
    )
    return np.concatenate(chunks).reshape(checked_shape(shape))
