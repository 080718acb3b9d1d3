"""`save(wait=False)`."""

import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, python, save_steps, state_at, steps

import jaxckpt


@pytest.fixture
def gate(monkeypatch):
    """Holds every save back before it writes any data, until the event is set."""
    opened, real_mkdir = threading.Event(), os.mkdir

    def mkdir(*args, **kwargs):
        assert opened.wait(60)
        real_mkdir(*args, **kwargs)

    monkeypatch.setattr(os, "mkdir", mkdir)
    yield opened
    opened.set()


def test_arrays_may_be_donated_and_changed_right_after_the_call(run, backend, gate):
    def fresh():
        params = {"jax": jnp.arange(100_000.0), "numpy": np.arange(1000.0)}
        return jaxckpt.State(
            params, step=np.array(1), extras={"key": jax.random.key(0), "seen": [1]}
        )

    state, ckpt = fresh(), jaxckpt.Checkpoint(run, backend=backend)
    ckpt.save(state, wait=False)
    jax.jit(jnp.negative, donate_argnums=0)(state.params["jax"]).block_until_ready()
    jax.jit(lambda key: jax.random.fold_in(key, 1), donate_argnums=0)(state.extras["key"])
    state.params.pop("jax").delete()
    state.params["numpy"][:] = -1
    state.step += 1
    state.extras["seen"].append(2)
    assert not run.exists()
    gate.set()
    ckpt.wait()
    assert_same(jaxckpt.Checkpoint(run).restore(), fresh())


def test_jax_array_that_shares_numpy_memory_is_captured_at_the_call(run, backend, gate):
    raw = np.zeros(2**20 + 64, np.uint8)
    buffer = raw[-raw.ctypes.data % 64 :][: 2**20].view(np.float32)
    # On the CPU, JAX takes memory that is aligned to 64 bytes without copying it.
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    shared = jax.device_put(buffer)
    arrays = [shared, jax.device_put(buffer, rows), jnp.from_dlpack(buffer), jnp.asarray(buffer)]
    arrays += [shared.addressable_data(0), jax.device_put(shared, jax.devices()[0])]
    same = jax.jit(lambda x: x, donate_argnums=0)
    arrays = jax.block_until_ready([*arrays, *(same(jax.device_put(buffer)) for _ in range(2))])
    ckpt = jaxckpt.Checkpoint(run, backend=backend)
    ckpt.save(jaxckpt.State(arrays), wait=False)
    buffer += 1
    gate.set()
    assert arrays[0][0] == 1
    assert [float(array.max()) for array in ckpt.restore().params] == [0] * 8


@pytest.mark.slow
def test_ctrl_c_at_any_line_leaves_the_process_able_to_save_and_to_exit(run):
    code = """
        import faulthandler, itertools, os, threading, jaxckpt, numpy as np
        faulthandler.dump_traceback_later(200, exit=True)
        files = tuple(f"{os.path.dirname(jaxckpt.__file__)}/{name}.py" for name in (
            "_run/background", "_checkpoint/saver", "_checkpoint/checkpoint",
            "_checkpoint/writing", "_storage/commit", "_storage/drafts",
        ))

        def interrupt(frame, event, _):
            name = frame.f_code.co_name
            is_thread = frame.f_code.co_filename == threading.__file__ and name == "start"
            if not is_thread and frame.f_code.co_filename not in files:
                return None
            # No signal is delivered between the end of a `with` body and the release of its lock.
            if event == "line" and not (name == "join" and "lock" in line(frame)):
                if next(lines) == moment:
                    raise KeyboardInterrupt
            return interrupt

        def line(frame):
            import linecache
            return linecache.getline(frame.f_code.co_filename, frame.f_lineno)

        ckpt, steps = jaxckpt.Checkpoint(sys.argv[1], keep=jaxckpt.Keep(last=1)), itertools.count()
        for wait in (False, True):
            for moment in itertools.count():
                lines = itertools.count()
                sys.settrace(interrupt)
                try:
                    ckpt.save(jaxckpt.State(np.ones(3), step=next(steps)), wait=wait)
                    ckpt.wait()
                    break
                except KeyboardInterrupt:
                    pass
                finally:
                    sys.settrace(None)
                ckpt.save(jaxckpt.State(np.ones(3), step=(step := next(steps))), wait=False)
                assert jaxckpt.load(ckpt.path)["step"] == step
            assert moment > 50, moment
        jaxckpt.verify(ckpt.path)
    """
    python(code, run)
    assert len(os.listdir(run)) == 1


def test_ctrl_c_as_orbaxs_thread_starts_leaves_no_half_written_save(run, monkeypatch):
    ckpt, real_start, started = save_steps(run, [1], backend="orbax"), threading.Thread.start, []

    def start(thread):
        monkeypatch.undo()
        real_start(thread)
        started.append(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises(KeyboardInterrupt):
        ckpt.save(state_at(2))
    started[0].join(60)
    assert len(os.listdir(run)) == 1


def test_readers_in_the_same_process_see_a_save_in_flight(run, backend, gate):
    jaxckpt.Checkpoint(run, backend=backend).save(state_at(1), wait=False)
    threading.Timer(0.2, gate.set).start()
    assert jaxckpt.load(run)["step"] == 1


def test_saves_commit_in_order_and_leaving_the_context_waits(run, backend):
    with jaxckpt.Checkpoint(run, backend=backend) as ckpt:
        for step in range(6):
            ckpt.save(state_at(step), wait=False)
    assert sorted(name[:13] for name in os.listdir(run)) == [f"step_0000000{n}" for n in (3, 4, 5)]


@pytest.mark.parametrize("call", ["save", "restore", "wait", "restore_or_save", "__exit__"])
def test_failure_is_raised_once_by_the_next_call(run, backend, call):
    run.touch()
    ckpt = jaxckpt.Checkpoint(run / "inside", backend=backend)
    ckpt.save(state_at(1), wait=False)
    with pytest.raises(OSError, match=str(run)):
        getattr(ckpt, call)()
    run.unlink()
    ckpt.save()
    assert steps(run / "inside") == [1]


SCRIPT = """
    import atexit, jaxckpt, numpy as np
    atexit.register(print, "own hook ran")
    def save():
        state = jaxckpt.State([np.full(100_000, n) for n in range(50)], step=1)
        jaxckpt.Checkpoint(sys.argv[1], backend=sys.argv[2]).save(state, wait=False)
"""


@pytest.mark.parametrize(
    ("ending", "status"), [("pass", 0), ("sys.exit(3)", 3), ("raise RuntimeError", 1)]
)
def test_script_that_ends_right_after_the_call_still_has_its_save(run, backend, ending, status):
    python(f"{SCRIPT}    save(); {ending}", run, backend, status=status)
    assert_same(jaxckpt.load(run)["params"], [np.full(100_000, n) for n in range(50)])


def test_save_from_an_exit_hook_is_finished(run):
    python(f"{SCRIPT}    atexit.register(save)", run, "pickle")
    assert steps(run) == [1]


def test_failure_at_exit_is_loud_and_fails_the_process(run, backend):
    run.touch()
    result = python(f"{SCRIPT}    save()", run / "inside", backend, status=1)
    assert f"THE LAST SAVE TO {run / 'inside'} FAILED" in result.stderr
    assert result.stdout == "own hook ran\n"


def test_failed_save_does_not_use_up_the_protection_of_an_earlier_run(run, monkeypatch):
    save_steps(run, [9], keep=jaxckpt.Keep(last=1))
    ckpt = jaxckpt.Checkpoint(run)

    def fail(*args):
        raise OSError(5, "Input/output error", args[0])

    with pytest.warns(UserWarning, match="was not restored"):
        with monkeypatch.context() as patch, pytest.raises(OSError, match=r"manifest\.json"):
            patch.setattr(os, "replace", fail)
            ckpt.save(state_at(0), wait=False)
            ckpt.wait()
        ckpt.save()
    assert steps(run) == [9, 0]
