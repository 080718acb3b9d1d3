"""Reads byte ranges of a table's files, and decides which of the files stay open."""

import weakref
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from jaxckpt._errors import CorruptError
from jaxckpt._storage import manifest
from jaxckpt._storage.location import ABSENT, Location, Reader
from jaxckpt._tree.dtypes import HostArray

FILES_ALWAYS_HELD = 2
# A table of more files holds them all, within these limits for one table and for the process.
_MOST_FOR_A_TABLE = 8
_MOST_FOR_THE_PROCESS = 64
# Ranges that are this close are fetched in one request, together with the bytes between them.
_LARGEST_GAP = 16 << 10

_held: "weakref.WeakSet[Reader]" = weakref.WeakSet()


class ByteRange(NamedTuple):
    """Bytes to read: their place in a file, the memory that receives them, and their checksum."""

    offset: int
    into: HostArray
    checksum: str


def hold_open(folder: Location, names: Collection[str]) -> dict[str, Reader]:
    """Opens a few of a table's files, which then stay readable if a writer replaces the table."""
    if not folder.is_local:
        return {}
    all_fit = len(names) <= min(_MOST_FOR_A_TABLE, _MOST_FOR_THE_PROCESS - len(_held))
    readers = {}
    for name in names if all_fit else list(names)[:FILES_ALWAYS_HELD]:
        try:
            readers[name] = (folder / name).open()
        except ABSENT:
            raise _missing(folder / name) from None
    _held.update(readers.values())
    return readers


def read_ranges(file: Location, held: Reader | None, ranges: Sequence[ByteRange]) -> None:
    """Fills and verifies the ranges. Neither the reading nor the hashing holds the GIL."""
    requests: list[tuple[int, list[memoryview]]] = []
    end = 0
    for offset, into, _ in sorted(ranges, key=lambda each: each.offset):
        if requests and 0 <= offset - end <= _LARGEST_GAP:
            requests[-1][1].extend([np.empty(offset - end, np.uint8).data, into.data])
        else:
            requests.append((offset, [into.data]))
        end = offset + len(into)
    try:
        is_whole = all((held or file).read_into(*request) for request in requests)
    except ABSENT:
        raise _missing(file) from None
    if not is_whole:
        raise CorruptError(f"{file} was cut short while it was being read.")
    for offset, into, checksum in ranges:
        hasher = xxhash.xxh3_64()
        hasher.update(into.data)
        if hasher.hexdigest() != checksum:
            raise CorruptError(
                f"{file} fails its checksum in bytes {offset:,} to {offset + len(into):,}."
            )


def _missing(file: Location) -> CorruptError:
    if (file.parent / manifest.NAME).exists():
        return CorruptError(f"{file} is missing.")
    return CorruptError(
        f"{file} is missing: its table has been replaced or deleted since it was opened. Open a "
        "new PredictionReader."
    )
