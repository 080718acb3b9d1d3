"""The order in which the two models define their layers, which is all that advice can go by."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from jaxckpt._models.model import Place
from jaxckpt.convert._by_name.entries import Entry, TargetEntry
from jaxckpt.convert._by_name.words import natural_order
from jaxckpt.convert._layers.matching import Matching

# A position in a list, or the number that Linen and Haiku give to a layer that has no name.
_COUNTER = re.compile(r"(^|_)\d+$")


@dataclasses.dataclass(frozen=True)
class DefinitionOrder:
    """What is known of the order of the layers.

    Attributes:
        has_sources: Whether the sources are listed in the order of the PyTorch module.
        places: The position of each submodule of the target, if that is a live module.
    """

    has_sources: bool
    places: dict[Place, int]

    @staticmethod
    def of(matching: Matching) -> "DefinitionOrder":
        places = {place: index for index, place in enumerate(matching.target.layer_configs)}
        return DefinitionOrder(matching.tensors.is_ordered(), places)

    def key(self, target: TargetEntry) -> tuple[int, list[str]]:
        """A sort key that goes by the order of definition, or else by name."""
        return self.places.get(target.layer.place, 0), natural_order(target.layer.name)


def is_numbered_series(entries: Sequence[Entry[Any]]) -> bool:
    """Whether the names differ only in their counters, as `Dense_0` and `Dense_1` do."""
    return len({tuple(_COUNTER.sub("", part) for part in entry.parts) for entry in entries}) == 1
