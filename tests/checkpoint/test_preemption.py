"""`maybe_save`, and the signals that a `with` block catches."""

import os
import signal
import threading
import time

import jax
import numpy as np
import pytest
from helpers import python, state_at, steps

import jaxckpt

ALL = jaxckpt.Keep(last=None)


@pytest.fixture
def earlier_handler():
    """The signals that reach the handler which was there before."""
    caught = []
    before = {n: signal.signal(n, lambda n, _: caught.append(n)) for n in (15, signal.SIGUSR1)}
    yield caught
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("numbers", "saved"),
    [(range(1, 12), [5, 10]), (range(4, 24, 4), [8, 12, 16, 20]), ([5, 5, 5], [5])],
)
def test_every_steps_saves_once_at_or_just_past_each_multiple(run, numbers, saved):
    ckpt = jaxckpt.Checkpoint(run, keep=ALL, every_steps=5)
    assert [step for step in numbers if ckpt.maybe_save(state_at(step))] == saved == steps(run)


def test_resumed_run_keeps_to_the_same_multiples(run):
    jaxckpt.Checkpoint(run).save(state_at(7))
    ckpt = jaxckpt.Checkpoint(run, every_steps=5)
    ckpt.restore_or_save()
    assert [step for step in range(7, 14) if ckpt.maybe_save(state_at(step))] == [10]


def test_every_seconds_counts_from_the_last_save(run, monkeypatch):
    now = time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: now)
    ckpt, saved = jaxckpt.Checkpoint(run, keep=ALL, every_seconds=60), []
    for step in range(1, 10):
        now += 25
        if step == 4:
            ckpt.save(state_at(step))
        elif ckpt.maybe_save(state_at(step), metrics={"loss": 0.5}):
            saved.append(step)
    assert saved == [3, 7]
    assert ckpt.history()[-1].metrics == {"loss": 0.5}


def test_state_is_taken_even_when_nothing_is_due(run):
    ckpt = jaxckpt.Checkpoint(run)
    assert not ckpt.maybe_save(state := state_at(1))
    assert ckpt.state is state
    assert not run.exists()


def test_config_sets_the_pace(run):
    config = jaxckpt.default_config()
    config.path, config.every_steps = str(run), 2
    ckpt = jaxckpt.create_checkpoint(config)
    assert [ckpt.maybe_save(state_at(step)) for step in (1, 2)] == [False, True]
    # Here these two are the experiment's own.
    jaxckpt.create_checkpoint({"path": str(run), "timeout": "1h", "signals": ["eeg"]})


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_signal_leads_to_one_durable_save_and_handlers_are_put_back(
    run, backend, number, earlier_handler
):
    before = signal.getsignal(number)
    with jaxckpt.Checkpoint(run, backend=backend, every_steps=100, signals=["SIGUSR1"]) as ckpt:
        assert not ckpt.maybe_save(state_at(1))
        signal.raise_signal(number)
        signal.raise_signal(number)
        assert not ckpt.preempted
        assert ckpt.maybe_save(state_at(2), wait=False)
        assert [path.name for path in run.glob("step_00000002*/manifest.json")]
        assert not ckpt.maybe_save(state_at(3))
    assert ckpt.preempted
    assert earlier_handler == []
    assert signal.getsignal(number) is before


def test_signal_just_after_a_save_is_no_slip(run, earlier_handler):
    with jaxckpt.Checkpoint(run, every_steps=100) as ckpt:
        ckpt.save(state_at(1))
        signal.raise_signal(signal.SIGTERM)
        assert ckpt.maybe_save()


def test_failed_background_save_does_not_cost_the_last_one(run, earlier_handler, monkeypatch):
    def fail_once(*args):
        monkeypatch.undo()
        raise OSError(5, "I/O error")

    with jaxckpt.Checkpoint(run, every_steps=1) as ckpt:
        monkeypatch.setattr(os, "replace", fail_once)
        ckpt.maybe_save(state_at(1), wait=False)
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(OSError, match="I/O error"):
            ckpt.maybe_save(state_at(2))
    assert ckpt.preempted
    assert steps(run) == [2]


def test_signal_that_no_maybe_save_answers_is_passed_on(run, earlier_handler):
    with jaxckpt.Checkpoint(run, every_steps=5):
        signal.raise_signal(signal.SIGTERM)
        assert earlier_handler == []
    assert earlier_handler == [signal.SIGTERM]


def test_loop_that_only_calls_save_still_ends_on_sigterm_but_saves_first(run):
    code = """
        import os, helpers, jaxckpt
        with jaxckpt.Checkpoint(sys.argv[1]) as ckpt:
            for step in range(1, 5):
                if step == 2:
                    os.kill(os.getpid(), 15)
                ckpt.save(helpers.state_at(step), wait=False)
    """
    python(code, run, status=-signal.SIGTERM)
    assert steps(run) == [1, 2]


def test_handler_set_in_c_is_put_back_and_forked_workers_still_end(run):
    code = """
        import faulthandler, os, signal, time, jaxckpt
        with jaxckpt.Checkpoint(sys.argv[1]):
            if not (child := os.fork()):
                os.kill(os.getpid(), signal.SIGTERM)
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        faulthandler.register(signal.SIGTERM, sys.stdout)
        with jaxckpt.Checkpoint(sys.argv[1]):
            pass
        sys.stdout.flush()
        signal.raise_signal(signal.SIGTERM)
    """
    output = python(code, run).stdout
    assert output.startswith("-15\n")
    assert "most recent call first" in output


FAILING_LOOP = """
    import concurrent.futures, multiprocessing, os, signal, time, jax, jax.numpy as jnp, jaxckpt

    class Batches:
        def __init__(self):
            context = multiprocessing.get_context("fork")
            self.workers, self.index = concurrent.futures.ProcessPoolExecutor(1, context), 0
            self.workers.submit(abs, 0).result()
        def __iter__(self):
            return self
        def __next__(self):
            self.index += 1
            return self.workers.submit(abs, self.index).result()
        def get_state(self):
            return self.index
        def set_state(self, index):
            self.index = index

    data = Batches()
    with jaxckpt.Checkpoint(sys.argv[1], every_steps=1000) as ckpt:
        extras = {"data": data, "key": jax.random.key(0)}
        state = ckpt.state = jaxckpt.State(jnp.zeros(3), step=0, extras=extras)
        ckpt.restore_or_save()
        while not ckpt.preempted:
            state.step += 1
            state.extras["key"] = jax.random.key(state.step)
            if state.step == 6:
                if sys.argv[2] == "after an update":
                    state.params = state.params + 100
                os.killpg(0, signal.SIGTERM)
                time.sleep(0.5)
            batch = next(data)
            state.params = state.params + batch
            ckpt.maybe_save()
"""


def test_signal_that_kills_the_data_workers_first_saves_the_last_whole_step(run):
    python(FAILING_LOOP, run, "before the update", status=-signal.SIGTERM, start_new_session=True)
    state = jaxckpt.Checkpoint(run).restore()
    assert (state.step, state.extras["data"], state.params.tolist()) == (5, 5, [15] * 3)
    assert state.extras["key"] == jax.random.key(5)


def test_half_updated_state_is_not_saved_after_a_failure(run):
    result = python(FAILING_LOOP, run, "after an update", status=-15, start_new_session=True)
    assert "no last save was made" in result.stderr
    assert steps(run) == [0]


def test_loop_whose_data_just_ends_after_a_signal_saves_its_last_step(run, earlier_handler):
    with jaxckpt.Checkpoint(run, every_steps=5) as ckpt:
        ckpt.maybe_save(state_at(1))
        signal.raise_signal(signal.SIGTERM)
    assert (steps(run), ckpt.preempted, earlier_handler) == ([1], True, [signal.SIGTERM])


@pytest.mark.parametrize(("size", "saved"), [(2, [[1, 1]]), (2 << 20, [])])
@pytest.mark.parametrize("make", [np.ones, lambda size: jax.new_ref(jax.numpy.ones(size))])
def test_weights_that_change_in_place_are_never_saved_in_mid_step(
    run, earlier_handler, make, size, saved
):
    with pytest.raises(OSError), jaxckpt.Checkpoint(run, every_steps=5) as ckpt:
        ckpt.maybe_save(jaxckpt.State(make(size), step=1))
        ckpt.state.params[...] += 1
        signal.raise_signal(signal.SIGTERM)
        raise OSError
    assert [jaxckpt.load(info.path)["params"].tolist() for info in ckpt.history()] == saved


def test_failure_with_no_signal_saves_nothing(run):
    with pytest.raises(ZeroDivisionError), jaxckpt.Checkpoint(run, every_steps=5) as ckpt:
        ckpt.maybe_save(state_at(1))
        raise ZeroDivisionError
    assert not run.exists()


def test_nested_checkpoints_both_hear_a_signal(tmp_path, earlier_handler):
    with jaxckpt.Checkpoint(tmp_path / "a") as outer, jaxckpt.Checkpoint(tmp_path / "b") as inner:
        signal.raise_signal(signal.SIGTERM)
        assert inner.maybe_save(state_at(1))
        assert outer.maybe_save(state_at(1))
    assert earlier_handler == []


def test_with_block_works_outside_the_main_thread(run):
    def train():
        with jaxckpt.Checkpoint(run, every_steps=1) as ckpt:
            ckpt.maybe_save(state_at(1), wait=False)

    (thread := threading.Thread(target=train)).start()
    thread.join()
    assert steps(run) == [1]


@pytest.mark.parametrize(
    "options",
    [
        {"every_steps": 0},
        {"every_steps": 2.5},
        {"every_seconds": "60"},
        {"every_seconds": float("nan")},
        {"signals": "SIGKILL"},
        {"signals": ["USR9"]},
        {"timeout": 0},
    ],
)
def test_bad_option_is_refused_by_name(run, options):
    with pytest.raises(jaxckpt.CheckpointError, match=next(iter(options))):
        jaxckpt.Checkpoint(run, **options)


def test_every_steps_needs_a_number_to_count(run):
    with pytest.raises(jaxckpt.CheckpointError, match=r"state\.step or state\.epoch"):
        jaxckpt.Checkpoint(run, every_steps=2).maybe_save()
