"""The states of Linen, NNX, Haiku, Equinox and optax, with and without a template."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from helpers import assert_same
from nets import layer_list

import jaxckpt

X = jnp.arange(8.0).reshape(4, 2)
PARAMS = {"a": jnp.ones((2, 3)), "b": jnp.ones(3)}

OPTIMIZERS = {
    "adam": optax.adam(0.1),
    "adafactor": optax.adafactor(0.1),
    "chain": optax.chain(optax.clip(1), optax.sgd(optax.linear_schedule(1, 0, 9), momentum=0.9)),
    "injected": optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(1, 0, 9)),
    "partition": optax.partition(
        {"x": optax.adam(0.1), "y": optax.set_to_zero()}, {"a": "x", "b": "y"}
    ),
    "accumulating": optax.MultiSteps(optax.lion(0.1), 2),
    "contrib": optax.contrib.schedule_free_adamw(0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_state_with_no_template_goes_straight_into_update(run, backend, name):
    tx = OPTIMIZERS[name]
    _, state = tx.update(PARAMS, tx.init(PARAMS), PARAMS)
    jaxckpt.Checkpoint(run, backend=backend).save(jaxckpt.State(optimizer_state=state))
    restored = jaxckpt.Checkpoint(run).restore().optimizer_state
    assert_same(tx.update(PARAMS, restored, PARAMS), tx.update(PARAMS, state, PARAMS))


def train_state(seed):
    model = nn.Dense(3, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, "x")))
    params = model.init(jax.random.key(seed), X)["params"]
    return TrainState.create(apply_fn=None, params=params, tx=OPTIMIZERS["adam"])


def test_train_state_is_itself_with_a_template_and_a_dict_without(run, backend):
    state = jax.jit(lambda s: s.apply_gradients(grads=s.params))(train_state(0))
    jaxckpt.save(run, state, backend=backend)
    assert_same(jaxckpt.load(run, train_state(1)), state)
    plain = jaxckpt.load(run)
    assert list(plain) == ["step", "params", "opt_state"]
    assert_same(plain["params"]["kernel"], {"value": state.params["kernel"].value})


def test_first_save_of_a_train_state_fits_one_that_has_trained(run, backend):
    jaxckpt.save(run, train_state(0), backend=backend)
    trained = jax.jit(lambda s: s.apply_gradients(grads=s.params))(train_state(0))
    assert_same(jaxckpt.load(run, trained), train_state(0))


class Counter(nnx.Variable):
    pass


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = layer_list([nnx.Linear(2, 2, rngs=rngs) for _ in range(2)])
        self.norm = nnx.BatchNorm(2, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.calls = Counter(jnp.zeros(()), note=("a", None))

    def __call__(self, x):
        self.calls[...] += 1
        return self.layers[1](self.dropout(self.norm(self.layers[0](x))))


def test_nnx_state_needs_no_template(run, backend):
    model = Net(0)
    model(X)
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    saved = jaxckpt.State(nnx.state(model), optimizer_state=nnx.state(optimizer))
    jaxckpt.Checkpoint(run, backend=backend).save(saved)
    restored = jaxckpt.Checkpoint(run).restore()
    assert_same(restored, saved)
    assert_same(nnx.merge(nnx.graphdef(model), restored.params)(X), model(X))
    assert "params/layers/0/kernel" in jaxckpt.describe(run)


def test_nnx_takes_an_abstract_state_a_module_or_a_pure_dict_as_template(run, backend):
    model = Net(0)
    jaxckpt.save(run / "state", nnx.state(model), backend=backend)
    jaxckpt.save(run / "module", model, backend=backend)
    abstract = nnx.state(nnx.eval_shape(lambda: Net(1)))
    assert_same(jaxckpt.load(run / "state", abstract), nnx.state(model))
    pure = jaxckpt.load(run / "state", nnx.to_pure_dict(nnx.state(Net(1))))
    assert_same(pure, nnx.to_pure_dict(nnx.state(model)))
    assert_same(jaxckpt.load(run / "module", Net(1))(X), model(X))


def test_haiku_params_and_state_come_back(run, backend):
    net = hk.transform_with_state(lambda x: hk.BatchNorm(True, True, 0.9)(hk.Linear(3)(x), True))
    params, state = net.init(jax.random.key(0), X)
    frozen = hk.data_structures.to_immutable_dict
    jaxckpt.Checkpoint(run, backend=backend).save(jaxckpt.State(frozen(params), state))
    restored = jaxckpt.Checkpoint(run).restore()
    assert_same(restored.model_state, state)
    assert_same(net.apply(restored.params, state, None, X), net.apply(params, state, None, X))
    like = {"params": frozen(net.init(jax.random.key(1), X)[0])}
    assert_same(jaxckpt.load(run, like)["params"], frozen(params))


def test_equinox_module_is_itself_with_a_template_and_a_dict_without(run, backend):
    model = eqx.nn.Linear(2, 3, key=jax.random.key(0))
    jaxckpt.save(run, model, backend=backend)
    assert_same(jaxckpt.load(run, eqx.nn.Linear(2, 3, key=jax.random.key(1))), model)
    assert_same(jaxckpt.load(run), {"weight": model.weight, "bias": model.bias})
