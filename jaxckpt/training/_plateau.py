"""A learning rate that drops when validation stops improving."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxckpt._compat import flax_versions
from jaxckpt._errors import CheckpointError
from jaxckpt._models import nnx
from jaxckpt._typing import PyTree

_OptimizerStateT = TypeVar("_OptimizerStateT")


@dataclasses.dataclass(frozen=True)
class Plateau:
    """Lowers the learning rate when a validation metric stops improving.

    This is optax's `reduce_on_plateau`, advanced once per validation instead of once per update.
    Its state is part of the optimizer's state, and so is checkpointed with it.

    Args:
        rate: The initial learning rate. Give the optimizer the same rate.
        factor: What each drop multiplies the rate by.
        patience: How many validations in a row may fail to improve. One more lowers the rate.
        threshold: To count as an improvement, a value must be below the best so far by this
            fraction of the best.
        cooldown: How many validations after a drop do not count toward `patience`.
        final: The lowest rate.

    Example:
        >>> plateau = jaxckpt.training.Plateau(1.0, factor=0.5, patience=1)
        >>> state = plateau.wrap(optax.sgd(plateau.rate)).init(jnp.ones(2))
        >>> for val_loss in (0.9, 0.9, 0.9):
        ...     state = plateau.observe(state, val_loss)
        ...     print(plateau.current_rate(state))
        1.0
        1.0
        0.5
    """

    rate: float
    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4
    cooldown: int = 0
    final: float = 0.0

    def __post_init__(self) -> None:
        has_valid_rates = self.rate > 0 and 0 <= self.final <= self.rate
        has_valid_fractions = 0 < self.factor < 1 and 0 < self.threshold < 1
        if not (has_valid_rates and has_valid_fractions) or min(self.patience, self.cooldown) < 0:
            raise CheckpointError(
                f"{self} needs factor and threshold between 0 and 1, rate > 0, "
                "0 <= final <= rate, and patience and cooldown of at least 0."
            )

    def _reduce_on_plateau(self) -> optax.GradientTransformationExtraArgs:
        return optax.contrib.reduce_on_plateau(
            factor=self.factor,
            # optax drops the rate on reaching its patience, and PyTorch only on exceeding it.
            patience=self.patience + 1,
            rtol=self.threshold,
            atol=0,
            cooldown=self.cooldown,
            accumulation_size=1,
            min_scale=self.final / self.rate,
        )

    def wrap(self, tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        """Adds the plateau to an optimizer.

        Args:
            tx: An optimizer whose learning rate is `rate`.

        Returns:
            An optimizer that scales the updates of `tx` by the drops so far.

        Example:
            >>> tx = jaxckpt.training.Plateau(1e-3).wrap(optax.adam(1e-3))
        """

        def init(params: PyTree) -> PyTree:
            # optax's initial best value is infinity, which `check_finite` would refuse to save.
            highest = jnp.asarray(jnp.finfo(jnp.float32).max)
            state = self._reduce_on_plateau().init(jnp.zeros((), jnp.float32))
            return state._replace(best_value=highest)

        def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
            return jax.tree.map(lambda u: (state.scale * u).astype(u.dtype), updates), state

        return optax.chain(tx, optax.GradientTransformation(init, update))

    def observe(self, optimizer_state: _OptimizerStateT, value: ArrayLike) -> _OptimizerStateT:
        """Records the result of one validation, and lowers the rate if that is due.

        Args:
            optimizer_state: The state of an optimizer from `wrap`, or an `nnx.Optimizer`.
            value: The validation metric. Lower is better, so for an accuracy pass `1 - accuracy`.

        Returns:
            The new optimizer state. An `nnx.Optimizer`, or its `opt_state`, is updated in place
            and returned.

        Example:
            >>> plateau = jaxckpt.training.Plateau(1e-3)
            >>> state = plateau.wrap(optax.adam(1e-3)).init(jnp.ones(2))
            >>> state = plateau.observe(state, 0.7)
        """
        plateaus = _plateau_states(optimizer_state)

        def advance(state: Any) -> Any:
            if not _is_plateau_state(state):
                return state
            # An `nnx.Optimizer` wraps each array in a variable, which optax cannot take.
            leaves, structure = jax.tree.flatten(state)
            _, after = self._reduce_on_plateau().update((), type(state)(*leaves), value=value)
            if not _has_nnx_variables(state):
                return jax.tree.unflatten(structure, after)
            for variable, new in zip(state, after, strict=True):
                flax_versions.set_raw_value(variable, new)
            return state

        result: _OptimizerStateT = jax.tree.map(advance, optimizer_state, is_leaf=_is_plateau_state)
        return optimizer_state if all(map(_has_nnx_variables, plateaus)) else result

    def current_rate(self, optimizer_state: PyTree) -> jax.Array:
        """Reads the learning rate from an optimizer's state.

        Args:
            optimizer_state: The state of an optimizer from `wrap`, or an `nnx.Optimizer`.

        Returns:
            The rate after the drops so far, as a scalar array.

        Example:
            >>> plateau = jaxckpt.training.Plateau(0.5)
            >>> float(plateau.current_rate(plateau.wrap(optax.sgd(0.5)).init(jnp.ones(2))))
            0.5
        """
        scale: jax.Array = jax.tree.leaves(_plateau_states(optimizer_state)[0].scale)[0]
        return self.rate * scale


def _plateau_states(optimizer_state: PyTree) -> list[PyTree]:
    nodes = jax.tree.leaves(optimizer_state, is_leaf=_is_plateau_state)
    states = [node for node in nodes if _is_plateau_state(node)]
    if not states:
        raise CheckpointError("This optimizer has no plateau in it. Build it with Plateau.wrap.")
    return states


def _has_nnx_variables(state: PyTree) -> bool:
    return nnx.is_a(state.scale, "Variable")


def _is_plateau_state(state: object) -> bool:
    return "plateau_count" in getattr(state, "_fields", ())
