"""An index from example ids to row numbers, in a fraction of the memory of a dict."""

import numpy as np

from jaxckpt._tree.dtypes import HostArray


class IdIndex:
    """Sorted arrays of ids, each with the row numbers of those ids.

    Each array is less than half as long as the one before it. So there are few arrays to search,
    and each id is merged into a longer array only a logarithmic number of times.
    """

    def __init__(self) -> None:
        self._levels: list[tuple[HostArray, HostArray]] = []

    def find(self, ids: HostArray) -> HostArray:
        """Returns the row number of each id, or -1 for an id that was never added."""
        rows = np.full(len(ids), -1, np.int64)
        for level_ids, level_rows in self._levels:
            position = np.minimum(np.searchsorted(level_ids, ids), len(level_ids) - 1)
            rows = np.where(level_ids[position] == ids, level_rows[position], rows)
        return rows

    def add(self, ids: HostArray, first_row: int) -> None:
        """Adds the ids of consecutive rows, starting at `first_row`. The ids must be new."""
        rows = np.arange(first_row, first_row + len(ids))
        while self._levels and len(self._levels[-1][0]) <= 2 * len(ids):
            level_ids, level_rows = self._levels.pop()
            ids, rows = np.concatenate([level_ids, ids]), np.concatenate([level_rows, rows])
        if len(ids):
            order = np.argsort(ids, kind="stable")
            self._levels.append((ids[order], rows[order]))
