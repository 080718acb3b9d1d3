"""Real processes, killed with SIGKILL."""

import os
import random
import signal
import subprocess
import time

import numpy as np
import pytest
from helpers import assert_same, python, python_command, save_steps, state_at, steps

import jaxckpt

SAVE_FOREVER = """
    import jaxckpt, numpy as np
    ckpt = jaxckpt.Checkpoint(sys.argv[1], backend=sys.argv[2], keep=jaxckpt.Keep(last=1))
    ckpt.state = jaxckpt.State(np.zeros(500_000), {}, [np.zeros(100_000)], step=0)
    state = ckpt.restore_or_save()
    while True:
        print(state.step, flush=True)
        state.step += 1
        state.params += 1
        state.optimizer_state[0] += 1
        ckpt.save(wait=state.step % 2 == 0)
        ckpt.wait()
"""

# Python's audit events come just before each file operation, so each is a place to die.
DIE_AT_OPERATION = """
    import os, re, signal, jaxckpt, helpers
    run, backend, step, operation = sys.argv[1:]
    def hook(event, args):
        if event.startswith("os.") and re.search(operation, f"{event} {args}"):
            os.kill(os.getpid(), signal.SIGKILL)
    state = helpers.state_at(int(step))
    sys.addaudithook(hook)
    jaxckpt.Checkpoint(run, backend=backend, keep=jaxckpt.Keep(last=1)).save(state)
"""
BEFORE_THE_MANIFEST = "rename.*manifest.json"


def die(run, backend, step, operation):
    python(DIE_AT_OPERATION, run, backend, step, operation, status=-signal.SIGKILL)


@pytest.mark.slow
def test_no_kill_loses_a_finished_save_or_mixes_two(run, backend):
    rng = random.Random(0)
    for _ in range(8):
        command = python_command(SAVE_FOREVER, run, backend)
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            printed = child.stdout.readline() + child.stdout.readline()
            time.sleep(rng.uniform(0, 0.2))
            child.kill()
            finished = int((printed + child.stdout.read()).split()[-1])
        state = jaxckpt.Checkpoint(run).restore()
        assert state.step in (finished, finished + 1)
        assert np.all(state.params == state.step)
        assert np.all(state.optimizer_state[0] == state.step)
        jaxckpt.verify(run)
    save_steps(run, [10**6], backend=backend)
    assert len(list(run.iterdir())) == 1


def test_kill_in_the_very_first_save_does_not_block_the_next_start(run, backend):
    die(run, backend, 5, BEFORE_THE_MANIFEST)
    assert len(list(run.iterdir())) == 2
    with pytest.raises(jaxckpt.NotFoundError):
        jaxckpt.load(run)
    ckpt = jaxckpt.Checkpoint(run, backend=backend)
    ckpt.state = state_at(0)
    assert_same(ckpt.restore_or_save(), state_at(0))
    assert ckpt.restored is None
    assert len(list(run.iterdir())) == 1


@pytest.mark.parametrize(
    ("operation", "left"),
    [
        pytest.param("mkdir.*step_00000002", [1], id="before the folder"),
        pytest.param(BEFORE_THE_MANIFEST, [1], id="before the manifest"),
        pytest.param("remove.*step_00000002.*unfinished", [1, 2], id="before the marker goes"),
        pytest.param("remove.*step_00000001.*manifest", [1, 2], id="before the old manifest goes"),
        pytest.param("remove.*'(params.pkl|manifest.ocdbt)", [2], id="while the old files go"),
    ],
)
def test_kill_at_each_stage_leaves_whole_saves_only(run, backend, operation, left):
    save_steps(run, [1], backend=backend)
    die(run, backend, 2, operation)
    assert steps(run) == left
    assert_same(jaxckpt.Checkpoint(run).restore(), state_at(left[-1]))
    jaxckpt.verify(run)
    save_steps(run, [3], keep=jaxckpt.Keep(last=1))
    assert len(list(run.iterdir())) == 1


def test_unfinished_save_of_a_living_process_is_left_alone(run):
    command = python_command(
        DIE_AT_OPERATION.replace("SIGKILL", "SIGSTOP"), run, "pickle", 1, BEFORE_THE_MANIFEST
    )
    with subprocess.Popen(command) as child:
        try:
            os.waitpid(child.pid, os.WUNTRACED)
            save_steps(run, [2])
        finally:
            child.send_signal(signal.SIGCONT)
    assert child.returncode == 0
    assert_same(jaxckpt.Checkpoint(run).restore(), state_at(2))


def test_unfinished_save_from_another_machine_goes_once_it_is_an_hour_old(run):
    folder = run / "step_00000001.1.abcdef"
    folder.mkdir(parents=True)
    remains = [folder / "params.pkl", run / f"{folder.name}.unfinished-{'0' * 16}-1"]
    for file in remains:
        file.touch()
    for step, file in enumerate(reversed(remains)):
        save_steps(run, [step])
        assert folder.exists()
        os.utime(file, (time.time() - 3700,) * 2)
    save_steps(run, [2])
    assert len(list(run.iterdir())) == len(steps(run)) == 3
