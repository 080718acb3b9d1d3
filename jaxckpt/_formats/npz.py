"""Reads NumPy's `.npy` and `.npz` files."""

import io
import math
import tokenize
from typing import Any

import numpy as np

from jaxckpt._errors import CheckpointError
from jaxckpt._formats.lazy import Fill, MemoryReader, contiguous_array, fill_from
from jaxckpt._formats.parsing import cut_short, parsing
from jaxckpt._formats.pickles import read_pickle
from jaxckpt._formats.zips import ZipArchive, ZipMember
from jaxckpt._storage.location import Location, Reader
from jaxckpt._tree.dtypes import EXTENDED, checked_shape, dtype_name

# NumPy refuses a header of over 10,000 bytes. The rest is for the signature and the length.
_HEADER_BYTES = 10_016


def read_npy(reader: Reader, *, trusted: bool) -> Any:
    return _parse_npy(reader.location, reader, fill_from(reader), trusted)


def read_npz(archive: ZipArchive, *, trusted: bool) -> dict[str, Any]:
    tree = {}
    for name in archive.entries:
        member = archive.member(name)
        where = archive.reader.location / name
        tree[name.removesuffix(".npy")] = _parse_npy(where, member, member.read_into, trusted)
    return tree


def _parse_npy(where: Location, file: Reader | ZipMember, fill: Fill, trusted: bool) -> Any:
    """Returns a lazy array for one `.npy` file, or the unpickled value if it holds objects."""
    head = file.read(0, _HEADER_BYTES)
    if len(head) < 10 + int.from_bytes(head[8:10], "little") <= _HEADER_BYTES:
        raise cut_short(where, "it ends inside its header")
    header = io.BytesIO(head)
    with parsing(where, "NumPy file", SyntaxError, tokenize.TokenError):
        if np.lib.format.read_magic(header) == (1, 0):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(header)
        else:
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(header)
        shape, start = checked_shape(shape), header.tell()
    if dtype.hasobject:
        # `np.savez(params=tree)` stores the tree as a pickled object array with no axes.
        value = read_pickle(MemoryReader(where, file.read(0, file.size)[start:]), trusted=trusted)
        return value.item() if isinstance(value, np.ndarray) and not value.ndim else value
    if dtype == np.dtype("V2"):
        # NumPy writes a dtype that it lacks as raw bytes. JAX's only 2-byte one is bfloat16.
        dtype = EXTENDED["bfloat16"]
    if dtype_name(dtype) is None:
        raise CheckpointError(
            f"{where} has the dtype {dtype}, which does not say what its values are."
        )
    needed = start + math.prod(shape) * dtype.itemsize
    if needed > file.size:
        raise cut_short(where, f"it has {file.size:,} of {needed:,} bytes")
    return contiguous_array(fill, start, shape, dtype, fortran=fortran)
