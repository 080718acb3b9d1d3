"""The order of the gates within the stacked weights of a recurrent layer."""

import dataclasses

from jaxckpt.convert._transforms.views import Slice


@dataclasses.dataclass(frozen=True)
class GateOrder:
    """Gates of `width` features each, stacked in the order of the letters in `gates`.

    To reorder gates, select each one from the source with one `GateOrder` and write it to the
    target with another.
    """

    gates: str
    width: int

    def select(self, gate: str, axis: int = 0) -> Slice:
        start = self.gates.index(gate) * self.width
        return Slice(axis, start, start + self.width)
