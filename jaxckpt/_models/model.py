"""What an adapter says of a model's weights."""

import dataclasses
import sys
from typing import Any, Literal, TypeAlias

Form: TypeAlias = Literal["variables", "nnx", "pair", "equinox", "tree"]
"""Linen's variables, an NNX module or state, Haiku's pair, an Equinox module, or parameters."""
Purpose: TypeAlias = Literal["parameter", "statistic", "other", "random"]

COLLECTIONS: dict[Any, Purpose] = {"params": "parameter", "batch_stats": "statistic"}


@dataclasses.dataclass(frozen=True)
class Model:
    """A model's weights as a pytree.

    Attributes:
        graph: What it takes besides the weights to make the model again, if anything.
    """

    form: Form
    tree: Any
    graph: Any = None


def is_instance(value: Any, module: str, name: str) -> bool:
    """Like `isinstance`, but it imports nothing: with no import, there is no instance."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(value, cls)


Place: TypeAlias = tuple[str, ...]


Shape: TypeAlias = tuple[int, ...]
