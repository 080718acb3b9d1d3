"""Freezing, EMA, initializers, summaries and builders, against their formulas and against torch."""

import functools

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from helpers import assert_same, bits, steps
from ml_collections import ConfigDict

import jaxckpt
from jaxckpt import training

X = jax.random.normal(jax.random.key(0), (8, 4))
NAMES = ["z", "layer_2", "layer_10", "a", "head"]


class Chain(nnx.Module):
    def __init__(self):
        for name in NAMES:
            setattr(self, name, nnx.Linear(4, 4, rngs=nnx.Rngs(len(name))))

    def __call__(self, x):
        for name in NAMES:
            x = jnp.tanh(getattr(self, name)(x))
        return x


def through(layer, x):
    for name in NAMES:
        x = jnp.tanh(layer(4, name=name)(x))
    return x


@pytest.fixture(params=["linen", "nnx", "haiku"])
def model(request):
    """A forward function, and its parameters."""
    if request.param == "nnx":
        graph, params = nnx.split(Chain())
        return lambda params, x: nnx.merge(graph, params)(x), params
    if request.param == "haiku":
        net = hk.without_apply_rng(hk.transform(lambda x: through(hk.Linear, x)))
    else:
        net = type(
            "Net", (nn.Module,), {"__call__": nn.compact(lambda _, x: through(nn.Dense, x))}
        )()
    return net.apply, net.init(jax.random.key(0), X)


def stepper(forward, tx):
    @jax.jit
    def step(params, state):
        grads = jax.grad(lambda p: jnp.mean((forward(p, X) - 1) ** 2))(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def changed(before, after):
    before, after = (tree.get("params", tree) for tree in (before, after))
    leaves = {
        name: zip(*map(jax.tree.leaves, (before[name], after[name])), strict=True) for name in NAMES
    }
    return [name for name in NAMES if any(bits(a) != bits(b) for a, b in leaves[name])]


def test_frozen_leaves_keep_their_bits_under_weight_decay_and_hold_no_state(model):
    forward, params = model
    params = jax.tree.map(lambda x: -x, params)
    tx = training.freeze(optax.adamw(0.1, weight_decay=0.5), ["a", "head"])
    after, state = stepper(forward, tx)(params, tx.init(params))
    assert changed(params, after) == ["a", "head"]
    assert sum(x.size for x in jax.tree.leaves(state)) == 1 + 2 * 40
    assert training.count_parameters(params, ["a", "head"]) == (100, 40, 60)
    with pytest.raises(jaxckpt.CheckpointError, match=r"Nothing is picked.*'hea'.*layers are"):
        training.freeze(optax.sgd(1), "hea").init(params)


def test_report_picks_the_leaves_that_were_not_loaded(model):
    forward, params = model
    params, report = jaxckpt.load_pretrained(params, params, skip="head")
    tx = training.freeze(optax.sgd(0.1), report)
    assert changed(params, stepper(forward, tx)(params, tx.init(params))[0]) == ["head"]
    with pytest.raises(jaxckpt.CheckpointError, match="every leaf as loaded"):
        training.count_parameters(params, jaxckpt.load_pretrained(params, params)[1])


def test_unfreezing_goes_from_the_output_end_in_one_compilation(model):
    forward, params = model
    layers = training.layer_order(forward, params, X)
    assert layers == NAMES
    options = {"first_epoch": 2, "every": 3, "per_step": 2, "maximum": 4}
    tx = training.unfreeze_gradually(optax.adamw(0.01), layers, steps_per_epoch=2, **options)
    step, state, trained = stepper(forward, tx), tx.init(params), []
    for _ in range(12):
        before, (params, state) = params, step(params, state)
        trained.append(changed(before, params))
    assert trained == [NAMES[4:]] * 4 + [NAMES[2:]] * 6 + [NAMES[1:]] * 2
    assert step._cache_size() == 1
    assert sum(x.size for x in jax.tree.leaves(state) if x.ndim) == 2 * 80


def test_unfreezing_with_a_filter_clipping_and_a_schedule_is_torchs(torch):
    params = {name: {"w": jnp.arange(3.0) + len(name)} for name in NAMES}
    tensors = {name: torch.tensor(np.array(leaf["w"])) for name, leaf in params.items()}
    optimizer = torch.optim.AdamW(tensors.values(), 0.1, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
    inner = optax.adamw(optax.cosine_decay_schedule(0.1, 9), weight_decay=0.1)
    tx = training.unfreeze_gradually(inner, NAMES, steps_per_epoch=3, only="layer.*|z", clip_norm=9)
    state = tx.init(params)
    for step in range(9):
        updates, state = tx.update(jax.tree.map(jnp.square, params), state, params)
        params = optax.apply_updates(params, updates)
        for name in ["layer_10", "layer_2", "z"][: 1 + step // 3]:
            tensors[name].grad = tensors[name].square()
        torch.nn.utils.clip_grad_norm_(tensors.values(), 9)
        optimizer.step()
        scheduler.step()
    for name in NAMES:
        np.testing.assert_allclose(params[name]["w"], tensors[name], rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"decay": 0.9, "ramp": 5}, {"decay": 0.9, "ramp": 0}])
def test_ema_follows_its_formula_under_jit_and_through_a_save(options, run):
    def weights(n):
        half = jnp.full(2, 1 + n / 8, jnp.bfloat16)
        return {
            "w": jnp.float32(np.sin(n)),
            "half": half,
            "n": jnp.int32(n),
            "key": jax.random.key(n),
        }

    update = jax.jit(lambda ema, new: training.ema_update(ema, new, **options), donate_argnums=0)
    ema, expected = training.ema_init(first := weights(0)), np.array([0.0, 1.0])
    for n in range(1, 30):
        ema, ramp = update(ema, weights(n)), options.get("ramp", 2000)
        kept = options.get("decay", 0.9999) * (1 - np.exp(-n / ramp) if ramp else 1)
        expected = kept * expected + (1 - kept) * np.array([np.sin(n), 1 + n / 8])
    jaxckpt.Checkpoint(run).save(jaxckpt.State(first, extras={"ema": ema}))
    ema = jaxckpt.load(run)["extras"]["ema"]
    np.testing.assert_allclose(
        [ema["average"]["w"], ema["average"]["half"][0]], expected, rtol=1e-5
    )
    assert (ema["count"], ema["average"]["half"].dtype) == (29, jnp.float32)
    result = training.ema_weights(ema, first)
    assert_same([result["n"], result["key"]], [weights(29)["n"], weights(29)["key"]])
    assert result["half"].dtype == jnp.bfloat16


def test_constant_ema_is_torchs(torch):
    module = torch.nn.Linear(2, 2, bias=False)
    swa = torch.optim.swa_utils
    averaged = swa.AveragedModel(module, multi_avg_fn=swa.get_ema_multi_avg_fn(0.8))
    averaged.update_parameters(module)
    ema = training.ema_init(module.weight.detach().numpy().copy())
    for _ in range(5):
        averaged.update_parameters(module.requires_grad_(False).apply(lambda m: m.weight.add_(1)))
        ema = training.ema_update(ema, module.weight.numpy().copy(), decay=0.8, ramp=0)
    np.testing.assert_allclose(ema["average"], averaged.module.weight.detach(), rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "init"),
    [
        ({"kernel": "xavier_uniform"}, "xavier_uniform_"),
        ({"kernel": "xavier_normal"}, "xavier_normal_"),
        ({"kernel": "normal", "std": 0.3}, "normal_"),
        ({"kernel": jax.nn.initializers.he_uniform()}, "kaiming_uniform_"),
    ],
)
def test_kernels_are_distributed_as_torchs(torch, options, init):
    init = functools.partial(
        getattr(torch.nn.init, init), **{"std": options["std"]} if "std" in options else {}
    )
    heads = {"query": (256, 4, 64), "out": (4, 64, 256)}
    params = {
        "conv": {"kernel": jnp.zeros((3, 3, 64, 128))},
        "attention": {name: {"kernel": jnp.zeros(shape)} for name, shape in heads.items()},
    }
    fresh = training.reinitialize(params, ".*", jax.random.key(0), **options)
    torch.manual_seed(0)
    for ours, shape in zip(
        jax.tree.leaves(fresh), [(256, 256)] * 2 + [(128, 64, 3, 3)], strict=True
    ):
        quantiles = [
            np.quantile(w, [0.002, 0.2, 0.8, 0.998]) for w in (ours, init(torch.empty(shape)))
        ]
        np.testing.assert_allclose(*quantiles, rtol=0.05)


@pytest.mark.parametrize(
    ("options", "ends"),
    [
        ({}, (0, 0)),
        ({"bias": 0.5}, (0.5, 0.5)),
        ({"bias": "uniform_positive"}, (0, 0.25)),
        ({"bias": "uniform_symmetric", "bound": 2}, (-2, 2)),
    ],
)
def test_biases_fill_their_range_and_norms_are_reset(options, ends):
    layer = {"kernel": jnp.ones((16, 5000), jnp.bfloat16), "bias": jnp.ones(5000)}
    params = {"head": {"dense": layer, "norm": {"scale": jnp.zeros(2), "bias": jnp.ones(2)}}}
    head = training.reinitialize(params, "head", jax.random.key(0), **options)["head"]
    assert (head["dense"]["bias"].min(), head["dense"]["bias"].max()) == pytest.approx(
        ends, abs=0.01
    )
    assert head["dense"]["kernel"].dtype == jnp.bfloat16
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(head["norm"])) == {
        "scale": [1, 1],
        "bias": [0, 0],
    }


def test_only_the_chosen_layers_are_reinitialised(model):
    _, params = model
    fresh = training.reinitialize(params, r"layer_\d+", jax.random.key(1))
    assert changed(params, fresh) == ["layer_2", "layer_10"]
    assert jax.tree.structure(fresh) == jax.tree.structure(params)


def test_summary_has_each_leaf_and_the_flops(model):
    forward, params = model
    summary = training.summary(params, "head", forward=forward, sample=X)
    for row, leaf in zip(sorted(summary.rows), jax.tree.leaves(params), strict=True):
        assert (row.shape, row.size, row.trains) == (leaf.shape, leaf.size, "head" in row.path)
        assert (row.mean, row.std) == pytest.approx(
            (np.array(leaf).mean(), np.array(leaf).std()), abs=1e-6
        )
    assert 5 * 2 * 8 * 4 * 4 <= summary.flops <= 5 * (2 * 8 * 4 * 4 + 2 * 8 * 4)
    assert "100 parameters: 20 trainable, 80 frozen" in str(summary)
    assert summary._repr_html_().count("<tr>") == 11


def test_statistics_are_no_parameters():
    assert training.count_parameters(
        jax.eval_shape(nn.BatchNorm(True).init, jax.random.key(0), X)
    ) == (8, 8, 0)
    assert training.count_parameters(nnx.BatchNorm(4, rngs=nnx.Rngs(0)), "bias") == (8, 4, 4)


def test_diverged_run_stops_and_keeps_its_good_save(run):
    assert training.check_loss(jnp.float32(2), 3) == 2
    for loss, message in (
        (np.nan, "is nan at step 7"),
        (-np.inf, "-inf"),
        (4, "over the limit of 3"),
    ):
        with pytest.raises(training.DivergenceError, match=message):
            training.check_loss(loss, 3, step=7)
    params, tx = {"w": jnp.ones(2)}, training.Plateau(0.1).wrap(optax.sgd(0.1))
    ckpt = jaxckpt.Checkpoint(run, keep=jaxckpt.Keep(last=1), check_finite=True)
    ckpt.save(jaxckpt.State(params, None, tx.init(params), 1))
    with pytest.raises(jaxckpt.CheckpointError, match=r"params/w +1 of 2"):
        ckpt.save(jaxckpt.State({"w": jnp.array([1, np.nan])}, epoch=2))
    assert steps(run) == [1]


def section(name, **params):
    return ConfigDict({"name": name, "params": params})


def torch_rates(torch, make, values):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler, rates = make(optimizer), []
    for value in values:
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step(*value)
    return rates


def test_cosine_and_one_cycle_are_torchs_and_fit_the_run(torch):
    schedulers, at = torch.optim.lr_scheduler, np.arange(37)
    cosine = training.build_schedule(section("cosine", peak=0.1, final=0.01), 37)
    expected = torch_rates(torch, lambda o: schedulers.CosineAnnealingLR(o, 37, 0.01), [()] * 37)
    np.testing.assert_allclose(cosine(at), expected, rtol=1e-5)
    cycle = training.build_schedule(section("one_cycle", initial=0.02, peak=0.1, final=0.001), 37)
    expected = torch_rates(
        torch,
        lambda o: schedulers.OneCycleLR(o, 0.1, 37, div_factor=5, final_div_factor=20),
        [()] * 37,
    )
    np.testing.assert_allclose(cycle(at), expected, rtol=1e-5)
    warm = training.build_schedule(section("cosine", initial=0.02, peak=0.1, warmup=0.25), 40)
    np.testing.assert_allclose(
        warm(np.array([0, 5, 10, 25, 40])), [0.02, 0.06, 0.1, 0.05, 0], atol=1e-7
    )
    assert training.build_schedule(section("linear", init_value=1, end_value=0), 8)(2) == 0.75


def test_plateau_steps_on_validation_only_as_torchs_does(torch, run):
    values = [3, 2, 2, 2, 2.5, 2, 2, 1, 1, 1, np.nan, 1, 1, 1, 1, 1, 1, 1, 1, 1]
    options = {"factor": 0.5, "patience": 2, "cooldown": 1}
    plateau = training.build_schedule(section("plateau", rate=0.1, final=0.02, **options), 1)
    tx, rates = training.build_optimizer(section("sgd"), plateau), []
    state = tx.init(jnp.ones(1))
    for value in values:
        for _ in range(3):
            updates, state = tx.update(-jnp.ones(1), state)
        rates.append(updates[0])
        jaxckpt.save(run, plateau.observe(state, value))
        state = jaxckpt.load(run)
    make = lambda o: torch.optim.lr_scheduler.ReduceLROnPlateau(o, min_lr=0.02, **options)  # noqa: E731
    np.testing.assert_allclose(rates, torch_rates(torch, make, [(v,) for v in values]), rtol=1e-6)
    assert plateau.current_rate(state) == pytest.approx(0.02)


def test_nnx_optimizer_takes_all_of_it():
    model, plateau = Chain(), training.Plateau(0.1, patience=0)
    layers = training.layer_order(lambda model, x: model(x), model, X)
    tx = training.unfreeze_gradually(plateau.wrap(optax.adam(0.1)), layers, steps_per_epoch=1)
    optimizer, before = (
        nnx.Optimizer(model, tx, wrt=nnx.Param),
        jax.tree.map(jnp.copy, nnx.state(model)),
    )
    for _ in range(2):
        optimizer.update(model, nnx.grad(lambda model: model(X).sum())(model))
        optimizer.opt_state = plateau.observe(optimizer.opt_state, 1.0)
    assert changed(before, nnx.state(model)) == ["a", "head"]
    assert plateau.current_rate(optimizer.opt_state) == pytest.approx(0.01)


def test_optimizer_is_optaxs_own_with_clipping():
    tx = training.build_optimizer(section("sgd", learning_rate=0.5, momentum=None, clip_norm=1))
    np.testing.assert_allclose(
        tx.update(jnp.array([3.0, 4]), tx.init(jnp.ones(2)))[0], [-0.3, -0.4]
    )
    for name in ("adamw", "lion", "adafactor", "lamb", "muon"):
        tx, params = training.build_optimizer({"name": name}, lambda step: 0.1), {"w": X}
        assert (tx.update(params, tx.init(params), params)[0]["w"] * X).sum() < 0


def test_weighted_losses_are_torchs(torch):
    labels, weights, logits = np.arange(8) % 3, [1.0, 2, 3, 4], torch.tensor(np.array(X))
    expected = torch.nn.functional.cross_entropy(
        logits, torch.tensor(labels), torch.tensor(weights)
    )
    for suffix, targets in (("_with_integer_labels", labels), ("", np.eye(4)[labels])):
        loss = training.build_loss(section(f"softmax_cross_entropy{suffix}", class_weights=weights))
        assert jax.jit(loss)(X, targets) == pytest.approx(expected.item(), rel=1e-5)
    targets = torch.eye(4)[labels]
    for ours, theirs in (("positive_weights", "pos_weight"), ("class_weights", "weight")):
        loss = training.build_loss(section("sigmoid_binary_cross_entropy", **{ours: weights}))
        expected = torch.nn.functional.binary_cross_entropy_with_logits(
            logits, targets, **{theirs: torch.tensor(weights)}
        )
        assert loss(X, targets.numpy()) == pytest.approx(expected.item(), rel=1e-5)
    huber = training.build_loss(section("huber_loss", delta=0.5))(X, targets.numpy())
    assert huber == pytest.approx(
        torch.nn.functional.huber_loss(logits, targets, delta=0.5).item(), rel=1e-5
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: training.build_optimizer(section("adamm")), "Did you mean 'adam'"),
        (
            lambda: training.build_optimizer(section("adamw", weight_decy=0), 1),
            "mean 'weight_decay'",
        ),
        (lambda: training.build_optimizer({"name": "sgd", "param": {}}), "Did you mean 'params'"),
        (lambda: training.build_optimizer(section("sgd")), "needs learning_rate"),
        (lambda: training.build_optimizer(section("sgd", learning_rate=1), 1), "both"),
        (lambda: training.build_schedule(section("onecycle"), 9), "Did you mean 'one_cycle'"),
        (lambda: training.build_schedule(section("cosine", paek=1), 9), "Did you mean 'peak'"),
        (
            lambda: training.build_schedule(section("cosine", peak=1, warmup=5), 9),
            "share of the run",
        ),
        (
            lambda: training.build_schedule(section("plateau", rate=1, factor=2), 9),
            "between 0 and 1",
        ),
        (lambda: training.build_loss(section("hubber_loss")), "Did you mean 'huber_loss'"),
        (lambda: training.build_loss(section("l2_loss", class_weight=1)), "mean 'class_weights'"),
        (lambda: training.build_loss(section("l2_loss", class_weights=[1]))(X, X), "for 4 classes"),
        (lambda: training.fill_path("run_{fodl}", {"fold": 1}), "Did you mean 'fold'"),
        (lambda: training.reinitialize({}, "a", None, kernel="xavier"), "Did you mean 'xavier_"),
        (lambda: training.unfreeze_gradually(None, NAMES, steps_per_epoch=0), "from 1 up"),
        (
            lambda: training.unfreeze_gradually(None, NAMES, steps_per_epoch=1, initial=0),
            "Nothing is",
        ),
        (
            lambda: training.unfreeze_gradually(optax.sgd(1), ["hed"], steps_per_epoch=1).init(
                {"head": X}
            ),
            "Did you mean 'head'",
        ),
    ],
)
def test_slip_gets_the_nearest_right_word(build, message):
    with pytest.raises(jaxckpt.CheckpointError, match=message):
        build()


def test_path_is_filled_from_the_config():
    config = ConfigDict({"fold": 3, "data": {"name": "digits"}})
    assert training.fill_path("{data.name}/{fold:02d}/{}", config) == "digits/03/{}"
