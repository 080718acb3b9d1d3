"""What people keep beside the weights."""

import collections
import random

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import DATA, assert_same, opened
from jax.experimental import sparse

import jaxckpt
from jaxckpt import Checkpoint, MismatchError, State


@pytest.mark.parametrize(
    ("like", "saved"),
    [
        ([], [0.5, 0.25]),
        ([1.0, 2.0, 3.0], [jnp.float32(1)]),
        ([{"loss": 1.0}], []),
        ({"train": [], "best": None}, {"train": [(1, 0.5)], "best": 0.5}),
        ({"best": 0.5}, {"best": None}),
        ({}, {"loss": [0.5]}),
        ({10: 0.5, 20: 0.25}, {10: 0.5}),
        (collections.defaultdict(list, old=[1]), collections.defaultdict(list, loss=[0.5])),
    ],
)
def test_record_comes_back_as_it_was_saved_whatever_its_length(run, like, saved):
    Checkpoint(run).save(State(extras={"record": saved}))
    assert_same(opened(run, extras={"record": like}).restore().extras["record"], saved)
    jaxckpt.save(run.parent / "tree", [saved])
    assert_same(jaxckpt.load(run.parent / "tree", [like]), [saved])


def test_only_extras_take_arrays_for_the_items_of_a_record(run):
    gates = [jnp.ones(())] * 2
    Checkpoint(run).save(State(extras={"gates": gates, "frames": [np.ones(2)]}))
    like = {"gates": gates * 2, "frames": []}
    assert_same(opened(run, extras=like).restore().extras, {"gates": gates, "frames": [np.ones(2)]})
    for saved, template in ((gates, gates * 2), ({"mean": np.ones(2)}, {})):
        jaxckpt.save(run.parent / "tree", saved)
        with pytest.raises(MismatchError):
            jaxckpt.load(run.parent / "tree", template)


def test_part_of_a_record_leaves_its_other_values_alone(run):
    Checkpoint(run).save(State(extras={"losses": [1.0, 2.0, 3.0]}))
    state = opened(run, extras={"losses": [0.0, 0.0]}).restore(only="extras/losses/0")
    assert state.extras["losses"] == [1.0, 0.0]


@pytest.mark.parametrize("field", ["params", "extras"])
def test_list_of_layers_of_another_length_is_still_a_mismatch(run, field):
    Checkpoint(run).save(State(**{field: {"layers": [np.ones(2)] * 3}}))
    with pytest.raises(MismatchError, match="layers/2"):
        opened(run, **{field: {"layers": [np.ones(2)] * 2}}).restore()


def test_python_random_state_is_its_own_template(run):
    used, fresh = random.Random(0), random.Random(0).getstate()
    used.gauss(0, 1)
    for saved, like in ((used.getstate(), fresh), (fresh, used.getstate())):
        jaxckpt.save(run, saved)
        assert jaxckpt.load(run, like) == saved


LONG = {
    "ints": list(range(300)),
    "floats": tuple(n / 7 for n in range(300)),
    "mixed": [1, 2**70, 0.5, float("inf"), True, None, "é", b"\xff", 1j] * 30,
    "records": [{"step": n, "loss": np.float32(n), "top": jnp.int8(n % 5)} for n in range(150)],
    "by step": {n: jnp.asarray(n / 2) for n in range(150)},
    "scalars": [jnp.bfloat16(n) for n in range(150)],
}


def test_long_records_come_back_exactly_and_are_one_array_each_to_orbax(run, backend):
    ckpt = Checkpoint(run, backend=backend)
    ckpt.save(State(np.ones(2), extras=LONG))
    assert_same(Checkpoint(run).restore().extras, LONG)
    assert_same(Checkpoint(run).restore(only="extras/scalars").extras, {"scalars": LONG["scalars"]})
    if backend == "orbax":
        stock = ocp.StandardCheckpointer().restore(ckpt.history()[0].path)["extras"]
        assert all(isinstance(value, np.ndarray) for value in stock.values())
        assert stock["ints"].tolist() == LONG["ints"] and stock["by step"][3] == 1.5


def test_long_list_that_orbax_holds_number_by_number_still_opens():
    state = Checkpoint(DATA / "format-1/long-list").restore()
    assert (state.params.tolist(), state.extras["order"]) == ([1, 1], list(range(101)))


def test_object_array_of_names_comes_back_as_one(run, backend):
    names = np.array([["cat", "dög\0"], ["", None]], object)
    Checkpoint(run, backend=backend).save(State(extras={"names": names}))
    for like in (None, np.full((2, 2), "?", object)):
        restored = opened(run, extras={"names": like}).restore().extras["names"]
        assert (restored.dtype, restored.tolist()) == (object, names.tolist())
    with pytest.raises(MismatchError, match=r"shape \[2, 2\], wanted \[4\]"):
        opened(run, extras={"names": names.reshape(4)}).restore()


@pytest.mark.parametrize("kind", [sparse.BCOO, sparse.BCSR])
def test_sparse_array_of_another_shape_is_a_mismatch(run, backend, kind):
    dense = jnp.zeros((3, 5)).at[(0, 1, 2), (0, 3, 4)].set(2)
    jaxckpt.save(run, kind.fromdense(dense), backend=backend)
    assert_same(jaxckpt.load(run, kind.fromdense(jnp.eye(3, 5))).todense(), dense)
    with pytest.raises(MismatchError, match=r"shape \[3, 5\], wanted \[3, 3\]"):
        jaxckpt.load(run, kind.fromdense(jnp.eye(3)))


def test_sparse_array_is_not_taken_for_sorted_because_its_template_is(run):
    jaxckpt.save(run, sparse.BCOO((jnp.ones(3), jnp.array([[2], [0], [2]])), shape=(3,)))
    loaded = jaxckpt.load(run, sparse.BCOO.fromdense(jnp.ones(3)))
    assert not loaded.indices_sorted and not loaded.unique_indices


def test_check_finite_allows_infinity_in_records_but_not_in_weights(run):
    ckpt, infinite = Checkpoint(run, check_finite=True), jnp.full(2, jnp.inf)
    ckpt.save(State(jnp.ones(2), None, infinite[0], extras={"best": np.inf, "top": infinite}))
    assert jaxckpt.load(run)["extras"]["best"] == np.inf
    for fields in ({"optimizer_state": infinite}, {"extras": {"ema": infinite * 0}}):
        with pytest.raises(jaxckpt.CheckpointError, match="2 of 2 values"):
            ckpt.save(State(step=1, **fields))


def test_errors_stay_short_however_large_the_tree(run):
    def tree(leaf):
        return {f"layer{n}": leaf for n in range(2000)}

    jaxckpt.save(run, tree(np.ones(2)))
    failures = [
        lambda: jaxckpt.load(run, tree(np.ones(3))),
        lambda: jaxckpt.save(run, tree(len)),
        lambda: jaxckpt.load_pretrained(run, tree(np.ones(3))),
        lambda: jaxckpt.training.average([run], like=tree(np.ones(3))),
        lambda: Checkpoint(run.parent / "nan", check_finite=True).save(State(tree(np.nan))),
    ]
    for fail in failures:
        with pytest.raises(jaxckpt.CheckpointError, match=r"and 1,9\d\d more") as error:
            fail()
        assert len(str(error.value).splitlines()) < 40
