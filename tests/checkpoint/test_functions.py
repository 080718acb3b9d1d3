"""`save`, `load`, `describe`, `verify` and `latest_run`."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, contents, files_in, flip, save_steps, state_at

import jaxckpt


def test_save_replaces_an_earlier_save_and_nothing_beside_it(run, backend):
    jaxckpt.save(run, {"a": 1})
    (run / "notes.txt").write_text("mine")
    jaxckpt.save(run, [2], backend=backend)
    assert jaxckpt.load(run) == [2]
    assert len(list(run.iterdir())) == 2
    assert (run / "notes.txt").read_text() == "mine"


def test_save_refuses_a_path_that_holds_anything_else(tmp_path, backend):
    one_save = save_steps(tmp_path / "run", [1]).history()[0].path
    (tmp_path / "file").write_text("mine")
    before = contents(tmp_path)
    for path in (tmp_path / "run", one_save, tmp_path / "file", tmp_path):
        with pytest.raises(jaxckpt.CheckpointError, match="replaces only its own saves"):
            jaxckpt.save(path, 1, backend=backend)
    assert contents(tmp_path) == before


def test_checkpoint_refuses_the_folder_of_a_single_save(run):
    jaxckpt.save(run, {"params": 1})
    for action in (jaxckpt.Checkpoint(run).restore_or_save, jaxckpt.Checkpoint(run).save):
        with pytest.raises(jaxckpt.CheckpointError, match="not a run"):
            action()
    assert jaxckpt.load(run) == {"params": 1}


def test_load_gives_a_runs_latest_save_as_a_dict_of_fields(run, backend):
    first = save_steps(run, [1, 2], backend=backend).history()[0].path
    assert_same(jaxckpt.State(**jaxckpt.load(run)), state_at(2))
    assert_same(jaxckpt.State(**jaxckpt.load(first)), state_at(1))


def test_describe_reads_no_arrays(run, backend):
    tree = {"a": {"b": jnp.ones((2, 512), jnp.bfloat16)}, "a/b": np.ones(3), "n": 1}
    jaxckpt.save(run, {**tree, "k": jax.random.key(0)}, backend=backend)
    for file in files_in(run):
        if file.name != "manifest.json":
            file.unlink()
    description = jaxckpt.describe(run)
    leaf = description["a/b"]
    assert (leaf.shape, leaf.dtype, leaf.nbytes) == ((2, 512), "bfloat16", 2048)
    assert description.nbytes == 2048 + 24 + 8
    assert str(description).splitlines() == [
        f"{run}: 4 values, 2.0 KiB",
        "  a/b      bfloat16[2,512]     2.0 KiB",
        "  ['a/b']  float64[3]             24 B",
        "  n        int",
        "  k        key<fry>[]              8 B",
    ]


def test_verify_checks_older_saves_too(run, backend):
    oldest = files_in(save_steps(run, [1, 2], backend=backend).history()[0].path)[0]
    jaxckpt.verify(run)
    flip(oldest, 2)
    with pytest.raises(jaxckpt.CorruptError, match=str(oldest)):
        jaxckpt.verify(run)


def test_latest_run_goes_by_the_time_of_the_save(tmp_path, backend):
    with pytest.raises(jaxckpt.NotFoundError, match="no run"):
        jaxckpt.latest_run(tmp_path)
    for name, step in (("sweep/a", 1), ("z", 9), ("sweep/a", 2)):
        save_steps(tmp_path / name, [step], backend=backend)
    jaxckpt.save(tmp_path / "export", 1)
    os.utime(tmp_path / "z")
    (tmp_path / "sweep" / "loop").symlink_to(tmp_path)
    assert jaxckpt.latest_run(tmp_path) == str(tmp_path / "sweep" / "a")
    assert jaxckpt.latest_run(tmp_path / "z") == str(tmp_path / "z")
