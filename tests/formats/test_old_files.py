"""Files that older libraries really wrote."""

import collections
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.core import unfreeze
from helpers import DATA, assert_same, contents, python, steps

import jaxckpt

OLD = DATA / "old"
SAMPLES = sorted(path.parent.name for path in OLD.glob("*/expected.npz"))


def by_path(tree):
    flat = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in flat}


def assert_expected(sample, tree, prefixes=("",)):
    halves = json.loads((OLD / sample / "info.json").read_text())["bfloat16_leaves"]
    with np.load(OLD / sample / "expected.npz") as file:
        expected = {name: file[name] for name in file if name.startswith(prefixes)}
    found = by_path(tree)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert_same(
            np.asarray(found[name]), value.astype(jnp.bfloat16) if name in halves else value
        )


@pytest.mark.parametrize("sample", SAMPLES)
def test_sample_opens_with_its_right_values(sample):
    tree = jaxckpt.load(OLD / sample)
    described = {name: leaf.shape for name, leaf in jaxckpt.describe(OLD / sample).items()}
    assert described == {name: np.shape(leaf) for name, leaf in by_path(tree).items()}
    for file in (OLD / sample).glob("eval_*.pkl"):
        tree[file.stem] = jaxckpt.load(file)
    assert_expected(sample, tree)
    jaxckpt.verify(OLD / sample)


def test_samples_open_without_haiku():
    code = "import jaxckpt; print([int(jaxckpt.load(path)['epoch']) for path in sys.argv[1:]])"
    result = python(code, *(OLD / sample for sample in SAMPLES), without=["haiku"])
    assert result.stdout == f"{[7] * 9}\n"


def optimizer_for(sample):
    if "haiku" not in sample:
        return optax.adam(0.1)
    return optax.chain(
        optax.add_decayed_weights(0.1), optax.trace(0.9), optax.scale_by_schedule(lambda _: -0.1)
    )


def fresh_state(sample):
    """What today's code would have built before restoring."""
    old = jaxckpt.load(OLD / sample)
    params, model_state = (
        jax.tree.map(jnp.zeros_like, unfreeze(old[field])) for field in ("params", "model_state")
    )
    return jaxckpt.State(params, model_state, optimizer_for(sample).init(params), epoch=0)


@pytest.mark.parametrize("sample", [s for s in SAMPLES if "msgpack" not in s and "zarr" not in s])
def test_training_resumes_from_the_sample_and_leaves_it_alone(run, sample):
    shutil.copytree(OLD / sample, run)
    before, ckpt = contents(run), jaxckpt.Checkpoint(run, keep=jaxckpt.Keep(last=1))
    ckpt.state = fresh_state(sample)
    state = ckpt.restore_or_save()
    assert_expected(sample, state, ("params", "model_state", "optimizer_state", "epoch"))
    assert jax.tree.structure(state) == jax.tree.structure(fresh_state(sample))
    _, state.optimizer_state = optimizer_for(sample).update(
        state.params, state.optimizer_state, state.params
    )
    state.epoch += 1
    with pytest.warns(UserWarning, match="old weights|will not see"):
        ckpt.save()
    state.epoch += 1
    ckpt.save()
    assert steps(run) == [7, 9]
    assert jaxckpt.load(run)["epoch"] == 9
    assert contents(run).items() >= before.items()


def test_string_keyed_dicts_go_back_into_the_templates_namedtuples():
    state = jaxckpt.load(OLD / "flax0.6_msgpack", like=vars_of(fresh_state("flax0.6_msgpack")))
    assert type(state["optimizer_state"][0]) is optax.ScaleByAdamState
    assert_expected("flax0.6_msgpack", state)


def vars_of(state):
    return {
        name: getattr(state, name) for name in ("params", "model_state", "optimizer_state", "epoch")
    }


@pytest.mark.parametrize(
    "path",
    [
        "orbax0.2_zarr/7",
        "orbax0.4_aggregate/7/default",
        "orbax0.5_ocdbt/7/default",
        "flax0.6_msgpack/checkpoint_7",
    ],
)
def test_a_step_an_item_or_a_file_opens_like_its_root(path):
    assert_expected(path.partition("/")[0], jaxckpt.load(OLD / path))


def test_missing_zarr_chunk_is_damage_rather_than_zeros(run):
    shutil.copytree(OLD / "orbax0.2_zarr", run)
    (run / "7/default/params.dense.kernel/0.0").unlink()
    with pytest.raises(jaxckpt.CorruptError, match=r"params\.dense\.kernel"):
        jaxckpt.load(run)


def test_old_arrays_open_beside_a_class_that_needs_trust(tmp_path):
    sample = "pickle_jax0.3_haiku"
    data = (OLD / sample / "optimizer_state.pkl").read_bytes()
    (tmp_path / "file").write_bytes(data[:-1] + b"cfractions\nFraction\n)R\x86.")
    state, zero = jaxckpt.load(tmp_path / "file", trusted=True)
    assert zero == 0
    assert_expected(sample, {"optimizer_state": state}, ("optimizer_state",))


@pytest.mark.parametrize("protocol", [0, 1, 2])
def test_python_2_pickle_opens(protocol):
    tree = jaxckpt.load(OLD / "python2" / f"protocol{protocol}.pkl")
    expected = {
        "big": 2**70,
        "flag": True,
        "name": "café",
        "ordered": collections.OrderedDict(b=1, a=2),
        "scalar": np.float32(-1.5),
        "t": np.arange(6).reshape(2, 3).T,
        "text": "é",
        "w": np.arange(200, dtype="f4").reshape(20, 10) - 100,
    }
    assert_same(dict(sorted(tree.items())), expected)
