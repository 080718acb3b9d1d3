"""`Checkpoint` and `State` in everyday use."""

import asyncio
import json
import logging
import pathlib
import shutil
import time

import jax
import jax.numpy as jnp
import ml_collections
import numpy as np
import pytest
from helpers import assert_same, contents, python, save_steps, state_at, steps

import jaxckpt


def test_restore_or_save_saves_first_and_restores_afterwards(run, backend):
    first = jaxckpt.Checkpoint(run, backend=backend)
    assert not run.exists()
    first.state = state_at(0)
    assert first.restore_or_save() is first.state
    assert first.restored is None
    first.save(state_at(5))

    second = jaxckpt.Checkpoint(run)
    second.state = state = state_at(0)
    assert second.restore_or_save() is state
    assert_same(state, state_at(5))
    assert (second.restored.step, second.restored.backend) == (5, backend)


@pytest.mark.parametrize(
    "path", ["rel/run", "~/run", pathlib.Path("p"), "my run [1] é*?", "a\\b%20#c", "x/../run/", "."]
)
def test_any_spelling_of_a_path_works(tmp_path, monkeypatch, backend, path):
    (tmp_path / "x").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    save_steps(path, [1, 2], backend=backend, keep=jaxckpt.Keep(last=1))
    assert_same(jaxckpt.Checkpoint(path).restore(), state_at(2))
    folder = pathlib.Path(path).expanduser().resolve()
    assert steps(folder) == [2]
    assert len(list(tmp_path.iterdir())) == 2


def test_changing_directory_does_not_move_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ckpt = jaxckpt.Checkpoint("run")
    monkeypatch.chdir(tmp_path.parent)
    ckpt.save(state_at(1))
    assert steps(tmp_path / "run") == [1]


def test_mistyped_path_is_not_found_and_not_created(run, backend):
    save_steps(run, [1], backend=backend)
    typo = run.with_name("rum")
    readers = (jaxckpt.load, jaxckpt.describe, jaxckpt.verify, jaxckpt.latest_run)
    for read in (*readers, lambda path: jaxckpt.Checkpoint(path).restore()):
        with pytest.raises(jaxckpt.NotFoundError, match=f"{typo} does not exist.*{run}"):
            read(typo)
    assert steps(typo) == []
    assert not typo.exists()


def test_one_run_may_mix_backends(run):
    save_steps(run, [1], backend="orbax")
    ckpt = save_steps(run, [2])
    assert [info.backend for info in ckpt.history()] == ["orbax", "pickle"]
    assert_same(ckpt.restore(1), state_at(1))
    with pytest.raises(jaxckpt.NotFoundError, match=r"no save 7\. It has 1, 2"):
        ckpt.restore(7)


@pytest.mark.parametrize(
    ("fields", "number"),
    [
        ({"step": jnp.int32(9), "epoch": 1.5}, 9),
        ({"epoch": -1}, -1),
        ({"step": 0, "epoch": 4}, 0),
        ({}, 0),
    ],
)
def test_save_is_numbered_by_step_else_epoch_else_zero(run, backend, fields, number):
    jaxckpt.Checkpoint(run, backend=backend).save(jaxckpt.State(**fields))
    assert steps(run) == [number]
    assert_same(jaxckpt.Checkpoint(run).restore(number), jaxckpt.State(**fields))


def test_history_has_metrics_and_config_as_they_were_at_the_save(run, backend):
    config = ml_collections.ConfigDict({"lr": 0.1, "net": {"sizes": (1, 2), "dtype": jnp.bfloat16}})
    ckpt, state, before = (
        jaxckpt.Checkpoint(run, backend=backend, config=config),
        state_at(3),
        time.time(),
    )
    state.epoch = np.int64(1)
    ckpt.save(
        state, metrics={"loss": jnp.bfloat16(0.5), "ppl": np.inf, "n": np.arange(2)}, wait=False
    )
    config.lr = 0.2
    (info,) = ckpt.history()
    assert (info.step, info.epoch, info.nbytes, info.backend) == (3, 1, 24 + 16 + 16 + 8, backend)
    assert info.metrics == {"loss": 0.5, "ppl": np.inf, "n": [0, 1]}
    assert info.config == {"lr": 0.1, "net": {"sizes": [1, 2], "dtype": "bfloat16"}}
    assert before <= info.time <= time.time()
    manifest = pathlib.Path(info.path, "manifest.json").read_text()
    assert json.loads(manifest, parse_constant=pytest.fail)["summary"]["version"] == 1


def test_only_reads_some_fields_and_save_will_not_drop_the_rest(run, backend):
    save_steps(run, [1], backend=backend)
    ckpt = jaxckpt.Checkpoint(run)
    assert_same(ckpt.restore(only=["params"]), jaxckpt.State(state_at(1).params, step=1))
    with pytest.raises(jaxckpt.CheckpointError, match="would drop extras, optimizer_state"):
        ckpt.save()
    ckpt.state.optimizer_state = ()
    ckpt.restore(only="extras")
    ckpt.save()
    assert jaxckpt.load(run)["extras"] == {"note": "save 1"}
    with pytest.raises(jaxckpt.CheckpointError, match="Did you mean 'params'"):
        ckpt.restore(only=["param"])


def test_only_leaves_the_files_of_other_fields_unread(run):
    pathlib.Path(save_steps(run, [1]).optimizer_state_file).unlink()
    assert_same(jaxckpt.Checkpoint(run).restore(only=["params"]).params, state_at(1).params)


def test_copy_of_one_save_can_be_resumed_from(run, backend, tmp_path):
    shutil.copytree(save_steps(run, [4], backend=backend).history()[0].path, tmp_path / "copy")
    ckpt = jaxckpt.Checkpoint(tmp_path / "copy", keep=jaxckpt.Keep(last=1))
    assert_same(ckpt.restore_or_save(), state_at(4))
    ckpt.save(state_at(5))
    assert steps(tmp_path / "copy") == [4, 5]


def test_state_is_a_pytree_and_refuses_a_misspelt_field():
    state = jaxckpt.Checkpoint.State(params=jnp.ones(2), extras={"a": 1})
    assert jax.tree.map(lambda x: x + 1, state).extras == {"a": 2}
    with pytest.raises(AttributeError, match="Did you mean 'optimizer_state'"):
        state.opt_state = 1


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda run: jaxckpt.Checkpoint(run, backend="orbx"), "Did you mean 'orbax'"),
        (lambda run: jaxckpt.Checkpoint(run, keep=3), "must be a Keep"),
        (lambda run: jaxckpt.Checkpoint(run, config="a"), "config must be"),
        (lambda run: jaxckpt.Checkpoint(None), "must be a str or a Path"),
        (lambda run: jaxckpt.Checkpoint("s4://bucket/run"), "fsspec does not know"),
        (lambda run: jaxckpt.Checkpoint(__file__).restore_or_save(), "is a file"),
        (lambda run: jaxckpt.Checkpoint(run).save({"w": 1}), "not a dict"),
        (lambda run: jaxckpt.Checkpoint(run).save(metrics=0.5), "metrics must be a dict"),
        (lambda run: jaxckpt.Checkpoint(run).save(jaxckpt.State(step=1.5)), "whole number"),
        (lambda run: jaxckpt.Checkpoint(run).save(jaxckpt.State(extras=[])), "extras must be"),
        (lambda run: jaxckpt.Checkpoint(run).restore("newest"), "or a number"),
    ],
)
def test_misuse_is_explained_and_writes_nothing(run, misuse, message):
    with pytest.raises(jaxckpt.CheckpointError, match=message):
        misuse(run)
    assert not run.exists()


def test_check_finite_names_the_leaves_and_keeps_the_good_save(run, backend):
    ckpt = save_steps(run, [1], backend=backend, check_finite=True, keep=jaxckpt.Keep(last=1))
    before = contents(run)
    params = {"a": jnp.array([1, jnp.nan], jnp.bfloat16), "b": np.ones(2), "c": np.inf}
    with pytest.raises(
        jaxckpt.CheckpointError, match=r"params/a  1 of 2 values\n  params/c  is inf"
    ):
        ckpt.save(jaxckpt.State(params, step=2), wait=False)
    assert contents(run) == before


def test_saving_the_very_same_arrays_twice_warns_at_the_callers_line(run, backend):
    ckpt = save_steps(run, [1], backend=backend)
    with pytest.warns(UserWarning, match=r"very same arrays.*ckpt.save\(state\)") as caught:
        ckpt.save()
    assert caught[0].filename == __file__
    ckpt.state.step = 2
    ckpt.save()


def test_save_logs_at_most_one_record(run, backend, caplog):
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.INFO, logger="absl")
    ckpt = save_steps(run, [1], backend=backend, keep=jaxckpt.Keep(last=1))
    caplog.clear()
    ckpt.save(state_at(2))
    assert [(record.name, record.levelname) for record in caplog.records] == [("jaxckpt", "INFO")]


@pytest.mark.parametrize("wait", [True, False])
def test_save_and_restore_work_inside_a_running_event_loop(run, backend, wait):
    async def cell():
        loop, ckpt = asyncio.get_running_loop(), jaxckpt.Checkpoint(run, backend=backend)
        ckpt.save(state_at(1), wait=wait)
        restored = jaxckpt.Checkpoint(run).restore()
        await asyncio.sleep(0)
        assert asyncio.get_event_loop() is loop
        return restored

    assert_same(asyncio.run(cell()), state_at(1))


def test_converter_and_the_rest_are_imported_on_first_use():
    code = """
        import jaxckpt
        print([name for name in sys.modules
               if name.startswith("jaxckpt.") and name[8] != "_"])
        assert {"from_torch", "training"} <= set(dir(jaxckpt)) and not hasattr(jaxckpt, "freeze")
        print(jaxckpt.training.freeze.__name__, jaxckpt.evaluation.plot_history.__name__)
        from jaxckpt import *
        assert all(globals()[name].__name__ == name for name in jaxckpt.__all__)
    """
    assert python(code).stdout == "[]\nfreeze plot_history\n"
