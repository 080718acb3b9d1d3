"""`restore_or_save(init=...)`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from helpers import assert_same, opened
from nets import Tied, adam, partitioned_linear, train_step, values

import jaxckpt
from jaxckpt import Checkpoint, State


def test_init_runs_on_a_fresh_start_and_never_on_a_resume(run, backend):
    runs = []

    def init():
        jax.debug.callback(lambda: runs.append(1))
        model = Tied(0)
        return State(params=model, optimizer_state=adam(model), step=0)

    first = Checkpoint(run, backend=backend)
    state = first.restore_or_save(init)
    assert state is first.state and first.restored is None
    train_step(state.params, state.optimizer_state)
    state.step = 1
    first.save()
    resumed = Checkpoint(run).restore_or_save(init=init)
    jax.effects_barrier()
    assert (runs, resumed.step) == ([1], 1)
    assert resumed.params.first.kernel is resumed.params.second.kernel
    for each in (state, resumed):
        train_step(each.params, each.optimizer_state)
    assert_same(values(resumed.params), values(state.params))
    assert not resumed.params.shift.committed


def test_what_init_leaves_unset_comes_from_the_state(run):
    def init():
        mlp = eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0))
        extras = {"key": jax.random.key(0), "own": np.random.default_rng(1), "n": np.zeros(2)}
        return State(mlp, jax.new_ref(jnp.zeros(2)), extras=extras)

    state = opened(run, step=0, extras={"rng": np.random.default_rng(0)}).restore_or_save(init)
    for name in ("rng", "own"):
        state.extras[name].random()
    state.model_state[...] += 2
    state.step = 4
    Checkpoint(run).save(state)
    rng = np.random.default_rng(0)
    resumed = opened(run, step=0, extras={"rng": rng}).restore_or_save(init)
    assert resumed.extras["rng"] is rng and rng.random() == state.extras["rng"].random()
    assert resumed.extras["own"].random() == state.extras["own"].random()
    assert isinstance(resumed.model_state, jax.Ref) and resumed.model_state[...].tolist() == [2, 2]
    assert_same(resumed.params(jnp.ones(2)), state.params(jnp.ones(2)))
    assert_same([resumed.extras[k] for k in ("key", "n")], [jax.random.key(0), np.zeros(2)])


@pytest.mark.parametrize("axis", ["Auto", "Explicit"])
def test_resume_has_the_shardings_of_a_fresh_start(run, backend, axis):
    mesh = jax.make_mesh((2,), ("x",), (getattr(jax.sharding.AxisType, axis),))
    place = jax.lax.with_sharding_constraint if axis == "Auto" else jax.sharding.reshard

    def init():
        params = {"w": place(jnp.ones((4, 6)), jax.P(None, "x")), "b": jnp.ones(6)}
        layer = partitioned_linear(4)
        return State(params, layer, optax.adam(0.1).init(params), step=0)

    with jax.set_mesh(mesh):
        fresh, resumed = (Checkpoint(run, backend=backend).restore_or_save(init) for _ in range(2))
    assert resumed.optimizer_state[0].mu["w"].sharding.shard_shape((4, 6)) == (4, 3)
    assert resumed.model_state.kernel.sharding.shard_shape((4, 2)) == (2, 2)
    for ours, theirs in zip(*(jax.tree.leaves(s)[:-1] for s in (fresh, resumed)), strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)
        np.testing.assert_array_equal(ours, theirs)


def moments_of(params):
    return optax.adam(0.1).init(params)


LAYOUTS = {
    "train state": lambda w: State(TrainState.create(apply_fn=None, params=w, tx=optax.adam(0.1))),
    "variables": lambda w: State({"params": w}, None, moments_of(w)),
    "one array": lambda w: State(w["w"], None, moments_of(w["w"])),
    "two models": lambda w: State(
        {"gen": w, "disc": (other := {"w": jnp.ones((4, 6))})},
        optimizer_state={"gen": moments_of(w), "disc": moments_of(other)},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("placing", ["constraint", "device_put", "device", "outside"])
def test_weights_and_moments_are_sharded_alike_however_init_places_them(run, layout, placing):
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    outside = jax.device_put(jnp.ones((4, 6)), rows)
    weight = {
        "constraint": lambda: jax.lax.with_sharding_constraint(jnp.ones((4, 6)), rows),
        "device_put": lambda: 2 * jax.device_put(jnp.ones((4, 6)), rows),
        "device": lambda: jax.device_put(jnp.ones((4, 6)), jax.devices()[1]),
        "outside": lambda: outside,
    }[placing]

    def tiles():
        state = Checkpoint(run).restore_or_save(lambda: LAYOUTS[layout]({"w": weight()}))
        arrays = [x for x in jax.tree.leaves(state) if np.ndim(x) == 2]
        second = {jax.devices()[1]}
        return [(x.sharding.shard_shape(x.shape), x.devices() == second) for x in arrays]

    fresh = tiles()
    assert tiles() == fresh and fresh.count(((4, 6), False)) == len(fresh) - 3


def test_failed_resume_leaves_no_abstract_state_behind(run):
    Checkpoint(run).restore_or_save(lambda: State(jnp.ones(2)))
    ckpt, rngs = Checkpoint(run), nnx.Rngs(0)
    with pytest.raises(jaxckpt.MismatchError, match=r"wanted float32\[3\]"):
        ckpt.restore_or_save(lambda: State(jnp.ones(3)))
    with pytest.raises(jaxckpt.CheckpointError, match=r"(?s)could not be traced.*nnx\.Rngs"):
        ckpt.restore_or_save(lambda: State(jax.random.normal(rngs(), (2,))))
    assert ckpt.state.params is None


@pytest.mark.parametrize(("init", "message"), [(State(), "a function"), (dict, "not a dict")])
def test_wrong_init_is_explained_and_writes_nothing(run, init, message):
    with pytest.raises(jaxckpt.CheckpointError, match=message):
        Checkpoint(run).restore_or_save(init)
    assert not run.exists()
