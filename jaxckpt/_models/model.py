"""The types that every model library's adapter shares."""

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, TypeAlias

import jax

Form: TypeAlias = Literal["variables", "nnx", "pair", "equinox", "tree"]
"""How a model holds its weights: as Linen's variables, an NNX module or state, Haiku's
`(params, state)`, an Equinox module, or a plain tree of parameters."""
Purpose: TypeAlias = Literal["parameter", "statistic", "other", "random"]
"""What an array is for: it is trained, a running statistic, another variable, or random state."""
Place: TypeAlias = tuple[str, ...]
"""The path of a submodule within its model."""

COLLECTIONS: dict[Any, Purpose] = {"params": "parameter", "batch_stats": "statistic"}


@dataclasses.dataclass(frozen=True)
class Model:
    """A model, split into its weights and the rest.

    Attributes:
        form: How the model holds its weights.
        tree: The weights, as a pytree.
        graph: What is needed besides `tree` to rebuild the model, such as an NNX `GraphDef`.
    """

    form: Form
    tree: Any
    graph: Any = None


@dataclasses.dataclass(frozen=True)
class ModelInputs:
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(sample: Any, function: Any) -> "ModelInputs":
        """Returns the arguments that a user's `sample` stands for.

        A tuple holds positional arguments. A dict holds keyword arguments, if `function` accepts
        its keys. Anything else is a single argument.
        """
        if isinstance(sample, Mapping) and all(isinstance(key, str) for key in sample):
            with contextlib.suppress(TypeError, ValueError):
                inspect.signature(function).bind(**sample)
                return ModelInputs((), dict(sample))
        return ModelInputs(sample if type(sample) is tuple else (sample,), {})

    def map(self, convert: Callable[[Any], Any]) -> "ModelInputs":
        return ModelInputs(*jax.tree.map(convert, (self.args, self.kwargs)))


@dataclasses.dataclass(frozen=True)
class CallHook:
    """Intercepts the calls of some submodules while a model runs.

    Attributes:
        places: The submodules to intercept.
        wrap: Is called as `wrap(place, method, args, kwargs)` instead of `method(*args, **kwargs)`.
    """

    places: Collection[Place]
    wrap: Callable[..., Any]


def is_instance(value: Any, module: str, name: str) -> bool:
    """Like `isinstance`, without importing `module`. If it is not loaded, it has no instances."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(value, cls)
