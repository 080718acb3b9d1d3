"""Several programs on one folder at once: two jobs by mistake, and an evaluator."""

import itertools
import logging
import os
import shutil
import subprocess

import numpy as np
import pytest
from helpers import assert_same, flip, python, python_command, save_steps, state_at, steps

import jaxckpt

TRAIN = """
    import warnings, jaxckpt, numpy as np
    run, backend, first, last = sys.argv[1:]
    warnings.filterwarnings("ignore", "Saving number")
    ckpt = jaxckpt.Checkpoint(run, backend=backend, keep=jaxckpt.Keep(last=1))
    if backend == "orbax":
        import orbax.checkpoint
    print(flush=True)
    sys.stdin.readline()
    for step in range(int(first), int(last)):
        ckpt.save(jaxckpt.State([np.full(100_000, step)] * 3, step=step), wait=step % 2)
    ckpt.wait()
"""


def started(*jobs):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    children = [subprocess.Popen(python_command(TRAIN, *job), text=True, **pipes) for job in jobs]
    for child in children:
        child.stdout.readline()
    for child in children:
        print(file=child.stdin, flush=True)
    return children


@pytest.mark.slow
def test_two_jobs_and_an_evaluator_on_one_folder_never_meet_a_damaged_save(run, backend):
    count = 150 if backend == "pickle" else 40
    children = started((run, backend, 0, count), (run, backend, 1000, 1000 + count))
    seen, ckpt = [], jaxckpt.Checkpoint(run)
    while any(child.poll() is None for child in children):
        for info, state in ckpt.follow(timeout=0.3, poll=0.001):
            assert info.step == state.step
            assert all(np.all(leaf == state.step) for leaf in state.params)
            seen.append(state.step)
            if len(seen) % 3 == 0:
                jaxckpt.verify(run)
                assert jaxckpt.load(run)["step"] is not None
    errors = [child.communicate()[1] for child in children]
    assert [child.returncode for child in children] == [0, 0], errors
    assert "Could not delete" not in "".join(errors)
    assert "Another job" in "".join(errors)
    assert len(set(seen)) > 2
    jaxckpt.verify(run)
    save_steps(run, [5000])
    assert len([path for path in run.iterdir() if "unfinished" in path.name]) == 0


def test_follower_gets_the_latest_and_then_each_new_save_once(run, backend):
    writer = save_steps(run, [1, 2], backend=backend, keep=jaxckpt.Keep(last=2))
    follower = jaxckpt.Checkpoint(run)
    saves = follower.follow(only=["params"], device="host", timeout=0)
    info, first = next(saves)
    assert (info.step, first.optimizer_state, type(first.params["w"])) == (2, None, np.ndarray)
    for step in (3, 4, 5):
        writer.save(state_at(step))
    assert [state.step for _, state in (next(saves), next(saves))] == [4, 5]
    writer.save(state_at(5, value=50))
    assert [state.params["w"][0, 0] for _, state in saves] == [50]
    assert first.step == 2
    assert follower.state.params is None


def test_follower_may_start_before_the_run_and_passes_over_damage(run):
    saves = jaxckpt.Checkpoint(run).follow(timeout=0)
    save_steps(run, [1, 2])
    flip(next(run.glob("step_00000001*/params.pkl")), 20)
    with pytest.warns(UserWarning, match=r"Passing over .*step 1.*checksum"):
        ((_, state),) = saves
    assert_same(state, state_at(2))


def test_a_run_is_told_once_that_another_job_saves_into_it(run, caplog):
    ours = save_steps(run, [1, 2])
    assert not caplog.records
    for step in (3, 5):
        save_steps(run, [step])
        ours.save(state_at(step + 1))
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert f"Another job has saved to {run}" in caplog.text


def test_save_that_another_job_deletes_at_the_same_time_is_no_failure(run, monkeypatch, caplog):
    ckpt = save_steps(run, [1], keep=jaxckpt.Keep(last=1))
    old, real_unlink = ckpt.history()[0].path, os.unlink

    def unlink(path, **options):
        real_unlink(path, **options)
        if path == f"{old}/manifest.json":
            shutil.rmtree(old)

    monkeypatch.setattr(os, "unlink", unlink)
    ckpt.save(state_at(2))
    assert (caplog.text, len(os.listdir(run))) == ("", 1)


def test_save_is_spared_by_another_job_until_its_last_sync(run, monkeypatch):
    real_replace = os.replace

    def replace(source, target):
        real_replace(source, target)
        monkeypatch.undo()
        code = "import helpers, jaxckpt; helpers.save_steps(sys.argv[1], [2], keep=jaxckpt.Keep(1))"
        python(code, run)

    monkeypatch.setattr(os, "replace", replace)
    save_steps(run, [1])
    assert steps(run) == [1, 2]


@pytest.mark.parametrize(
    "command", [["ls", "--json"], ["prune", "--last=1"], ["show", "--step=best"], ["verify"]]
)
def test_command_is_right_whenever_a_job_saves_meanwhile(run, cli, monkeypatch, command):
    ckpt = jaxckpt.Checkpoint(run, keep=jaxckpt.Keep(last=2, best=1, metric="loss"))
    numbers, real_listdir = itertools.count(1), os.listdir

    def save_thrice():
        for step in itertools.islice(numbers, 3):
            ckpt.save(state_at(step), metrics={"loss": -step})

    def listdir(path):
        names = real_listdir(path)
        if path == str(run) and next(listings) == moment:
            save_thrice()
        return names

    for moment in range(6):  # noqa: B007
        save_thrice()
        listings = itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(os, "listdir", listdir)
            output = cli(command[0], run, *command[1:])
        assert command[0] != "ls" or not any(row["damaged"] for row in output)
        assert steps(run)[-1] == ckpt.state.step


def test_prune_spares_a_save_whose_writer_is_still_at_work(run, cli):
    folder = save_steps(run, [1, 2]).history()[0].path
    open(f"{folder}.unfinished-{'0' * 16}-1234", "w").close()
    assert "Deleted 0 saves" in cli("prune", run, "--last=1")
    assert steps(run) == [1, 2]


def test_run_is_not_taken_for_empty_when_its_only_listed_save_has_just_gone(run, monkeypatch):
    (old,) = (info.path for info in save_steps(run, [1]).history())
    stale = [name := os.path.basename(old), f"{name}.unfinished-{'0' * 16}-1"]
    save_steps(run, [2], keep=jaxckpt.Keep(last=1))

    def listdir(path):
        monkeypatch.undo()
        return stale

    monkeypatch.setattr(os, "listdir", listdir)
    assert steps(run) == [2]
