"""Groups of classes, and means over groups that may have no rows."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxckpt._errors import MismatchError
from jaxckpt._tree.dtypes import HostArray

Groups: TypeAlias = ArrayLike | Mapping[int, int | str]
"""The `groups` argument: the group of each class, as a sequence or as a dict keyed by class."""


@dataclasses.dataclass(frozen=True)
class ClassGroups:
    """A partition of the classes.

    Attributes:
        names: The groups' names or numbers, sorted.
        of_class: For each class, the index of its group in `names`.
    """

    names: list[Any]
    of_class: HostArray

    @staticmethod
    def of(groups: Groups | None, classes: int) -> "ClassGroups":
        """Validates the `groups` argument. None puts all classes in one group."""
        if isinstance(groups, Mapping):
            given = np.asarray([groups[label] for label in range(classes) if label in groups])
        else:
            given = np.zeros(classes) if groups is None else np.asarray(groups)
        if given.dtype == object and given.ndim == 1:
            given = np.asarray(given.tolist())
        if given.shape != (classes,) or given.dtype == object:
            raise MismatchError(
                f"groups must give a number or a name for each of the {classes} classes."
            )
        names, of_class = np.unique(given, return_inverse=True)
        return ClassGroups(names.tolist(), of_class)

    def sum(self, by_class: HostArray) -> HostArray:
        """Turns totals by class into totals by group, along the first axis."""
        result = np.zeros((len(self.names), *by_class.shape[1:]), by_class.dtype)
        np.add.at(result, self.of_class, by_class)
        return result


def mean_or_nan(total: HostArray, rows: HostArray) -> HostArray:
    """Returns `total / rows`, which is NaN where there are no rows, without NumPy's warning."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return total / rows
