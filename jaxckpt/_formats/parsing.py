"""What the readers of other programs' files share: limits, and the wording of their errors."""

import contextlib
import json
import struct
from collections.abc import Iterator
from typing import Any

from jaxckpt._errors import BAD_DATA, CheckpointError, CorruptError
from jaxckpt._storage.location import ABSENT, Location

MAX_HEADER = 100 << 20
"""The most bytes of JSON in a header, an index or a metadata file."""


@contextlib.contextmanager
def parsing(where: object, what: str, *also: type[Exception]) -> Iterator[None]:
    """Reports what goes wrong in making sense of a file as damage to that file."""
    caught: tuple[type[Exception], ...] = (*BAD_DATA, struct.error, *also)
    try:
        yield
    except CheckpointError:
        raise
    except caught as error:
        cause = error if type(error) is ValueError else repr(error)
        raise CorruptError(f"{where} is not a valid {what}: {str(cause)[:300]}.") from error


def cut_short(where: object, detail: str) -> CorruptError:
    return CorruptError(f"{where} is cut short, as by a download that broke off: {detail}.")


def check_header_size(where: object, size: int, limit: int = MAX_HEADER) -> None:
    if size > limit:
        raise CheckpointError(
            f"{where} has a header of {size:,} bytes, and the limit is {limit >> 20:,} MiB."
        )


def read_json(file: Location) -> Any:
    try:
        check_header_size(file, file.size())
    except ABSENT:
        raise CorruptError(f"{file} is missing.") from None
    with parsing(file, "JSON file"):
        return json.loads(file.read_bytes())
