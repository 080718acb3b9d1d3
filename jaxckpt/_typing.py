"""Type aliases that public signatures use."""

from typing import Any, TypeAlias

PyTree: TypeAlias = Any
"""A JAX pytree: arrays and other leaves, in containers nested to any depth."""
