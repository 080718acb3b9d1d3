"""The row of each id, in a small part of the memory that a dict would take."""

import numpy as np

from jaxckpt._tree.dtypes import HostArray


class IdIndex:
    """Sorted runs of ids with their rows. Each is under half as long as the one before."""

    def __init__(self) -> None:
        self._runs: list[tuple[HostArray, HostArray]] = []

    def find(self, ids: HostArray) -> HostArray:
        """Returns the row of each id, or -1."""
        rows = np.full(len(ids), -1, np.int64)
        for keys, places in self._runs:
            at = np.minimum(np.searchsorted(keys, ids), len(keys) - 1)
            rows = np.where(keys[at] == ids, places[at], rows)
        return rows

    def add(self, ids: HostArray, first_row: int) -> None:
        """Takes new ids, which are those of the rows from `first_row` on."""
        rows = np.arange(first_row, first_row + len(ids))
        while self._runs and len(self._runs[-1][0]) <= 2 * len(ids):
            keys, places = self._runs.pop()
            ids, rows = np.concatenate([keys, ids]), np.concatenate([places, rows])
        if len(ids):
            order = np.argsort(ids, kind="stable")
            self._runs.append((ids[order], rows[order]))
