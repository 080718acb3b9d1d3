"""Initialises and calls a Flax model on the caller's sample."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax

from jaxckpt._errors import CheckpointError, ConversionError
from jaxckpt._models.linen import is_module as is_linen_module
from jaxckpt.convert._facts import Facts
from jaxckpt.convert._source import is_torch, to_numpy
from jaxckpt.convert._target import Place, Target, flax_facts, open_target

NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
"""What tracing raises in a model whose Python code looks at its arrays' values."""


@dataclasses.dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(sample: Any, function: Any) -> "Call":
        """A tuple is several arguments, and so is a dict whose keys are `function`'s own."""
        if isinstance(sample, Mapping) and all(isinstance(key, str) for key in sample):
            with contextlib.suppress(TypeError, ValueError):
                inspect.signature(function).bind(**sample)
                return Call((), dict(sample))
        return Call(sample if type(sample) is tuple else (sample,), {})

    def map(self, convert: Callable[[Any], Any]) -> "Call":
        return Call(*jax.tree.map(convert, (self.args, self.kwargs)))


def _flax_call(model: Any, sample: Any, call_kwargs: Mapping[str, Any] | None) -> Call:
    call = Call.of(sample, model.__call__ if callable(model) else None)
    call = call.map(lambda x: to_numpy(x).copy() if is_torch(x, "Tensor") else x)
    return Call(call.args, {**call.kwargs, **(call_kwargs or {})})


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
) -> tuple[Target, Call | None]:
    call = None if sample is None else _flax_call(target, sample, call_kwargs)
    if not is_linen_module(target):
        return open_target(target), call
    if call is None:
        raise CheckpointError("A Linen module needs sample= to show its variables. Or pass those.")
    return _open_linen(target, call), call


def _open_linen(module: Any, call: Call) -> Target:
    """Returns a Linen module's variables. None is computed, unless it will keep its value."""
    from flax import linen

    facts: dict[Place, Facts] = {}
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
    target: Target,
    values: Mapping[str, Any],
    call: Call,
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
