"""Small NNX models that several tests save."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

X = jnp.arange(8.0).reshape(4, 2)

# Flax 0.11 finds layers in a plain list. Flax 0.12 wants its own class.
layer_list = getattr(nnx, "List", list)


class Tied(nnx.Module):
    """Has a weight under two names, dropout, batch statistics and an array that is no variable."""

    def __init__(self, seed, *, tie=True):
        rngs = nnx.Rngs(seed)
        self.first = nnx.Linear(2, 2, rngs=rngs)
        self.second = nnx.Linear(2, 2, use_bias=False, rngs=rngs)
        if tie:
            self.second.kernel = self.first.kernel
        self.norm = nnx.BatchNorm(2, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.shift = jax.random.normal(rngs.params(), (2,))

    def __call__(self, x):
        return self.second(self.dropout(self.norm(self.first(x)))) + self.shift


def adam(model):
    return nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)


@nnx.jit
def train_step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda model: (model(X) ** 2).mean())(model))


def values(node):
    """A copy of an NNX object's values, which does not change with it."""
    return nnx.to_pure_dict(nnx.state(node))
