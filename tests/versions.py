"""A training state that every supported JAX and Flax can build, and a writer of samples of it.

`python tests/versions.py` adds the installed versions' sample to tests/data/versions.
"""

import pickle
import zlib

import flax
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from helpers import DATA
from nets import layer_list

import jaxckpt

SAMPLES = DATA / "versions"
SAVED_SEED = 1


def one_device_mesh():
    return jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("model",)))


class Net(nnx.Module):
    """Has what Flax 0.11 and 0.12 store differently: lists, absent biases and partition specs."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        partitioned = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
        self.layers = layer_list([nnx.Linear(2, 2, use_bias=False, rngs=rngs) for _ in range(2)])
        self.head = nnx.Sequential(nnx.relu, nnx.Linear(2, 2, kernel_init=partitioned, rngs=rngs))
        self.norm = nnx.BatchNorm(2, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)


class Growing(nnx.Module):
    def __init__(self):
        self.adapters = layer_list()


def filled(tree, seed):
    """Gives each leaf a value of its own that depends on no library's random numbers."""

    def value(path, leaf):
        keys = [entry.key for entry in path if isinstance(entry, jax.tree_util.DictKey)]
        number = zlib.crc32(repr(keys).encode()) % 250 + seed
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.key(number)
        return jnp.full_like(leaf, number)

    return jax.tree.map_with_path(value, tree)


def with_modules(seed):
    with one_device_mesh():
        model = Net()
        optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    for node in (model, optimizer):
        nnx.update(node, filled(nnx.state(node), seed))
    params = {"w": jnp.full(2, seed, jnp.bfloat16)}
    extras = {
        "adamw": optax.adamw(0.1).init(params),
        "frozen": flax.core.freeze(params),
        "key": jax.random.key(seed),
        "weak": jnp.asarray(seed / 2),
    }
    return jaxckpt.State(model, optimizer_state=optimizer, step=seed, extras=extras)


def frozen_optimizer(seed):
    """Flax 0.11 cannot hold the state of a frozen weight in the form that Flax 0.12 does."""
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    tx = jaxckpt.training.freeze(optax.adam(0.1), "bias")
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    nnx.update(optimizer, filled(nnx.state(optimizer), seed))
    return model, optimizer


def as_nnx_states(state):
    model, optimizer = nnx.state(state.params), nnx.state(state.optimizer_state)
    return jaxckpt.State(model, optimizer_state=optimizer, step=state.step, extras=state.extras)


def predictions():
    return {"logits": jnp.eye(3, dtype=jnp.bfloat16), "labels": [0, 1, 0], "ids": ["a", "b", "é"]}


if __name__ == "__main__":
    folder = SAMPLES / f"jax{jax.__version__}_flax{flax.__version__}"
    folder.mkdir(parents=True)
    saved = with_modules(SAVED_SEED)
    for backend in ("pickle", "orbax"):
        jaxckpt.Checkpoint(folder / f"modules-{backend}", backend=backend).save(saved)
        jaxckpt.Checkpoint(folder / f"states-{backend}", backend=backend).save(as_nnx_states(saved))
    jaxckpt.Checkpoint(folder / "frozen").save(
        jaxckpt.State(optimizer_state=frozen_optimizer(SAVED_SEED)[1])
    )
    (folder / "state.pkl").write_bytes(pickle.dumps(nnx.state(saved.params)))
    with jaxckpt.PredictionWriter(folder, "eval") as writer:
        writer.append(predictions())
