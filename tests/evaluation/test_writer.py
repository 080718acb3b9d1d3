"""A writer commits only what can be read, keeps what it acknowledged, and knows its weights."""

import contextlib
import itertools
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pyarrow as pa
import pytest
from flax import nnx
from helpers import DATA, flip
from test_predictions import assert_holds, batch, write

import jaxckpt
from jaxckpt import PredictionReader, PredictionWriter


@contextlib.contextmanager
def interrupted(*arguments, **options):
    """Yields a writer that is flushed, and then stops without a commit."""
    with pytest.raises(KeyboardInterrupt), PredictionWriter(*arguments, **options) as writer:
        yield writer
        writer.flush()
        raise KeyboardInterrupt


def test_threads_append_and_flush_without_losing_a_row(run):
    def feed(start):
        writer.append(batch(range(start, start + 300), 500))
        if start % 1000 == 0:
            writer.flush()

    with PredictionWriter(run, "eval") as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(feed, range(0, 6000, 250)))
    reader = PredictionReader(run, "eval")
    assert_holds(reader[np.argsort(reader["ids"])], batch(range(6050), 500))


@pytest.mark.parametrize("order", ["aAbB", "abAB", "abBA", "baAB", "bBaA", "aBaA"])
def test_of_two_writers_each_close_leaves_its_own_rows(run, order):
    """A small letter appends and flushes. A capital letter appends and closes."""
    writers = {name: PredictionWriter(run, "eval") for name in "ab"}
    for index, letter in enumerate(order):
        name = letter.lower()
        writers[name].append({"by": [name]})
        if letter == name:
            writers[name].flush()
            continue
        writers[name].close()
        expected = [name] * order[: index + 1].lower().count(name)
        assert PredictionReader(run, "eval")["by"].tolist() == expected
    assert len(os.listdir(run / "eval.predictions")) == 1


def test_flush_after_another_writers_commit_can_be_resumed(run):
    with interrupted(run, "eval") as slow:
        slow.append(batch([0]))
        slow.flush()
        write(run, batch([9]))
        slow.append(batch([1]))
    assert_holds(write(run, batch([2]), resume=True), batch(range(3)))


UNSETTLED = {
    "floats": ([[], []], [[0.5], []], "float64"),
    "float32 boxes": ([np.array([])], [np.ones((2, 4), "f"), np.array([])], "float32"),
    "words": ([[]], [["a", None]], "object"),
    "text": ([None, None], ["a", None], "object"),
    "bytes": ([None], [b"a"], "object"),
}


@pytest.mark.parametrize("between", ["nothing", "flush", "resume"])
@pytest.mark.parametrize("kind", UNSETTLED)
def test_empty_sequences_and_none_fix_no_dtype(run, kind, between):
    first, second, dtype = UNSETTLED[kind]
    writer = PredictionWriter(run, "eval")
    for values in (first, second, first):
        writer.append({"x": values, "ids": writer.rows + np.arange(len(values))})
        if between != "nothing":
            writer.flush()
        if between == "resume":
            writer = PredictionWriter(run, "eval", resume=True)
    writer.close()
    reader = PredictionReader(run, "eval")
    found, expected = reader["x"][:], first + second + first
    assert [np.asarray(row).tolist() for row in found] == [np.asarray(r).tolist() for r in expected]
    assert {getattr(row, "dtype", found.dtype).name for row in found} == {dtype}
    (folder,) = (run / "eval.predictions").iterdir()
    tables = [pa.ipc.open_file(file).read_all() for file in sorted(folder.glob("*.arrow"))]
    assert pa.concat_tables(tables)["ids"].to_pylist() == list(range(len(expected)))


def test_rows_in_the_open_file_survive_the_settling_of_a_dtype(run):
    first, second = batch(range(6000), 100), batch([6000], 100)
    reader = write(run, first | {"x": [[]] * 6000}, second | {"x": [[0.5]]})
    np.testing.assert_array_equal(reader["logits"], batch(range(6001), 100)["logits"])
    assert [row.tolist() for row in reader["x"][-2:]] == [[], [0.5]]


@pytest.mark.parametrize("empty", [np.zeros((0, 3)), np.zeros(0, int), [], np.array([], str)])
def test_batch_without_rows_fixes_nothing_and_fits_anywhere(run, empty):
    with PredictionWriter(run, "eval") as writer:
        writer.append({"logits": np.ones((1, 7)), "ids": ["padding"]}, mask=[False])
        for ids in ([0], [1, 2]):
            writer.append({"logits": empty, "ids": []})
            writer.flush()
            writer.append(batch(ids))
    assert_holds(PredictionReader(run, "eval"), batch(range(3)))


def test_missing_text_from_pandas_is_none(run):
    batches = [pandas.Series(["a", None], dtype=dtype) for dtype in ("string", "category", object)]
    reader = write(run, *({"site": values} for values in [*batches, [np.nan], [""]]))
    assert reader["site"].tolist() == ["a", None] * 3 + [None, ""]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"x": [None]}, {"x": [1.5]}, "only text may be None"),
        ({"x": [1.5]}, {"x": [None]}, "only text may be None"),
        ({"x": [[]]}, {"x": [1.5]}, "a sequence for each row"),
        ({"x": [["a"]]}, {"x": [None]}, "a sequence for each row"),
        ({"x": [[1]]}, {"x": [[0.5]]}, "wanted int64"),
        ({"ids": ["a"]}, {"ids": ["b", None]}, "not NaN or None"),
        ({"x": [1]}, {"x": [1], "\ud800": [1]}, "surrogates"),
    ],
)
def test_what_could_not_be_read_back_is_refused_and_the_writer_goes_on(run, first, second, message):
    with PredictionWriter(run, "eval") as writer:
        writer.append(first)
        with pytest.raises(jaxckpt.MismatchError, match=message):
            writer.append(second)
    assert len(PredictionReader(run, "eval").to_arrow()) == 1


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("masked", [1, 50])
def test_huge_values_do_not_widen_the_tolerance_of_the_others(run, dtype, masked):
    def row(*values, huge=-1e9):
        return {"ids": [1], "logits": np.array([[*values, *[huge] * masked]], dtype)}

    with PredictionWriter(run, "eval") as writer:
        writer.append(row(9, 0))
        writer.append(row(9.0001, 1e-5, huge=-1.00001e9))
        for other in (row(8, 0), row(9, 0.1), row(9, 0, huge=-np.inf)):
            with pytest.raises(jaxckpt.MismatchError, match="logits"):
                writer.append(other)


@pytest.mark.parametrize("mask", [np.tri(2, 3, -1, bool), jnp.ones((2, 3)), [[True], []]])
@pytest.mark.parametrize("returns_dict", [False, True])
def test_predict_stores_a_mask_of_positions(run, mask, returns_dict):
    def model(inputs):
        return {"log_probs": np.zeros((2, 3)), **inputs} if returns_dict else np.zeros((2, 3, 5))

    jaxckpt.predict(model, [{"mask": mask}], PredictionWriter(run, "eval"))
    stored = PredictionReader(run, "eval")["mask"]
    assert [row.tolist() for row in stored] == [np.asarray(row).tolist() for row in mask]


def test_skipping_rows_seen_repeats_no_row_after_masked_ones(run):
    examples = np.arange(12)
    is_kept = ~np.isin(examples, [1, 4, 5, 6, 7, 11])
    for start in (0, 4, 8):
        with interrupted(run, "eval", resume=True) as writer:
            assert writer.rows_seen == start
            writer.append({"x": examples[start:][:4]}, mask=is_kept[start:][:4])
    with (
        PredictionWriter(run, "eval", resume=True) as writer,
        pytest.warns(UserWarning, match="mask had dropped 6 more.*skip writer.rows_seen"),
    ):
        assert writer.rows == 6
    assert PredictionReader(run, "eval")["x"].tolist() == examples[is_kept].tolist()


@pytest.mark.parametrize("harm", [os.remove, lambda file: flip(file, 70)])
def test_resume_reports_a_damaged_progress_record(run, harm):
    with interrupted(run, "eval") as writer:
        for row in range(3):
            writer.append(batch([row]))
            writer.flush()
    harm(next(run.rglob("progress-00001.json")))
    with pytest.raises(jaxckpt.CorruptError, match=r"progress-00001\.json"):
        PredictionWriter(run, "eval", resume=True)


def checkpoint(run, params, **fields):
    ckpt = jaxckpt.Checkpoint(run)
    ckpt.state = jaxckpt.State(params=params, **fields)
    return ckpt


def fingerprint(ckpt):
    with PredictionWriter(ckpt, "eval") as writer:
        writer.append(batch([0]))
    return PredictionReader(ckpt.path, "eval").fingerprint


@pytest.mark.parametrize(
    ("fields", "given", "step"),
    [({"step": jnp.array(7), "epoch": 2}, None, 7), ({"epoch": 2}, None, 2), ({"epoch": 2}, 9, 9)],
)
def test_checkpoint_gives_the_folder_and_the_step(run, fields, given, step):
    with PredictionWriter(checkpoint(run, jnp.ones(2), **fields), "eval", step=given) as writer:
        writer.append(batch([0]))
    (info,), reader = jaxckpt.list_predictions(run), PredictionReader(run, "eval")
    assert (info.step, reader.metadata, reader.fingerprint) == (step, {}, info.fingerprint)
    assert len(info.fingerprint) == 16
    assert write(run, batch([0])).fingerprint is None


def test_fingerprint_follows_the_values_and_not_how_they_are_held(run):
    w, b = np.arange(8, dtype="f").reshape(4, 2), np.zeros(2, "f")
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "x"), jax.P("x"))
    same = [{"w": w, "b": b}, {"b": jnp.array(b), "w": jax.device_put(w, rows)}]
    same.append({"w": np.asfortranarray(w), "b": b})
    assert len({fingerprint(checkpoint(run, params)) for params in same}) == 1
    others = [w, w[::-1], w.reshape(2, 4), w.view("i4"), np.nextafter(w, 9), 1.5, 2.5]
    found = {fingerprint(checkpoint(run, {"w": other, "b": b})) for other in others}
    assert len(found | {fingerprint(checkpoint(run, {"x": w, "b": b}))}) == len(others) + 1


def test_restored_module_has_the_fingerprint_of_the_saved_one(run):
    saved, other = (checkpoint(run, nnx.Linear(2, 3, rngs=nnx.Rngs(seed))) for seed in (0, 1))
    saved.save()
    assert fingerprint(other) != fingerprint(saved)
    for restored in (other, jaxckpt.Checkpoint(run)):
        restored.restore()
        assert fingerprint(restored) == fingerprint(saved)


def test_resume_with_other_or_unknown_weights_is_refused_and_loses_nothing(run):
    first, second = (checkpoint(run, jnp.full(2, value), step=7) for value in (1, 2))
    for name, path in {"tied": first, "loose": run}.items():
        with interrupted(path, name, step=7) as writer:
            writer.append(batch([0]))
    for path, name, message in [
        (second, "tied", "other weights"),
        (run, "tied", "Pass the Checkpoint"),
        (first, "loose", "no fingerprint"),
    ]:
        with pytest.raises(jaxckpt.MismatchError, match=message):
            PredictionWriter(path, name, step=7, resume=True)
    assert PredictionWriter(first, "tied", resume=True).rows == 1
    with pytest.raises(jaxckpt.CheckpointError, match="no params"):
        PredictionWriter(jaxckpt.Checkpoint(run), "eval")


@pytest.mark.parametrize("steps", list(itertools.permutations([90, 100, -5])))
def test_default_is_the_table_without_a_step_or_else_the_highest_step(run, steps):
    for step in steps:
        write(run, batch([step]), step=step)
    assert PredictionReader(run, "eval").step == 100
    write(run, batch([0]))
    write(run, batch([200]), step=200)
    assert PredictionReader(run, "eval").step is None


@pytest.mark.parametrize("order", ["pt", "tp", "ptp", "tpt"])
def test_copy_of_a_run_chooses_between_pickle_and_table_as_the_run_does(run, tmp_path, order):
    for kind in order:
        if kind == "p":
            jaxckpt.PickleWriter(run, "eval").write({"by": ["p"]})
        else:
            write(run, {"by": ["t"]}, step=3)
    copy = shutil.copytree(run, tmp_path / "copy")
    for seconds in (1e9, 2e9):
        os.utime(copy / "eval.pkl", (seconds, seconds))
        assert PredictionReader(copy, "eval")["by"][0] == order[-1]
    assert PredictionReader(copy, "eval", step=3)["by"][0] == "t"
    assert len(os.listdir(copy / "eval.predictions")) == 1 + (order[-1] == "p")


@pytest.mark.parametrize("history", ["format 1", "added", "rewritten"])
def test_pickle_that_no_record_accounts_for_is_ignored_with_a_warning(run, history):
    if history == "rewritten":
        jaxckpt.PickleWriter(run, "eval").write({"by": ["o"]})
    if history == "format 1":
        shutil.copytree(DATA / "format-1" / "predictions", run)
    else:
        write(run, batch([0, 1]))
    (run / "eval.pkl").write_bytes(pickle.dumps({"by": ["p"]}, protocol=4))
    for cls in (PredictionReader, jaxckpt.PickleReader):
        with pytest.warns(UserWarning, match=r"eval\.pkl.*nothing records") as caught:
            assert "by" not in cls(run, "eval").read()
        assert len(caught) == 1
