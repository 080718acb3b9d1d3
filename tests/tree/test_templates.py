"""What a template gives to the result, and what it refuses."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict
from helpers import assert_same, save_steps, state_at
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxckpt

X = jnp.arange(4.0)


def test_one_error_lists_every_difference_and_the_state_is_untouched(run, backend):
    params = {"count": jnp.int32(16777217), "head": jnp.ones((128, 10)), "old": {"w": X}, "ok": X}
    jaxckpt.Checkpoint(run, backend=backend).save(jaxckpt.State(params, epoch=3, step=40))
    ckpt = jaxckpt.Checkpoint(run)
    like = {"count": jnp.float32(0), "head": jnp.ones((128, 100)), "new": {"w": X}, "ok": X * 0}
    ckpt.state.params = like
    with pytest.raises(jaxckpt.MismatchError) as error:
        ckpt.restore_or_save()
    assert str(error.value).splitlines()[:5] == [
        f"{run} (step 40) does not fit the state in 4 places:",
        "  params/count  saved int32[], wanted float32[]",
        "  params/head   saved float32[128,10], wanted float32[128,100]",
        "  params/new/w  not saved, wanted float32[4]",
        "  params/old/w  saved float32[4], not wanted",
    ]
    assert ckpt.state.params is like
    assert ckpt.state.epoch is ckpt.restored is None


def test_dtypes_are_kept_or_cast_only_on_request(run, backend):
    jaxckpt.save(run, jnp.array([16777217]), backend=backend)
    like = jnp.zeros(1)
    with pytest.raises(jaxckpt.MismatchError, match='dtypes="saved"'):
        jaxckpt.load(run, like)
    assert_same(jaxckpt.load(run, like, dtypes="saved"), jnp.array([16777217]))
    assert_same(jaxckpt.load(run, like, dtypes="cast"), jnp.array([16777216.0]))
    with pytest.raises(jaxckpt.CheckpointError, match="Did you mean 'cast'"):
        jaxckpt.load(run, like, dtypes="casts")


def test_cast_that_overflows_warns_by_leaf(run):
    jaxckpt.save(
        run, {"ids": np.array([2**40, 1]), "w": np.array([1e5, 0.1, np.inf]), "x": np.ones(1)}
    )
    like = {"ids": jnp.zeros(2, "i4"), "w": jnp.zeros(3, "f2"), "x": jnp.zeros(1, "i4")}
    with pytest.warns(UserWarning, match=r"ids +1 value, as int32\n +w +1 value, as float16$"):
        assert jaxckpt.load(run, like, dtypes="cast")["w"].tolist() == [
            np.inf,
            np.float16(0.1),
            np.inf,
        ]


@pytest.mark.parametrize(
    ("saved", "like"),
    [
        (X, 0),
        (0, X),
        ("text", 0),
        (X, [X]),
        ([X, X], [X]),
        ({0: X}, {"0": X}),
        ({"a": None}, {"a": X}),
        ({"a": X}, {"a": None}),
        ({"a": X, "b": {}}, {"a": X}),
        (jax.random.key(0), jax.random.PRNGKey(0)),
        (jax.random.key(0), jax.random.key(0, impl="rbg")),
        (jax.random.key(0), 0),
    ],
)
def test_not_even_a_cast_hides_another_structure(run, saved, like):
    jaxckpt.save(run, saved)
    with pytest.raises(jaxckpt.MismatchError):
        jaxckpt.load(run, like, dtypes="cast")


def test_result_takes_the_containers_and_array_kinds_of_the_template(run, backend):
    key = jax.random.key(5)
    jaxckpt.save(run, {"a": {"x": X, "y": np.ones(2, "f")}, "b": [X], "k": key}, backend=backend)
    like = collections.OrderedDict(
        b=(jax.ShapeDtypeStruct((4,), "float32"),),
        a=FrozenDict(x=np.zeros(4, "f"), y=jnp.zeros(2)),
        k=jax.eval_shape(jax.random.key, 0),
    )
    expected = collections.OrderedDict(b=(X,), a=FrozenDict(x=np.asarray(X), y=jnp.ones(2)), k=key)
    assert_same(jaxckpt.load(run, like), expected)


def test_python_number_matches_any_scalar_and_returns_it_as_saved(run, backend):
    saved = [jnp.int32(7), np.float64(0.5), 2.5, jnp.bfloat16(3)]
    jaxckpt.save(run, saved, backend=backend)
    assert_same(jaxckpt.load(run, [0, 0, 0, 0.0]), saved)


def test_result_takes_the_shardings_of_the_template(run, backend):
    sharding = NamedSharding(Mesh(jax.devices()[:2], ("x",)), PartitionSpec("x"))
    keys = jax.random.split(jax.random.key(0))
    jaxckpt.save(run, [X, jax.device_put(X, sharding), X, keys], backend=backend)
    abstract = jax.ShapeDtypeStruct((4,), "float32", sharding=sharding)
    like = [abstract, jnp.zeros(4), jax.device_put(X, sharding), jax.device_put(keys, sharding)]
    restored = jaxckpt.load(run, like)
    assert_same(restored, [X, X, X, keys])
    assert [restored[i].sharding for i in (0, 2, 3)] == [sharding] * 3
    assert not restored[1].committed


def test_donated_arrays_still_serve_as_a_template(run, backend):
    ckpt = save_steps(run, [1], backend=backend)
    ckpt.state.params["w"].delete()
    assert_same(ckpt.restore(), state_at(1))


def test_each_extra_is_its_own_template(run, backend):
    extras = {"ema": {"w": X}, "position": 12}
    jaxckpt.Checkpoint(run, backend=backend).save(jaxckpt.State(extras=extras))
    ckpt = jaxckpt.Checkpoint(run)
    ckpt.state.extras["ema"] = FrozenDict(w=X * 0)
    assert_same(ckpt.restore().extras, {"ema": FrozenDict(w=X), "position": 12})
    ckpt.state.extras["mask"] = X
    with pytest.raises(jaxckpt.MismatchError, match="extras/mask  not saved"):
        ckpt.restore()


def test_template_for_a_run_is_a_state_or_some_of_its_fields(run, backend):
    save_steps(run, [1], backend=backend)
    assert_same(jaxckpt.load(run, state_at(0)), state_at(1))
    assert jaxckpt.load(run, {"params": FrozenDict(state_at(0).params)})["step"] == 1
    with pytest.raises(jaxckpt.MismatchError, match=r'like=\{"params"'):
        jaxckpt.load(run, state_at(0).params)
