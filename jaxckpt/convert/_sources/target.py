"""Initialises and calls a Flax model on the caller's sample."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax

from jaxckpt._errors import CheckpointError, ConversionError
from jaxckpt._models.layers import LayerConfig
from jaxckpt._models.linen import is_module as is_linen_module
from jaxckpt._models.model import Place
from jaxckpt._models.nnx import submodules
from jaxckpt._models.pytorch import is_torch, to_numpy
from jaxckpt._models.weights import ModelWeights, open_weights

NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
"""What tracing raises in a model whose Python code looks at its arrays' values."""


@dataclasses.dataclass(frozen=True)
class ModelInputs:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(sample: Any, function: Any) -> "ModelInputs":
        """A tuple is several arguments, and so is a dict whose keys are `function`'s own."""
        if isinstance(sample, Mapping) and all(isinstance(key, str) for key in sample):
            with contextlib.suppress(TypeError, ValueError):
                inspect.signature(function).bind(**sample)
                return ModelInputs((), dict(sample))
        return ModelInputs(sample if type(sample) is tuple else (sample,), {})

    def map(self, convert: Callable[[Any], Any]) -> "ModelInputs":
        return ModelInputs(*jax.tree.map(convert, (self.args, self.kwargs)))


def _flax_call(model: Any, sample: Any, call_kwargs: Mapping[str, Any] | None) -> ModelInputs:
    call = ModelInputs.of(sample, model.__call__ if callable(model) else None)
    call = call.map(lambda x: to_numpy(x).copy() if is_torch(x, "Tensor") else x)
    return ModelInputs(call.args, {**call.kwargs, **(call_kwargs or {})})


@contextlib.contextmanager
def calling_flax() -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        training = type(error).__name__ in ("ModifyScopeVariableError", "InvalidRngError")
        advice = "It must run in evaluation mode: pass, say, " if training else "Flags go in "
        raise ConversionError(
            f"The Flax model failed on the sample with {type(error).__name__}: {error}\n"
            f"{advice}call_kwargs={{'train': False}}."
        ) from error


def open_with_sample(
    target: Any, sample: Any, call_kwargs: Mapping[str, Any] | None
) -> tuple[ModelWeights, ModelInputs | None]:
    call = None if sample is None else _flax_call(target, sample, call_kwargs)
    if not is_linen_module(target):
        return open_target(target), call
    if call is None:
        raise CheckpointError("A Linen module needs sample= to show its variables. Or pass those.")
    return _open_linen(target, call), call


def _open_linen(module: Any, call: ModelInputs) -> ModelWeights:
    """Returns a Linen module's variables. None is computed, unless it will keep its value."""
    from flax import linen

    facts: dict[Place, LayerConfig] = {}
    kwargs = {name: value for name, value in call.kwargs.items() if name not in ("rngs", "mutable")}

    def note(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        result = method(*args, **kwargs)
        if context.module.scope is not None:
            facts.setdefault(context.module.path, flax_facts(context.module))
        return result

    def init() -> Any:
        return module.init(jax.random.key(0), *call.args, **kwargs)

    def initialise(names: Collection[str]) -> dict[str, Any]:
        values: dict[str, Any] = jax.jit(lambda: open_target(init()).own_values(names))()
        return values

    with calling_flax(), linen.intercept_methods(note):
        try:
            variables, later = jax.eval_shape(init), initialise
        except NEEDS_VALUES:
            variables, later = init(), None
    return dataclasses.replace(open_target(variables), model=module, facts=facts, initialise=later)


def run_flax(
    target: ModelWeights,
    values: Mapping[str, Any],
    call: ModelInputs,
    prepare: Callable[[Any], None] = lambda module: None,
) -> Any:
    """Returns the outputs in evaluation mode. `prepare` may alter the copy of an NNX module."""
    weights = target.build(values)
    # Otherwise accelerators multiply float32 at a lower precision, which would hide real faults.
    with jax.default_matmul_precision("highest"):
        if target.form != "nnx":
            outputs = target.model.apply(weights, *call.args, **call.kwargs)
            return outputs[0] if call.kwargs.get("mutable") else outputs
        weights.eval()
        prepare(weights)
        return weights(*call.args, **call.kwargs)


def open_target(given: Any) -> ModelWeights:
    """Takes any target of a conversion but a Linen module, which needs a sample."""
    target = open_weights(given)
    if target.form == "equinox" or (target.form == "tree" and not isinstance(given, Mapping)):
        raise CheckpointError(
            "The target must be Linen variables, a Linen module with sample=, an NNX module or "
            f"Haiku's (params, state), not of type {type(given).__name__}."
        )
    if target.model is not None:
        target.facts = {path: flax_facts(module) for path, module in submodules(given).items()}
    return target


def flax_facts(module: Any) -> LayerConfig:
    from flax import linen, nnx

    stock: Any = {
        (linen.Dense, linen.DenseGeneral, nnx.Linear, nnx.LinearGeneral): "linear",
        (linen.Embed, nnx.Embed): "embedding",
        (linen.Conv, nnx.Conv): "conv",
        (linen.ConvTranspose, nnx.ConvTranspose): "conv_transpose",
    }
    return LayerConfig.of(module, stock)
