"""Code and folders in the four-file style."""

import os
import pathlib
import pickle
import types

import jax.numpy as jnp
import ml_collections
import numpy as np
import optax
import pytest
from helpers import assert_same, contents, save_steps, state_at, steps

import jaxckpt

PARAMS = {"linear": {"w": jnp.arange(4.0)}}
FIELDS = {
    "params": PARAMS,
    "model_state": {},
    "optimizer_state": optax.sgd(0.1, momentum=0.9).init(PARAMS),
    "epoch": 7,
}


@pytest.fixture
def old(run):
    run.mkdir()
    for name, value in FIELDS.items():
        (run / f"{name}.pkl").write_bytes(pickle.dumps(value))
    return run


def test_research_code_runs_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = ml_collections.ConfigDict({"path": "./results/", "learning_rate": 0.1})
    checkpoint = jaxckpt.create_checkpoint(config)
    assert (checkpoint.path, checkpoint.params_file) == ("./results/", "./results/params.pkl")
    for name, value in FIELDS.items():
        setattr(checkpoint.state, name, value)
    checkpoint.restore_or_save()
    checkpoint.state.epoch += 1
    checkpoint.save()

    loaded, path = jaxckpt.load_checkpoint(config)
    assert path == "./results/"
    assert_same(loaded.state, jaxckpt.State(**{**FIELDS, "epoch": 8}))
    assert loaded.restored.config == {"path": "./results/", "learning_rate": 0.1}
    files = {name: getattr(loaded, f"{name}_file") for name in FIELDS}
    assert all(os.path.basename(file) == f"{name}.pkl" for name, file in files.items())
    assert pickle.loads(pathlib.Path(files["epoch"]).read_bytes()) == 8


def test_four_files_are_the_oldest_save_and_are_never_changed(old, backend):
    before = contents(old)
    ckpt = jaxckpt.Checkpoint(old, backend=backend, keep=jaxckpt.Keep(last=1))
    assert_same(ckpt.restore_or_save(), jaxckpt.State(**FIELDS))
    assert (ckpt.restored.epoch, ckpt.epoch_file) == (7, str(old / "epoch.pkl"))
    ckpt.state.epoch = 8
    with pytest.warns(UserWarning, match="will see old weights"):
        ckpt.save()
    ckpt.state.epoch = 9
    ckpt.save()
    assert steps(old) == [7, 9]
    assert contents(old).items() >= before.items()
    assert (ckpt.epoch_file == str(old / "epoch.pkl")) == (backend == "orbax")
    assert ckpt.restore(7).epoch == 7
    jaxckpt.verify(old)


@pytest.mark.parametrize("name", FIELDS)
@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, 3)])
def test_incomplete_four_file_folder_raises_and_is_left_as_it_is(old, backend, name, damage):
    damage(old / f"{name}.pkl")
    before, ckpt = contents(old), jaxckpt.Checkpoint(old, backend=backend)
    with pytest.raises(jaxckpt.CorruptError, match=rf"{name}\.pkl"):
        ckpt.restore_or_save()
    assert contents(old) == before
    assert_same(ckpt.state, jaxckpt.State())


def test_four_files_copied_out_of_a_save_open(run, tmp_path):
    for file in pathlib.Path(save_steps(run, [3]).history()[0].path).glob("*.pkl"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    assert_same(jaxckpt.load(tmp_path, state_at(0)), state_at(3))


def test_unknown_class_in_four_files_needs_trust(old):
    (old / "model_state.pkl").write_bytes(pickle.dumps(types.SimpleNamespace(a=1)))
    with pytest.raises(jaxckpt.UnsafePickleError, match=r"types\.SimpleNamespace.*trusted=True"):
        jaxckpt.load_checkpoint({"path": old})
    assert jaxckpt.load_checkpoint({"path": old, "trusted": True})[0].state.model_state.a == 1
    with pytest.raises(jaxckpt.CheckpointError, match="True or False"):
        jaxckpt.load_checkpoint({"path": old, "trusted": "false"})


@pytest.mark.parametrize("nested", [False, True])
def test_options_are_read_from_the_config(run, nested):
    options = jaxckpt.default_config()
    options.update(path=str(run), backend="orbax", check_finite=True)
    options.keep.update(last=1, every=2)
    ckpt = jaxckpt.create_checkpoint({"checkpoint": options} if nested else options)
    for step in (1, 2, 3):
        ckpt.save(state_at(step))
    assert [(info.step, info.backend) for info in ckpt.history()] == [(2, "orbax"), (3, "orbax")]
    with pytest.raises(jaxckpt.CheckpointError, match="NaN"):
        ckpt.save(jaxckpt.State(np.nan, step=4))


def test_default_config_leaves_the_stored_policy_in_force(run):
    save_steps(run, [1], keep=jaxckpt.Keep(last=None))
    config = jaxckpt.default_config()
    config.path = str(run)
    for step in (2, 3, 4):
        jaxckpt.create_checkpoint(config).save(state_at(step))
    assert steps(run) == [1, 2, 3, 4]


def test_config_mistakes_are_named(run):
    with pytest.raises(jaxckpt.CheckpointError, match="needs a `path`"):
        jaxckpt.create_checkpoint(ml_collections.ConfigDict())
    with pytest.raises(jaxckpt.CheckpointError, match="Did you mean 'last'"):
        jaxckpt.create_checkpoint({"path": run, "keep": {"lats": 1}})
    with pytest.raises(jaxckpt.NotFoundError):
        jaxckpt.load_checkpoint(types.SimpleNamespace(path=run))


def predictions(rows):
    return {"logits": jnp.ones((rows, 3)), "labels": np.arange(rows, dtype=np.float32)}


def test_writer_creates_nothing_until_it_writes(run):
    writer = jaxckpt.create_writer(types.SimpleNamespace(path=str(run)), "eval_test")
    reader = jaxckpt.PickleReader(run, "eval_test")
    assert writer.path == reader.path == str(run / "eval_test.pkl")
    with pytest.raises(jaxckpt.NotFoundError, match=r"eval_test\.pkl"):
        reader.read()
    assert not run.exists()
    for rows in (2, 500):
        writer.write(predictions(rows))
        assert_same(reader.read(), predictions(rows))
    assert_same(pickle.loads((run / "eval_test.pkl").read_bytes()), predictions(500))


def test_failed_write_leaves_the_earlier_predictions(run):
    writer = jaxckpt.PickleWriter(run, "eval_test")
    writer.write(predictions(2))
    before = contents(run)
    with pytest.raises(jaxckpt.CheckpointError, match=r"eval_test\.pkl"):
        writer.write([np.ones(10**6), lambda: None])
    assert contents(run) == before


@pytest.mark.parametrize("name", ["../out", "/tmp/out", "a/../../out", ""])
def test_name_cannot_leave_the_run(run, name):
    with pytest.raises(jaxckpt.CheckpointError, match="not the name of a file within"):
        jaxckpt.PickleWriter(run, name)


def test_load_predictions_reads_val_whole_or_not_at_all(run):
    jaxckpt.PickleWriter(run, "eval_test").write(predictions(4))
    without = jaxckpt.load_predictions(run)
    assert set(without) == {"data", "test_logits", "test_labels", "val_logits", "val_labels"}
    assert_same(without["test_labels"], predictions(4)["labels"])
    assert without["val_logits"].size == without["val_labels"].size == 0
    without["data"]["groups"]["mine"] = 1

    with pytest.raises(jaxckpt.NotFoundError, match=r"eval_val\.pkl"):
        jaxckpt.load_predictions(run, val_examples=1)
    jaxckpt.PickleWriter(run, "eval_val").write(predictions(3))
    both = jaxckpt.load_predictions(run, val_examples=1)
    assert_same(both["val_logits"], predictions(3)["logits"])
    assert both["data"] == {"groups": {}}

    jaxckpt.PickleWriter(run, "other_test").write({"scores": 1})
    with pytest.raises(jaxckpt.MismatchError, match="scores"):
        jaxckpt.load_predictions(run, "other")


def test_write_clears_what_a_killed_write_left_long_ago(run):
    run.mkdir()
    old, recent = (run / f".eval_test.pkl.0000000{n}.partial" for n in (1, 2))
    for file in (old, recent):
        file.touch()
    os.utime(old, (0, 0))
    jaxckpt.PickleWriter(run, "eval_test").write(1)
    assert sorted(run.iterdir()) == [recent, run / "eval_test.pkl"]
