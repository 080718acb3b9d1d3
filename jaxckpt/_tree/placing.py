"""Where each array of a restored tree goes: to which devices, or to none."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxckpt._compat import jax_versions
from jaxckpt._errors import CheckpointError
from jaxckpt._tree.nodes import Array, Node, arrays
from jaxckpt._tree.shards import Box, box_of, whole_box

Device: TypeAlias = jax.Device | Sharding | Literal["host"] | None


def check_device(device: object) -> None:
    if isinstance(device, jax.Device):
        if device.process_index != jax.process_index():
            raise CheckpointError(
                f"device={device!r} belongs to another process. Take one of jax.local_devices()."
            )
    elif not (isinstance(device, Sharding | None) or _is_host(device)):
        raise CheckpointError(
            f'device must be a jax.Device, a sharding, or "host" for NumPy, not {device!r:.80}.'
        )


def _is_host(device: object) -> bool:
    return isinstance(device, str) and device == "host"


@dataclasses.dataclass(frozen=True)
class Placing:
    """What a tree's arrays become.

    Attributes:
        targets: The template leaf whose kind and dtype an array takes, if it has one.
        places: The device or sharding of each that becomes a JAX array. None leaves that to JAX.
        layouts: The order in device memory that the template asks for, where it has one.
    """

    targets: Mapping[Array, Array]
    places: Mapping[Array, Any]
    layouts: Mapping[Array, Any]

    @staticmethod
    def of(root: Node, targets: Mapping[Array, Array], device: Device = None) -> "Placing":
        """Goes by the templates in `targets`, unless a `device` overrides them."""
        x64 = jax.dtypes.canonicalize_dtype(np.float64) == np.float64
        kinds = ("jax",) if device is None else () if _is_host(device) else ("jax", "numpy")
        places, layouts = {}, {}
        for node in arrays(root):
            target = targets.get(node, node)
            if node.kind == "key" or (
                target.kind in kinds and _jax_holds(target.stored_dtype, x64)
            ):
                places[node] = _of_template(target) if device is None else _on(device, node)
                if device is None and (layout := _layout_of(target)) is not None:
                    layouts[node] = layout
        return Placing(targets, places, layouts)

    def boxes(self) -> dict[Array, list[Box]]:
        """Returns what this process needs of the arrays that it does not need in one piece."""
        found = {}
        for node, place in self.places.items():
            if is_divided(place) and node.nbytes:
                indices = place.addressable_devices_indices_map(node.shape).values()
                boxes = sorted({box_of(index, node.stored_shape) for index in indices})
                if boxes and boxes != [whole_box(node.stored_shape)]:
                    found[node] = boxes
        return found


def is_divided(place: Any) -> bool:
    """Whether it is a sharding over several devices, or over another process's."""
    return isinstance(place, Sharding) and (place.num_devices > 1 or not place.is_fully_addressable)


def spans_processes(template: Node, device: Device) -> bool:
    """Whether a tree restored like this would lie in several processes."""
    places = [device] if device is not None else map(_of_template, arrays(template))
    return any(isinstance(place, Sharding) and not place.is_fully_addressable for place in places)


@functools.lru_cache(maxsize=256)
def _jax_holds(dtype: np.dtype[Any], x64: bool) -> bool:
    """Whether JAX would keep these values as they are. With x64 off it narrows 64-bit types."""
    narrowed = ("int64", "uint64", "float64", "complex128")
    known = dtype.isnative and hasattr(jnp, dtype.name)
    return known and (x64 or dtype.name not in narrowed)


def _of_template(target: Array) -> Any:
    # An array that the user never placed must stay free to follow the other arguments of a jit.
    if not _is_committed(target.origin):
        return None
    return _concrete(getattr(target.origin, "sharding", None))


def _is_committed(origin: Any) -> bool:
    return not isinstance(origin, jax.core.Tracer) and getattr(origin, "committed", True)


def _layout_of(target: Array) -> Any:
    origin: Any = target.origin
    if target.kind != "jax" or len(target.shape) < 2 or not _is_committed(origin):
        return None
    has_format = hasattr(type(origin), "format")
    return origin.format.layout if has_format and origin.dtype == target.dtype else None


def _concrete(sharding: Any) -> Any:
    if not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return sharding
    # `jax.eval_shape` gives these. They name no devices, so the mesh in force supplies them.
    mesh = jax_versions.current_mesh()
    if mesh is not None:
        return NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)
    if sharding.memory_kind in (None, "device"):
        return None
    return default_sharding().with_memory_kind(sharding.memory_kind)


def default_sharding() -> Any:
    """Returns the sharding of an array on this process's first device."""
    return jax.device_put(np.zeros(()), jax.local_devices()[0]).sharding


def _on(device: Any, node: Array) -> Any:
    """One sharding for a whole tree cannot divide its every leaf. The others are replicated."""
    if not isinstance(device, NamedSharding):
        return None if _is_host(device) else device
    if (sharding := _concrete(device)) is None:
        return None
    try:
        sharding.check_compatible_aval(node.shape)
        sharding.shard_shape(node.shape)
    except ValueError:
        return NamedSharding(sharding.mesh, PartitionSpec(), memory_kind=sharding.memory_kind)
    return sharding
