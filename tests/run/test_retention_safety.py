"""Retention never costs work by surprise."""

import os
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DATA, assert_same, files_in, flip, save_steps, state_at, steps

import jaxckpt
from jaxckpt import Checkpoint, Keep, State
from jaxckpt._cli import main


def resume_and_save(run, step, metrics=None, state=None, **options):
    ckpt = Checkpoint(run, **options)
    ckpt.restore()
    ckpt.save(state or state_at(step), metrics=metrics)


def test_going_back_keeps_what_the_run_stands_on_across_restarts(run):
    save_steps(run, [200, 300, 400])
    ckpt = Checkpoint(run)
    ckpt.restore(200)
    ckpt.save(state_at(210))
    assert steps(run) == [200, 300, 400, 210]
    resume_and_save(run, 220)
    assert steps(run) == [200, 400, 210, 220]
    resume_and_save(run, 230)
    assert steps(run) == [210, 220, 230]


@pytest.mark.parametrize("damage", ["cut", "flipped"])
@pytest.mark.parametrize("restarts", [True, False])
def test_damaged_best_save_does_not_evict_the_sound_best(run, backend, damage, restarts):
    ckpt = Checkpoint(run, backend=backend, keep=Keep(last=3, best=1, metric="loss"))
    for step, loss in enumerate([0.2, 0.1, 0.9], 1):
        ckpt.save(state_at(step), metrics={"loss": loss})
    file = max(files_in(ckpt.history()[1].path), key=lambda f: (f.name != "manifest.json", f.name))
    os.truncate(file, 2) if damage == "cut" else flip(file, 1)
    for step in (4, 5, 6):
        if restarts:
            resume_and_save(run, step, {"loss": 0.9})
        else:
            ckpt.save(state_at(step), metrics={"loss": 0.9})
    assert steps(run) == [1, 2, 4, 5, 6]


def test_damage_that_a_restore_met_is_remembered_after_a_restart(run):
    flip(save_steps(run, [1, 2, 3]).params_file, 10)
    with pytest.warns(UserWarning, match="damaged"):
        resume_and_save(run, 4)
    resume_and_save(run, 5)
    assert steps(run) == [2, 3, 4, 5]


@pytest.mark.filterwarnings("ignore:.*which no save has among its metrics")
def test_misspelt_metric_on_reopening_goes_on_keeping_the_best_save(run):
    ckpt = Checkpoint(run, keep=Keep(last=1, best=1, metric="val_loss"))
    for step, loss in ((1, 0.3), (2, 0.5)):
        ckpt.save(state_at(step), metrics={"val_loss": loss})
    resume_and_save(run, 3, {"val_loss": 0.6}, keep=Keep(last=1, best=1, metric="nll"))
    assert steps(run) == [1, 3]
    for step, loss in ((4, 0.1), (5, 0.6), (6, 0.7)):
        resume_and_save(run, step, {"val_loss": loss})
    assert steps(run) == [4, 6]


def test_renamed_metric_keeps_the_best_under_each_name(run):
    Checkpoint(run, keep=Keep(1, 1, "loss")).save(state_at(1), metrics={"loss": 0.1})
    for step in (2, 3, 4):
        resume_and_save(run, step, {"los": step}, keep=Keep(1, 1, "los"))
    assert steps(run) == [1, 2, 4]


def test_metric_respelt_in_the_saves_warns_and_keeps_the_best_under_each_name(run):
    Checkpoint(run, keep=Keep(1, 1, "val_loss")).save(state_at(1), metrics={"val_loss": 0.8})
    resume_and_save(run, 2, {"loss": 0})
    with pytest.warns(UserWarning, match="Did you mean 'val/loss'"):
        for step, loss in ((3, 0.1), (4, 0.5), (5, 0.6)):
            resume_and_save(run, step, {"val/loss": loss})
    assert steps(run) == [1, 3, 5]


@pytest.mark.parametrize("metric", ["val_los", "nll"])
def test_metric_wrong_from_the_start_keeps_the_best_by_the_closest_names(run, metric):
    ckpt = Checkpoint(run, keep=Keep(last=1, best=1, metric=metric))
    with pytest.warns(UserWarning, match="no save has.*'val_loss'"):
        for step, loss in enumerate([0.5, 0.1, 0.3, 0.4], 1):
            ckpt.save(state_at(step), metrics={"val_loss": loss})
    assert steps(run) == [2, 4]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, jnp.complex64])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_newest_finite_save_stays_until_there_is_a_newer_one(run, dtype, bad):
    def state(step, value):
        return State({"w": jnp.array([jnp.finfo(dtype).max, value], dtype)}, step=step)

    ckpt = Checkpoint(run, keep=Keep(last=1))
    for step, value in ((1, 1), (2, 1), (2, bad), (3, bad)):
        ckpt.save(state(step, value), wait=False)
    ckpt.wait()
    resume_and_save(run, 4, state=state(4, bad))
    assert main(["prune", str(run)]) == 0
    assert steps(run) == [2, 4]
    assert_same(ckpt.restore(2).params, state(2, 1).params)
    ckpt.save(state(5, 1))
    assert steps(run) == [5]


def test_save_that_does_not_say_whether_it_is_finite_outlives_a_divergence(run):
    shutil.copytree(DATA / "format-1/long-list", run)
    for step in (2, 3):
        resume_and_save(run, step, state=State(np.nan, step=step), keep=Keep(last=1))
    assert steps(run) == [1, 3]


@pytest.mark.parametrize("checkpoint", ["new", "same", "restored"])
def test_loop_that_starts_again_from_zero_warns_and_deletes_none_of_the_earlier_saves(
    run, checkpoint
):
    ckpt = save_steps(run, [100, 200, 300])
    if checkpoint != "same":
        ckpt = Checkpoint(run)
    if checkpoint == "restored":
        ckpt.restore()
    with pytest.warns(UserWarning, match=r"Saving number 0 .* 300\..*\(3 saves\)"):
        ckpt.save(state_at(0))
    for step in (100, 200, 300, 400):
        resume_and_save(run, step)
    assert steps(run) == [100, 200, 300, 200, 300, 400]
    assert main(["prune", str(run)]) == 0
    assert steps(run) == [200, 300, 400]


def test_cell_that_is_run_again_keeps_the_save_of_equal_number(run, caplog):
    for value in (1, 2, 3):
        Checkpoint(run).save(state_at(100, value))
    assert "Saving number 100 again" in caplog.text
    with pytest.warns(UserWarning, match="Saving number 100 again replaces"):
        Checkpoint(run).save(state_at(100, 4))
    history = Checkpoint(run).history()
    assert [jaxckpt.load(info.path)["params"]["b"][0] for info in history] == [1, 2, 4]


def test_new_checkpoint_for_each_save_does_not_pile_up_saves(run):
    for epoch in range(6):
        for _ in range(2):
            Checkpoint(run).save(State(np.ones(1), epoch=epoch))
    assert steps(run) == [3, 3, 4, 4, 5, 5]


def test_step_that_starts_again_with_each_epoch_is_no_new_run(run):
    ckpt = Checkpoint(run)
    for epoch in range(4):
        for step in (10, 20):
            ckpt.save(State(np.ones(1), epoch=epoch, step=step))
    assert [(info.epoch, info.step) for info in ckpt.history()] == [(3, 10), (3, 20)]


@pytest.mark.parametrize("fields", [{"epoch": 30}, {"epoch": 30, "step": 50}])
def test_unrestored_job_with_a_higher_number_of_another_kind_is_a_new_run(run, fields):
    Checkpoint(run, keep=Keep(last=1)).save(State(**fields))
    with pytest.warns(UserWarning, match="not restored.*in epoch 30"):
        Checkpoint(run).save(State(epoch=1, step=100))
    assert len(steps(run)) == 2


@pytest.mark.parametrize("copied", ["more recent", "less recent"])
def test_run_copied_over_one_with_more_commits_is_reported_and_kept(run, tmp_path, copied):
    runs = [(run, range(10, 100, 10)), (tmp_path / "other", [500, 1000])]
    for path, numbers in runs if copied == "more recent" else reversed(runs):
        save_steps(path, numbers)
    shutil.copytree(tmp_path / "other", run, dirs_exist_ok=True)
    assert main(["prune", str(run)]) == 0
    with pytest.warns(UserWarning, match=r"two runs.*500, 1000.*rollback\(1000\)"):
        assert jaxckpt.load(run)["step"] == 90
    with pytest.warns(UserWarning, match="two runs"):
        resume_and_save(run, 100)
    resume_and_save(run, 110)
    assert steps(run) == [500, 1000, 90, 100, 110]
    assert Checkpoint(run).rollback(1000).step == jaxckpt.load(run)["step"] == 1000


def test_more_recent_run_with_lower_numbers_is_kept_too(run, tmp_path):
    save_steps(run, range(10, 100, 10))
    save_steps(tmp_path / "other", [1, 2])
    shutil.copytree(tmp_path / "other", run, dirs_exist_ok=True)
    with pytest.warns(UserWarning, match="two runs.*1, 2"):
        resume_and_save(run, 100)
    assert steps(run) == [1, 2, 80, 90, 100]


def test_older_copy_of_the_same_run_is_just_expired_saves(run, tmp_path):
    save_steps(run, [1, 2])
    shutil.copytree(run, tmp_path / "backup")
    save_steps(run, [3, 4, 5])
    shutil.copytree(tmp_path / "backup", run, dirs_exist_ok=True)
    resume_and_save(run, 6)
    assert steps(run) == [4, 5, 6]
