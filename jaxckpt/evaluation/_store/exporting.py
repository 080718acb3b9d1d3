"""Streams a table of predictions to one Parquet or CSV file."""

import csv
import io
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxckpt._errors import CheckpointError
from jaxckpt._formats.csv_cells import without_formula
from jaxckpt._storage.location import Buffer, Location
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._store.frames import array_text, widened
from jaxckpt.evaluation._store.reader import PredictionReader

_ROW_GROUP_BYTES = 32 << 20


def export_predictions(
    reader: PredictionReader, target: Location, form: str, columns: Sequence[str] | None
) -> None:
    """Replaces `target`, all or nothing, with a file in the format `"parquet"` or `"csv"`."""
    names = list(dict.fromkeys(reader._checked_names(columns)))
    if not names:
        raise CheckpointError(f"{reader.path} has no columns to export.")
    if target.is_folder():
        raise CheckpointError(f"{target} is a folder. Give the name of the {form} file to write.")
    target.parent.make_folder()
    with target.replace() as write:
        (_write_csv if form == "csv" else _write_parquet)(reader, names, write)


class _WriteOnlyFile(io.RawIOBase):
    """Presents a function that appends bytes as a file, which is what pyarrow writes to."""

    def __init__(self, write: Callable[[Buffer], None]) -> None:
        self._write = write

    def writable(self) -> bool:
        return True

    def write(self, data: Buffer) -> int:
        self._write(data)
        return len(data)


def _write_parquet(
    reader: PredictionReader, names: list[str], write: Callable[[Buffer], None]
) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    stream = reader._arrow_stream(names)
    with pq.ParquetWriter(_WriteOnlyFile(write), stream.schema) as writer:
        for batches in _row_groups(stream):
            writer.write_table(pa.Table.from_batches(batches))


def _row_groups(stream: Any) -> Iterator[list[Any]]:
    """Collects record batches, so that many small flushes do not become many small row groups."""
    batches, nbytes = [], 0
    for batch in stream:
        batches.append(batch)
        nbytes += batch.nbytes
        if nbytes >= _ROW_GROUP_BYTES:
            yield batches
            batches, nbytes = [], 0
    if batches:
        yield batches


def _write_csv(reader: PredictionReader, names: list[str], write: Callable[[Buffer], None]) -> None:
    writer = csv.writer(types.SimpleNamespace(write=lambda line: write(line.encode())))
    writer.writerow(map(without_formula, names))
    for rows in reader._pieces(names):
        writer.writerows(zip(*map(_cells, rows.values()), strict=True))


def _cells(values: HostArray) -> Iterable[str | None]:
    if values.ndim == 1 and widened(values).dtype.kind in "biuf":
        numbers: list[str] = widened(values).astype(str).tolist()
        return numbers
    return map(_cell, values)


def _cell(value: object) -> str | None:
    if isinstance(value, np.ndarray):
        return array_text(value)
    return None if value is None else without_formula(str(value))
