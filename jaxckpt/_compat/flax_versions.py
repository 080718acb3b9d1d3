"""Differences between versions of Flax NNX. Flax is imported when first needed."""

import functools
import sys
import types
from collections.abc import Hashable, Mapping
from typing import Any

import jax

_SHARDING_KEYS = ("sharding_names", "out_sharding")
_SETTINGS = ("hijax", "ref", "eager_sharding")
"""The metadata that Flax 0.12 puts on every variable, and Flax 0.11 on none."""


def raw_value(variable: Any) -> Any:
    """Returns what a variable holds, without running its hooks. Unnecessary from Flax 0.12.1."""
    has_getter = hasattr(type(variable), "get_raw_value")
    return variable.get_raw_value() if has_getter else variable.raw_value


def set_raw_value(variable: Any, value: Any) -> None:
    """Sets what a variable holds, without running its hooks. Unnecessary from Flax 0.12.1."""
    if hasattr(type(variable), "set_raw_value"):
        variable.set_raw_value(value)
    else:
        variable.raw_value = value


def variable_type(variable: Any) -> Any:
    """Returns a variable's class, also behind a hijax wrapper. Unnecessary from Flax 0.12.1."""
    return variable.var_type if hasattr(type(variable), "var_type") else type(variable)


def attribute_key(node: Any, key: Hashable) -> Any:
    """Returns the key in `vars(node)` of a module's child, which may be a position in a list.

    `nnx.List` has its items under integers at first, and under strings later. Unnecessary from
    Flax 0.12.5.
    """
    return key if key in vars(node) else str(key)


def static_attributes_may_hold_data() -> bool:
    """Whether NNX trains the layers in an attribute that the module's pytree takes for static.

    That happens when layers are added to a list that was empty at the end of `__init__`.
    Unnecessary from Flax 0.12.0, which has `nnx.static` and keeps the two views the same.
    """
    return "static" not in vars(sys.modules["flax.nnx"])


def installed_metadata(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a variable's stored metadata as the installed Flax would have written it.

    Metadata is part of a variable's tree structure, and Flax finds a partition spec by its key.
    This stays necessary for as long as saves from Flax 0.11 exist.
    """
    defaults, own_key = _default_metadata(), _sharding_key()
    specs = [stored[key] for key in _SHARDING_KEYS if key in stored and key != own_key]
    # Flax 0.11 also compares the order of the keys, and `with_partitioning` puts this one first.
    renamed = {own_key: specs[0]} if specs else {}
    unknown = {*_SHARDING_KEYS, *_SETTINGS} - {own_key, *defaults}
    return defaults | renamed | {key: stored[key] for key in stored if key not in unknown}


def partition_labels(labels: Any) -> Any:
    """Returns labels for `optax.partition` that give a state which `nnx.Optimizer` accepts.

    A label inside a variable puts optax's `MaskedNode` inside that variable, where Flax 0.11 fails
    on it. A label in place of the variable avoids that. Unnecessary from Flax 0.12.0.
    """
    nnx = sys.modules.get("flax.nnx")
    if nnx is None or _optimizer_takes_empty_variables():
        return labels

    def is_variable(node: Any) -> bool:
        return isinstance(node, nnx.Variable)

    return jax.tree.map(
        lambda node: raw_value(node) if is_variable(node) else node, labels, is_leaf=is_variable
    )


@functools.cache
def _optimizer_takes_empty_variables() -> bool:
    from flax import nnx

    tx = types.SimpleNamespace(init=lambda _: nnx.Variable(()))
    try:
        nnx.Optimizer(nnx.Sequential(), tx, wrt=nnx.Param)
    except TypeError:
        return False
    return True


@functools.cache
def _default_metadata() -> dict[str, Any]:
    from flax import nnx

    return dict(nnx.Variable(0).get_metadata())


@functools.cache
def _sharding_key() -> str:
    from flax import nnx

    axes = ("axis",)
    metadata = nnx.with_partitioning(lambda: 0, axes)().metadata
    return str(next(key for key, value in metadata.items() if value == axes))
