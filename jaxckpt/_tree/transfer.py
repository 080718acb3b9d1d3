"""Makes JAX arrays of host arrays, with as little cost for each as JAX allows."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxckpt._tree.nodes import Array

# `device_put` has a cost per call, and with many more arrays it sets off the garbage collector.
_BATCH = 64
# A compiled copy takes a third of `device_put`'s time for a small array. This many of one type
# repay its compilation.
_LEAST_CROWD = 2048
_CROWD_BATCH = 8
_SMALL = 32 << 10


def put_on_devices(values: dict[Array, Any], places: Mapping[Array, Any]) -> None:
    """Replaces the values that have a place: a device, a sharding, or None for the default."""
    waiting = dict(places)
    for crowd in _crowds(values, places):
        # Whatever debugging is on, this is no computation of the user's.
        with (
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard_host_to_device("allow"),
        ):
            for start in range(0, len(crowd) - _CROWD_BATCH + 1, _CROWD_BATCH):
                batch = crowd[start : start + _CROWD_BATCH]
                for node, array in zip(batch, _copy([values[n] for n in batch]), strict=True):
                    values[node] = array
                    del waiting[node]
    rest = list(waiting)
    for start in range(0, len(rest), _BATCH):
        batch = rest[start : start + _BATCH]
        moved = jax.device_put([values[n] for n in batch], [places[n] for n in batch])
        values.update(zip(batch, moved, strict=True))


@jax.jit
def _copy(arrays: list[Any]) -> list[Any]:
    return arrays


def _crowds(values: Mapping[Array, Any], places: Mapping[Array, Any]) -> Iterator[list[Array]]:
    """Yields the large groups of small, like arrays that go to a default device on the CPU."""
    if len(places) < _LEAST_CROWD or jax.default_backend() != "cpu":
        return
    # Under a mesh, the results would be replicated over it.
    if not jax.sharding.get_abstract_mesh().empty:
        return
    alike = collections.defaultdict(list)
    for node, place in places.items():
        if place is None and type(value := values[node]) is np.ndarray and value.nbytes <= _SMALL:
            alike[value.shape, value.dtype].append(node)
    for (_, dtype), crowd in alike.items():
        # XLA can hold some narrow dtypes that it cannot run a program on.
        if len(crowd) >= _LEAST_CROWD and (dtype.isbuiltin == 1 or dtype.name == "bfloat16"):
            yield crowd
