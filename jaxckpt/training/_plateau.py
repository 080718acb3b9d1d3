"""A learning rate that drops when validation stops improving."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._errors import CheckpointError


@dataclasses.dataclass(frozen=True)
class Plateau:
    """optax's `reduce_on_plateau`, stepped by validations instead of by updates.

    Its state is part of the optimizer's, and so is checkpointed with it.

    Attributes:
        rate: The learning rate at first.
        factor: What each drop multiplies it by.
        patience: How many validations may fail to improve. The next one that does brings a drop.
        threshold: The share by which a value must be under the best, to count as better.
        cooldown: How many validations after a drop are not counted.
        final: The lowest rate.
    """

    rate: float
    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4
    cooldown: int = 0
    final: float = 0.0

    def __post_init__(self) -> None:
        is_sound = (
            0 <= self.final <= self.rate > 0 and 0 < self.factor < 1 and 0 < self.threshold < 1
        )
        if not is_sound or min(self.patience, self.cooldown) < 0:
            raise CheckpointError(
                f"{self} needs factor and threshold between 0 and 1, and 0 <= final <= rate."
            )

    def _rule(self) -> Any:
        import optax

        return optax.contrib.reduce_on_plateau(
            self.factor,
            self.patience + 1,
            self.threshold,
            0,
            self.cooldown,
            1,
            self.final / self.rate,
        )

    def wrap(self, tx: Any) -> Any:
        """Returns `tx`, whose learning rate is `rate`, with its updates scaled by the drops."""
        import optax

        def init(params: Any) -> Any:
            # optax starts from infinity, which `check_finite` would refuse.
            highest = jnp.asarray(jnp.finfo(jnp.float32).max)
            return self._rule().init(jnp.zeros((), jnp.float32))._replace(best_value=highest)

        def update(updates: Any, state: Any, params: Any = None) -> Any:
            return jax.tree.map(lambda u: (state.scale * u).astype(u.dtype), updates), state

        return optax.chain(tx, optax.GradientTransformation(init, update))

    def observe(self, optimizer_state: Any, value: Any) -> Any:
        """Returns the optimizer's state after a validation. A lower `value` is better."""
        self.current_rate(optimizer_state)

        def step(state: Any) -> Any:
            if not _is_ours(state):
                return state
            # An `nnx.Optimizer` wraps each array in a variable.
            leaves, structure = jax.tree.flatten(state)
            _, after = self._rule().update((), type(state)(*leaves), value=value)
            return jax.tree.unflatten(structure, after)

        return jax.tree.map(step, optimizer_state, is_leaf=_is_ours)

    def current_rate(self, optimizer_state: Any) -> Any:
        for state in filter(_is_ours, jax.tree.leaves(optimizer_state, is_leaf=_is_ours)):
            return self.rate * jax.tree.leaves(state.scale)[0]
        raise CheckpointError("This optimizer has no plateau in it. Build it with Plateau.wrap.")


def _is_ours(state: Any) -> bool:
    return "plateau_count" in getattr(state, "_fields", ())
