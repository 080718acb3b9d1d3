"""Moves host arrays to devices."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxckpt._tree.nodes import Array

# Each call of `device_put` has a fixed cost, but a much larger batch triggers garbage collection.
_BATCH_SIZE = 64


def put_on_devices(values: dict[Array, Any], places: Mapping[Array, Any]) -> None:
    """Replaces each value that has an entry in `places` with a JAX array in that place.

    A place is a device, a sharding, or None for the default device.
    """
    nodes = list(places)
    for start in range(0, len(nodes), _BATCH_SIZE):
        batch = nodes[start : start + _BATCH_SIZE]
        moved = jax.device_put([values[node] for node in batch], [places[node] for node in batch])
        values.update(zip(batch, moved, strict=True))
