"""`only=`, `key=` and `--fields` read their part, and lose nothing of the rest."""

import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, opened
from nets import Tied, values

import jaxckpt
from jaxckpt import Checkpoint, CheckpointError, State
from jaxckpt._cli import main

MIB = 2**20


def params(value):
    layer = {"w": jnp.full(2, value), "b": jnp.full(1, value)}
    return {"encoder": [dict(layer), dict(layer)], "net/~/head": dict(layer)}


@pytest.fixture
def saved(run, backend):
    state = State(params(1), step=3, extras={"ema": params(2), "note": "saved"})
    Checkpoint(run, backend=backend).save(state)
    return run


def test_other_leaves_keep_the_templates_values(saved):
    like = params(0)
    like["net/~/head"]["w"] = jnp.zeros(7)
    ckpt = opened(saved, params=like, extras={"note": "own"})
    state = ckpt.restore(only=["params/encoder/1", "params/net/~/head/b", "extras/ema/encoder"])
    expected = {
        "encoder": [params(0)["encoder"][0], params(1)["encoder"][1]],
        "net/~/head": {"w": jnp.zeros(7), "b": jnp.full(1, 1)},
    }
    assert_same(state.params, expected)
    assert_same(state.extras, {"ema": {"encoder": params(2)["encoder"]}, "note": "own"})
    assert state.step == 3


def test_unknown_path_is_an_error_that_suggests_one(saved):
    with pytest.raises(
        CheckpointError, match=r"no 'params/encodr'\. Did you mean 'params/encoder'"
    ):
        opened(saved, params=params(0)).restore(only="params/encodr")
    with pytest.raises(jaxckpt.MismatchError, match="params/new  not saved"):
        opened(saved, params={"new": jnp.ones(1)}).restore(only="params/new")


def test_save_refuses_to_drop_unread_parts_until_restores_add_up_to_all(saved):
    ckpt = Checkpoint(saved)
    ckpt.restore(only=["params/encoder", "extras"])
    with pytest.raises(CheckpointError, match="would drop params/net/~/head"):
        ckpt.save()
    ckpt.restore(only="params/net")
    ckpt.save()
    assert_same(jaxckpt.load(saved)["params"], params(1))


def test_save_warns_if_unread_parts_get_the_templates_values(saved):
    ckpt = opened(saved, params=params(0))
    ckpt.restore(only=["params/encoder", "extras"]).step += 1
    with pytest.warns(UserWarning, match="did not read params/net/~/head"):
        ckpt.save()
    ckpt.state.step += 1
    ckpt.save()


def test_part_of_a_module_is_restored_in_place_with_what_it_is_tied_to(run, backend):
    Checkpoint(run, backend=backend).save(State(Tied(0)))
    model = Tied(1)
    model.first.bias[...] += 1
    assert opened(run, params=model).restore(only="params/second").params is model
    expected = values(Tied(1))
    expected["first"] = {"bias": jnp.ones(2), "kernel": Tied(0).first.kernel[...]}
    assert_same(values(model), expected)
    assert model.first.kernel is model.second.kernel


def bytes_read(function):
    counters = Path("/proc/self/io")
    if not counters.exists():
        pytest.skip("counting reads needs Linux")
    before = int(re.search(r"rchar: (\d+)", counters.read_text())[1])
    function()
    return int(re.search(r"rchar: (\d+)", counters.read_text())[1]) - before


READERS = {
    "only": lambda run, _: Checkpoint(run).restore(only="params/head"),
    "export": lambda run, out: main(["export", str(run), str(out), "--fields=params/head"]),
    "key": lambda run, _: jaxckpt.load_pretrained(run, {"w": np.zeros(4)}, key="params.head"),
    "skip": lambda run, _: jaxckpt.load_pretrained(run, {"head": {"w": np.zeros(4)}}, skip="body"),
}


@pytest.mark.parametrize("reader", READERS)
def test_partial_read_reads_little_more_than_its_part(run, backend, tmp_path, reader):
    large = np.ones(4 * MIB)
    state = State({"body": large, "head": {"w": np.ones(4)}}, optimizer_state=large)
    Checkpoint(run, backend=backend).save(state)
    READERS[reader](run, tmp_path / "after which all is imported")
    assert bytes_read(lambda: READERS[reader](run, tmp_path / "out")) < 5 * MIB
