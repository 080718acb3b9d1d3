"""A folder that holds anything like a save resumes, or raises and says what it found."""

import os
import pickle
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import serialization
from helpers import assert_same, contents, files_in, opened, save_steps, state_at

import jaxckpt
from jaxckpt import Checkpoint

WEIGHTS = {"w": np.ones(3)}


def renamed(pattern):
    def make(run):
        for info in save_steps(run, [10, 20]).history():
            os.rename(info.path, run / pattern.format(Path(info.path).name, info.step))

    return make


def file_of(name, data=b"data"):
    def make(run):
        (run / name).parent.mkdir(parents=True)
        (run / name).write_bytes(data)

    return make


def orbax_at(name):
    def make(run):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(run / name, WEIGHTS)

    return make


FOLDERS = {
    r"step_00000020\S+ \(1\).*Rename them back": renamed("{} (1)"),
    "Copy of step_": renamed("Copy of {}"),
    "kept_20": renamed("kept_{1}"),
    r"saves in checkpoints\.": lambda run: save_steps(run / "checkpoints", [1]),
    r"saves in run\.": lambda run: save_steps(run / "run", [1]),
    r"7 \(1\)": orbax_at("7 (1)"),
    "ckpts/7": orbax_at("ckpts/7"),
    r"v1\.5_7": file_of("v1.5_7", serialization.to_bytes(WEIGHTS)),
    r"checkpoint_7 \(1\)": file_of("checkpoint_7 (1)", serialization.to_bytes(WEIGHTS)),
    r"params \(1\)\.pkl": file_of("params (1).pkl", pickle.dumps(WEIGHTS)),
    "checkpoint-500/model": file_of(
        "checkpoint-500/model.safetensors", safetensors.numpy.save(WEIGHTS)
    ),
    "checkpoints/500/params": file_of("checkpoints/500/params.pkl", pickle.dumps(WEIGHTS)),
    r"ckpt/a\.pkl": file_of("ckpt/a.pkl", pickle.dumps(WEIGHTS)),
    r"latest\.pkl": file_of("latest.pkl", pickle.dumps(WEIGHTS)),
    "saves in checkpoint_500": lambda run: jaxckpt.save(run / "checkpoint_500", WEIGHTS),
    "saves in checkpoints/main": lambda run: save_steps(run / "checkpoints/main", [1]),
    r"last\.ckpt": file_of("checkpoints/last.ckpt"),
    r"net\.eqx": file_of("net.eqx"),
    r"ckpt-3\.data": file_of("ckpt-3.data-00000-of-00001"),
    r"checkpoints\.zip": file_of("checkpoints.zip"),
}


@pytest.mark.parametrize("found", FOLDERS)
def test_what_looks_like_a_save_is_named_and_left_alone(run, found):
    FOLDERS[found](run)
    before = contents(run)
    with pytest.raises(jaxckpt.CheckpointError, match=found):
        opened(run, params=WEIGHTS, step=0).restore_or_save()
    assert contents(run) == before


def test_other_files_and_other_runs_do_not_stop_a_fresh_start(run):
    save_steps(run / "earlier" / "seed0", [1])
    for name in ("seed1", "0", "critic_ckpt"):
        save_steps(run / name, [1])
    file_of("pretrained_ckpt/params.pkl", pickle.dumps(WEIGHTS))(run)
    (run / "checkpoints").mkdir()
    for name in ("data.zip", "data.h5", "hparams.json.gz", "train.py", "checkpoints/README"):
        (run / name).write_text("text")
    assert opened(run, step=0).restore_or_save().step == 0


def test_orbax_steps_with_a_dotted_prefix_resume(run):
    options = ocp.CheckpointManagerOptions(step_prefix="v1.5")
    with ocp.CheckpointManager(run, options=options) as manager:
        manager.save(7, args=ocp.args.StandardSave({"params": WEIGHTS}))
    assert opened(run, params={"w": np.zeros(3)}, step=0).restore_or_save().step == 7


def test_resuming_from_before_a_renamed_save_warns(run):
    latest = save_steps(run, [10, 20]).history()[-1].path
    os.rename(latest, f"{latest} (1)")
    with pytest.warns(UserWarning, match=f"rename them back, as to {Path(latest).name}"):
        assert Checkpoint(run).restore_or_save().step == 10


@pytest.mark.parametrize("name", ["for_the_paper", "{} (1)"])
def test_latest_run_is_the_run_and_not_a_renamed_save_in_it(run, name):
    latest = Path(save_steps(run, [1, 2]).history()[-1].path)
    latest.rename(run / name.format(latest.name))
    os.symlink("loop", run.parent / "loop")
    assert Path(jaxckpt.latest_run(run.parent)) == run


def test_run_whose_text_files_went_through_windows_restores(run, backend):
    for file in files_in(save_steps(run, [1], backend=backend).history()[0].path):
        if file.suffix in (".json", ".txt") or file.name == "_METADATA":
            file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert_same(Checkpoint(run).restore(), state_at(1))
