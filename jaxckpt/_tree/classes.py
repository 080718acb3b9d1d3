"""Finds the classes that a stored tree names, without importing any module that a file names."""

import collections
import functools
import sys
from collections.abc import Sequence
from typing import Any, TypeGuard


def is_namedtuple(cls: object) -> TypeGuard[Any]:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def in_package(module: str, package: str) -> bool:
    """Whether the module named `module` belongs to the top-level package `package`."""
    return module.partition(".")[0] == package


def already_imported(module: str, name: str) -> object:
    """Returns `module.name` if the program has already imported that module, and otherwise None."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


@functools.cache
def optax_states() -> dict[str, Any]:
    """Returns optax's namedtuple classes by name. Their modules change between optax versions."""
    import optax  # noqa: F401

    return {
        name: value
        for module_name, module in sorted(sys.modules.items(), reverse=True)
        if in_package(module_name, "optax")
        for name, value in vars(module).items()
        if is_namedtuple(value) and in_package(value.__module__, "optax")
    }


def namedtuple_class(module: str, name: str, fields: Sequence[str]) -> Any:
    """Returns the saved class if it is imported, or else a new one with its name and fields."""
    in_optax = in_package(module, "optax")
    found = optax_states().get(name) if in_optax else already_imported(module, name)
    if is_namedtuple(found) and found._fields == tuple(fields):
        return found
    return _new_namedtuple(module, name, tuple(fields))


@functools.lru_cache(maxsize=1024)
def _new_namedtuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    # The cache makes two loads return the same class, which JAX needs to see equal structures.
    cls = collections.namedtuple("Saved", fields, rename=True, module=module)  # type: ignore[misc]
    cls.__name__ = cls.__qualname__ = name
    return cls


@functools.cache
def nnx_variables() -> dict[str, Any]:
    """Returns `nnx.Variable` and the subclasses that come with Flax, by name."""
    from flax import nnx

    return {
        name: value
        for name, value in vars(nnx).items()
        if isinstance(value, type) and issubclass(value, nnx.Variable)
    }


def variable_class(module: str, name: str, base: str) -> Any:
    """Returns the saved NNX variable class if it is imported, or else its base class in Flax."""
    known = nnx_variables()
    found = already_imported(module, name)
    if isinstance(found, type) and issubclass(found, known["Variable"]):
        return found
    return known.get(base, known["Variable"])
