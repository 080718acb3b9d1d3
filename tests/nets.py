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


def partitioned_linear(inputs):
    """A layer whose kernel is divided by rows over the mesh axis "x"."""
    spec = ("x", None)
    kernel_init = nnx.with_partitioning(nnx.initializers.normal(), spec)
    layer = nnx.Linear(inputs, 2, kernel_init=kernel_init, rngs=nnx.Rngs(0))
    # Flax 0.12 shards a variable when it is made. Flax 0.11 leaves that to its user.
    if "eager_sharding" not in layer.kernel.get_metadata():
        is_explicit = jax.sharding.get_abstract_mesh().explicit_axes
        place = jax.sharding.reshard if is_explicit else jax.lax.with_sharding_constraint
        layer.kernel.value = place(layer.kernel.value, jax.P(*spec))
    return layer


def adam(model):
    return nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)


@nnx.jit
def train_step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda model: (model(X) ** 2).mean())(model))


def values(node):
    """A copy of an NNX object's values, which does not change with it."""
    return nnx.to_pure_dict(nnx.state(node))
