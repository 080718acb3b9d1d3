"""What one version of JAX and Flax saved restores under another.

CI runs this on Colab's versions and on the newest, and each has a sample, so both directions run.
"""

import jax
import numpy as np
import pytest
import versions
from flax import nnx
from helpers import assert_same, opened
from versions import SAVED_SEED, as_nnx_states, with_modules

import jaxckpt


@pytest.fixture(params=sorted(versions.SAMPLES.iterdir()), ids=lambda path: path.name)
def sample(request):
    return request.param


@pytest.mark.parametrize("saved_as", ["modules", "states"])
def test_modules_restore_in_place(sample, backend, saved_as):
    ckpt = jaxckpt.Checkpoint(sample / f"{saved_as}-{backend}")
    ckpt.state = with_modules(5)
    model = ckpt.state.params
    assert ckpt.restore().params is model
    assert_same(as_nnx_states(ckpt.state), as_nnx_states(with_modules(SAVED_SEED)))


@pytest.mark.parametrize("saved_as", ["modules", "states"])
def test_nnx_states_restore_from_a_template(sample, backend, saved_as):
    ckpt = jaxckpt.Checkpoint(sample / f"{saved_as}-{backend}")
    ckpt.state = as_nnx_states(with_modules(5))
    assert_same(ckpt.restore(), as_nnx_states(with_modules(SAVED_SEED)))


def test_nnx_states_restore_without_a_template_as_the_installed_flax_makes_them(sample, backend):
    restored = jaxckpt.Checkpoint(sample / f"states-{backend}").restore()
    assert_same(restored, as_nnx_states(with_modules(SAVED_SEED)))
    kernel = nnx.get_partition_spec(restored.params)["head"]["layers"][1]["kernel"]
    assert jax.tree.leaves(kernel) == [jax.P(None, "model")]


@pytest.mark.parametrize("as_template", [lambda optimizer: optimizer, nnx.state])
def test_optimizer_with_frozen_weights_restores_and_trains(sample, as_template):
    model, optimizer = versions.frozen_optimizer(5)
    restored = opened(sample / "frozen", optimizer_state=as_template(optimizer)).restore()
    if restored.optimizer_state is not optimizer:
        nnx.update(optimizer, restored.optimizer_state)
    assert_same(nnx.state(optimizer), nnx.state(versions.frozen_optimizer(SAVED_SEED)[1]))
    kernel = model.kernel[...]
    optimizer.update(model, nnx.grad(lambda model: model(np.ones(2)).sum())(model))
    assert_same(model.kernel[...], kernel)
    assert model.bias[...].all()


def test_saves_of_one_model_from_all_versions_average(backend):
    saves = [sample / f"modules-{backend}" for sample in sorted(versions.SAMPLES.iterdir())]
    for order in (saves, saves[::-1]):
        mean = jaxckpt.training.average(order, like=with_modules(5).params)
        assert_same(nnx.state(mean), nnx.state(with_modules(SAVED_SEED).params))


def test_layers_added_after_init_are_saved_and_restored(run):
    def model(seed):
        net = versions.Growing()
        net.adapters.append(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)))
        return net

    jaxckpt.Checkpoint(run).save(jaxckpt.State(model(0)))
    assert_same(nnx.state(opened(run, params=model(1)).restore().params), nnx.state(model(0)))
    assert_same(nnx.state(jaxckpt.load(run, {"params": model(1)})["params"]), nnx.state(model(0)))
    assert "params/adapters/0/kernel" in jaxckpt.describe(run)


def test_model_with_a_function_among_its_layers_has_an_ema_and_a_summary():
    model, x = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.relu), np.ones(2, "f4")
    ema = jaxckpt.training.ema_update(jaxckpt.training.ema_init(model), model)
    assert_same(jaxckpt.training.ema_weights(ema, model)(x), model(x))
    assert jaxckpt.training.summary(model, forward=lambda net, x: net(x), sample=x).flops > 0


def test_plain_pickle_of_an_nnx_state_loads(sample):
    assert_same(jaxckpt.load(sample / "state.pkl"), nnx.state(with_modules(SAVED_SEED).params))


def test_predictions_open(sample):
    reader = jaxckpt.PredictionReader(sample, "eval")
    for name, column in versions.predictions().items():
        assert reader[name][:].tolist() == np.asarray(column).tolist()
