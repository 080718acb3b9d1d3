"""NNX objects, refs, iterators and generators are restored where they are."""

import functools
import random
import shutil

import equinox as eqx
import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import DATA, assert_same, opened, python
from nets import Tied, X, adam, layer_list, train_step, values

import jaxckpt
from jaxckpt import Checkpoint, MismatchError, State
from jaxckpt._compat.flax_versions import raw_value


def test_nnx_loop_resumed_twice_ends_as_one_left_alone(tmp_path, backend):
    def train(run, until, seed):
        model = Tied(seed)
        optimizer = adam(model)
        ckpt = Checkpoint(run, backend=backend)
        ckpt.state = State(params=model, optimizer_state=optimizer, step=0)
        state = ckpt.restore_or_save()
        assert state.params is model and state.optimizer_state is optimizer
        while state.step < until:
            train_step(model, optimizer)
            state.step += 1
            ckpt.save(wait=False)
        ckpt.wait()
        assert model.first.kernel is model.second.kernel
        return values(model), values(optimizer)

    train(tmp_path / "resumed", 2, seed=0)
    train(tmp_path / "resumed", 4, seed=1)
    assert_same(train(tmp_path / "resumed", 6, seed=2), train(tmp_path / "alone", 6, seed=0))


def test_tied_weight_is_stored_once(run, backend):
    jaxckpt.save(run, Tied(0), backend=backend)
    assert [name for name in jaxckpt.describe(run) if "kernel" in name] == ["first/kernel"]


def test_module_and_its_state_load_each_other(run, backend):
    model = Tied(0)
    both = (model, adam(model))
    train_step(*both)
    jaxckpt.save(run / "modules", both, backend=backend)
    jaxckpt.save(run / "states", tuple(map(nnx.state, both)), backend=backend)
    like = (Tied(1), adam(Tied(1)))
    modules = jaxckpt.load(run / "states", like)
    states = jaxckpt.load(run / "modules", tuple(map(nnx.state, like)))
    for loaded in (modules, states):
        assert_same([values(part) for part in loaded], [values(part) for part in both])
    assert modules[0].first.kernel is modules[0].second.kernel
    assert_same(values(like[0]), values(Tied(1)))
    assert_same(jaxckpt.load(run / "modules", tuple(map(values, like))), tuple(map(values, both)))


def test_state_and_abstract_module_are_templates_that_never_change(run):
    Checkpoint(run).save(State(params=Tied(0), extras={"ema": Tied(2)}))
    model, abstract = Tied(1), nnx.eval_shape(lambda: Tied(1))
    state = opened(run, params=nnx.state(model), extras={"ema": nnx.state(model)}).restore()
    assert_same(values(model), values(Tied(1)))
    assert_same(values(state.extras["ema"]), values(Tied(2)))
    state = opened(run, params=abstract, extras={"ema": abstract}).restore()
    assert isinstance(raw_value(abstract.first.kernel), jax.ShapeDtypeStruct)
    assert_same(values(state.extras["ema"]), values(Tied(2)))
    assert_same(state.params(X), Tied(0)(X))


def test_load_and_follow_leave_their_template_alone(run):
    def state(seed):
        ref = jax.new_ref(jnp.full(2, seed))
        return State(Tied(seed), ref, step=seed, extras={"rng": np.random.default_rng(seed)})

    Checkpoint(run).save(state(0))
    follower = Checkpoint(run)
    follower.state = like = state(1)
    for loaded in (jaxckpt.load(run, like), next(follower.follow())[1]):
        assert_same(values(loaded.params), values(Tied(0)))
        assert loaded.model_state[...].tolist() == [0, 0]
        assert loaded.extras["rng"] == np.random.default_rng(0).bit_generator.state
    assert_same(values(like.params), values(Tied(1)))
    assert like.model_state[...].tolist() == [1, 1]
    assert like.extras["rng"].random() == np.random.default_rng(1).random()


class Odd(nnx.Module):
    """A shared submodule, a cycle, containers as data, and a variable that holds a ref."""

    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.block = nnx.Linear(2, 2, rngs=rngs)
        self.layers = layer_list([nnx.relu, self.block, nnx.Linear(2, 2, rngs=rngs)])
        self.layers[2].owner = self
        value = jnp.full(2, seed)
        has_ref_option = "ref" in nnx.Param(0).get_metadata()
        weight = nnx.Param(value, ref=True) if has_ref_option else nnx.Param(jax.new_ref(value))
        self.table = nnx.data({"z": weight, "a": weight, "n": seed, "f": nnx.gelu})
        self.rngs = rngs


class NoPytree(nnx.Module, pytree=False):
    def __init__(self, seed):
        self.layers, self.name = [nnx.Linear(2, 2, rngs=nnx.Rngs(seed))], "net"


def test_any_graph_comes_back_with_its_sharing(run, backend):
    def state(seed):
        odd = Odd(seed)
        extras = {"rngs": odd.rngs, "old": NoPytree(seed), "bare": nnx.Param(jnp.ones(1) * seed)}
        return State(odd, extras=extras)

    Checkpoint(run, backend=backend).save(state(3))
    ckpt = Checkpoint(run)
    ckpt.state = state(4)
    before, ref = ckpt.state.params, raw_value(ckpt.state.params.table["a"])
    copy = jaxckpt.load(run, state(5))
    assert ckpt.restore().params is before and raw_value(before.table["a"]) is ref
    for restored in (copy, ckpt.state):
        odd = restored.params
        assert odd.layers[1] is odd.block and odd.layers[2].owner is odd
        assert odd.table["z"] is odd.table["a"] and restored.extras["rngs"] is odd.rngs
        assert (odd.table["z"][...].tolist(), odd.table["n"]) == ([3, 3], 3)
        assert odd.table["f"] is nnx.gelu and restored.extras["bare"][...] == 3
        assert_same(values(odd.block), values(Odd(3).block))
        assert_same(values(restored.extras["old"]), values(NoPytree(3)))


@pytest.mark.skipif(not hasattr(nnx, "var_defaults"), reason="this Flax has no hijax variables")
def test_hijax_variable_is_saved_and_not_taken_for_a_function(run):
    def model(seed):
        with nnx.var_defaults(hijax=True):
            return nnx.Linear(2, 2, rngs=nnx.Rngs(seed))

    Checkpoint(run).save(State(model(0)))
    opened(run, params=(live := model(1))).restore()
    assert_same(live.kernel[...], model(0).kernel[...])


def test_module_saved_in_format_1_restores_in_place(run):
    model, rng = Tied(1), np.random.default_rng(9)
    optimizer = adam(model)
    path = DATA / "format-1/nnx/tied"
    opened(path, params=model, optimizer_state=optimizer, extras={"rng": rng}).restore()
    assert model.first.kernel is model.second.kernel
    assert model.second.kernel[...].tolist() == [[0, 1], [2, 3]]
    assert (model.shift.tolist(), optimizer.step[...]) == ([5, 6], 3)
    assert rng.random() == np.random.default_rng(1).random()
    untied = jaxckpt.load(path, {"params": nnx.state(Tied(1, tie=False))})["params"]
    assert untied["second"]["kernel"][...].tolist() == [[0, 1], [2, 3]]
    shutil.copytree(DATA / "format-1/nnx/drifted", run)
    with pytest.raises(MismatchError, match=r"params/second/kernel +differs from params/first/k"):
        opened(run, params=model).restore()
    assert model.second.kernel[...].tolist() == [[0, 1], [2, 3]]


def test_tied_save_does_not_fit_an_untied_model(run):
    jaxckpt.save(run, Tied(0))
    with pytest.raises(MismatchError, match=r"1 place:\n  second/kernel  not saved"):
        jaxckpt.load(run, Tied(0, tie=False))


class Counter:
    def __init__(self, count, refuses=None):
        self.seen, self.refuses = [count], refuses

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen[:] = state["seen"]
        if state["seen"] == [self.refuses]:
            raise RuntimeError("wrong data set")


@pytest.mark.parametrize("fault", ["leaf", "setter", "ref"])
def test_failed_restore_leaves_every_object_as_it_was(run, fault):
    def state(seed, size=2, dtype="float32", refuses=None):
        extras = {"a": Counter(seed), "b": Counter(seed, refuses), "c": random.Random(seed)}
        extras |= {
            "first": jax.new_ref(jnp.ones(1) * seed),
            "last": jax.new_ref(jnp.ones(2, dtype)),
        }
        return State(Tied(seed), jnp.ones(size), step=seed, extras=extras)

    Checkpoint(run).save(state(5))
    ckpt = Checkpoint(run)
    options = {"leaf": {"size": 3}, "setter": {"refuses": 5}, "ref": {"dtype": "int32"}}[fault]
    ckpt.state = live = state(1, **options)
    message = {"leaf": "model_state", "setter": "extras/b.*wrong data set", "ref": "jax.Ref"}[fault]
    with pytest.raises(MismatchError, match=message):
        ckpt.restore(dtypes="saved")
    assert_same(values(live.params), values(Tied(1)))
    assert (live.step, live.extras["a"].seen, live.extras["b"].seen) == (1, [1], [1])
    assert live.extras["c"].random() == random.Random(1).random()
    assert live.extras["first"][...].tolist() == [1] and ckpt.restored is None


def test_ref_is_saved_as_it_was_at_the_call_and_restored_in_place(run, backend):
    ref = jax.new_ref(jnp.arange(100_000.0))
    ckpt = Checkpoint(run, backend=backend)
    ckpt.save(State({"w": ref}), wait=False)
    ref[...] += 1
    assert ckpt.restore().params["w"] is ref
    assert_same(ref[...], jnp.arange(100_000.0))


def dataset_iterator():
    return iter(grain.MapDataset.range(50).shuffle(seed=1).to_iter_dataset())


def loader_iterator():
    sampler = grain.samplers.IndexSampler(50, shuffle=True, seed=1)
    return iter(
        grain.DataLoader(data_source=grain.sources.RangeDataSource(0, 50, 1), sampler=sampler)
    )


DRAWS = {
    "grain dataset": (dataset_iterator, next),
    "grain loader": (loader_iterator, next),
    "generator": (lambda: np.random.default_rng(0), lambda rng: rng.normal()),
    "philox": (lambda: np.random.Philox(0), lambda bits: bits.random_raw()),
    "random state": (lambda: np.random.RandomState(0), lambda rng: rng.normal()),
    "python": (lambda: random.Random(0), lambda rng: rng.gauss(0, 1)),
    "rngs": (lambda: nnx.Rngs(0), lambda rngs: float(jax.random.normal(rngs()))),
}


@pytest.mark.parametrize("name", DRAWS)
def test_iterator_or_generator_goes_on_from_the_call_to_save(run, backend, name):
    make, draw = DRAWS[name]
    first, second = make(), make()
    for _ in range(7):
        draw(first)
    Checkpoint(run, backend=backend).save(State(step=7, extras={"it": first}), wait=False)
    expected = [draw(first) for _ in range(5)]
    assert (
        opened(run, extras={"it": second}).restore(device=jax.devices()[1]).extras["it"] is second
    )
    assert [draw(second) for _ in range(5)] == expected


def test_state_with_no_live_object_comes_back_as_data(run, backend):
    data = dataset_iterator()
    next(data)
    Checkpoint(run, backend=backend).save(State(extras={"data": data}))
    assert Checkpoint(run).restore().extras == {"data": data.get_state()}


def test_torch_generator_and_optimizer_get_their_tensors_back(run, backend, torch):
    def objects():
        weight = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
        return {"rng": torch.Generator().manual_seed(0), "adam": torch.optim.Adam([weight])}, weight

    (first, weight), (second, other) = objects(), objects()
    torch.rand(3, generator=first["rng"])
    weight.sum().backward()
    first["adam"].step()
    Checkpoint(run, backend=backend).save(State(extras=first))
    opened(run, extras=second).restore()
    assert torch.equal(*(torch.rand(3, generator=each["rng"]) for each in (first, second)))
    assert torch.equal(
        first["adam"].state[weight]["exp_avg"], second["adam"].state[other]["exp_avg"]
    )


def test_iterator_with_no_state_is_refused_with_advice(run):
    with pytest.raises(jaxckpt.CheckpointError, match=r"extras/data .*store its position"):
        Checkpoint(run).save(State(extras={"data": iter([1])}))


def equinox_model(seed):
    first, second = jax.random.split(jax.random.key(seed))
    layers = [eqx.nn.MLP(2, 2, 8, 2, jax.nn.gelu, key=first), eqx.nn.Lambda(jnp.tanh)]
    layers += [eqx.nn.Dropout(0.1 + seed / 10), eqx.nn.Lambda(eqx.nn.PReLU(jnp.ones(()) * seed))]
    return eqx.nn.Sequential([*layers, eqx.nn.Linear(2, 2, use_bias=False, key=second)])


def test_functions_in_an_equinox_model_come_from_the_template(run, backend):
    model, key = equinox_model(1), jax.random.key(0)
    jaxckpt.save(run / "whole", model, backend=backend)
    assert_same(jaxckpt.load(run / "whole", equinox_model(2))(X[0], key=key), model(X[0], key=key))
    assert jaxckpt.load(run / "whole")["layers"][0]["activation"] is None
    jaxckpt.save(run / "arrays", eqx.filter(model.layers[0], eqx.is_array), backend=backend)
    assert_same(
        jaxckpt.load(run / "arrays", equinox_model(2).layers[0])(X[0]), model.layers[0](X[0])
    )


def test_settings_that_a_filter_left_out_never_become_none(run):
    jaxckpt.save(run, eqx.filter(equinox_model(0), eqx.is_array))
    with pytest.raises(MismatchError, match=r"layers/2/p +saved None, wanted float"):
        jaxckpt.load(run, equinox_model(0))


def test_callable_that_holds_arrays_is_left_out_with_a_warning(run):
    with pytest.warns(UserWarning, match=r"fn is not saved.*arrays in this partial"):
        jaxckpt.save(run, eqx.nn.Lambda(functools.partial(jnp.add, jnp.ones(2))))


def test_equinox_weights_stay_tied(run, backend):
    def tied(seed):
        key = jax.random.key(seed)
        layers = eqx.nn.Embedding(4, 2, key=key), eqx.nn.Linear(2, 4, key=key)
        return eqx.nn.Shared(layers, lambda pair: pair[1].weight, lambda pair: pair[0].weight)

    Checkpoint(run, backend=backend).save(State(tied(0)))
    _, head = Checkpoint(run).restore_or_save(lambda: State(tied(1))).params()
    assert_same(head.weight, tied(0)()[0].weight)


def test_equinox_state_resumes(run, backend):
    def made():
        return eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch")

    def apply(norm, state):
        return jax.vmap(norm, (0, None), (0, None), "batch")(X, state)

    norm, state = made()
    _, state = apply(norm, state)
    Checkpoint(run, backend=backend).save(State(norm, state))
    restored = opened(run, **dict(zip(("params", "model_state"), made(), strict=True))).restore()
    assert_same(
        jax.tree.leaves(apply(restored.params, restored.model_state)),
        jax.tree.leaves(apply(norm, state)),
    )


def test_function_in_a_plain_dict_of_a_state_is_still_refused(run):
    with pytest.raises(jaxckpt.CheckpointError, match=r"extras/act .*which is code"):
        Checkpoint(run).save(State(equinox_model(0), extras={"act": jax.nn.relu}))


def test_no_model_library_is_imported_for_plain_trees(run):
    code = """
        import numpy as np, jaxckpt
        ckpt = jaxckpt.Checkpoint(sys.argv[1])
        for _ in range(2):
            ckpt.restore_or_save(lambda: jaxckpt.State({"w": np.ones(2)}, extras={"r": np.random}))
        jaxckpt.training.count_parameters(jaxckpt.load_pretrained(ckpt.path, ckpt.state.params)[0])
        print({name.split(".")[0] for name in sys.modules} & {"flax", "haiku", "equinox", "grain"})
    """
    assert python(code, run).stdout == "set()\n"
