"""The evaluation store: what goes in comes back, each example once, whatever interrupts it."""

import errno
import os
import shutil
import subprocess

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from helpers import DATA, contents, files_in, flip, python, python_command, save_steps
from hypothesis import given
from hypothesis import strategies as st

import jaxckpt
from jaxckpt import PredictionReader, PredictionWriter


def batch(ids, width=3):
    ids = np.asarray(ids)
    return {"logits": (ids[:, None] + np.arange(width) / 4).astype("f"), "ids": ids}


def write(run, *batches, name="eval", **options):
    with PredictionWriter(run, name, **options) as writer:
        for columns in batches:
            writer.append(columns)
    return PredictionReader(run, name, step=options.get("step"))


def assert_holds(reader, expected):
    found = reader.read()
    assert list(found) == reader.columns == list(expected)
    for name, values in expected.items():
        assert found[name].dtype == values.dtype
        np.testing.assert_array_equal(found[name], values)


def every_kind():
    numbers = np.arange(24).reshape(2, 3, 4)
    dtypes = ["?", "u1", "i8", "f2", "f4", "f8", "c8", "M8[s]", "bfloat16", "float8_e4m3fn", "int4"]
    return {
        **{dtype: numbers.astype(getattr(ml_dtypes, dtype, dtype)) for dtype in dtypes},
        "scalar": np.array([np.nan, -0.0], ml_dtypes.bfloat16),
        "turned": numbers.T.reshape(2, 12)[:, ::-1],
        "text": np.array(["é<b>\0", ""], object),
        "bytes": np.array([b"\xff\0", b""], object),
    }


SEQUENCES = {"tokens": [[1, 2, 3], []], "boxes": [np.ones((0, 4), "f"), np.ones((2, 4), "f")]}


def assert_is_the_sample(reader):
    found = reader.read()
    for name, values in every_kind().items():
        assert (found[name].dtype, found[name].shape) == (values.dtype, values.shape)
        same = (lambda x: x.tolist()) if values.dtype == object else (lambda x: x.tobytes())
        assert same(found[name]) == same(values)
    assert [row.tolist() for row in found["tokens"]] == SEQUENCES["tokens"]
    assert [(row.shape, row.dtype) for row in found["boxes"]] == [((0, 4), "f"), ((2, 4), "f")]
    assert reader.metadata == {"split": "test", "limit": float("inf")}


def write_sample(run):
    metadata = {"split": "test", "limit": float("inf")}
    return write(run, every_kind() | SEQUENCES, step=7, metadata=metadata)


def test_every_kind_of_column_comes_back(run):
    assert_is_the_sample(write_sample(run))


def test_lists_of_numbers_take_one_dtype(run):
    found = write(run, {"scores": [[1, 2], [0.5]]}, {"scores": [[3]]})["scores"][:]
    assert [(row.tolist(), row.dtype) for row in found] == [([1, 2], "d"), ([0.5], "d"), ([3], "d")]


def test_list_of_64_bit_hashes_is_not_rounded(run):
    hashes = [2**63 + 1, 2**63 + 2, 5]
    assert write(run, {"ids": hashes}, {"ids": [6]})["ids"][:].tolist() == [*hashes, 6]
    with pytest.raises(jaxckpt.MismatchError, match="ids"):
        write(run, {"ids": [2**63 + 1, -1]})


@pytest.mark.parametrize("version", ["format-1", "format-2"])
def test_predictions_of_every_format_version_open(version):
    assert_is_the_sample(PredictionReader(DATA / version / "predictions", "eval", step=7))
    jaxckpt.verify(DATA / version / "predictions")


def test_pyarrow_and_polars_open_the_files_without_jaxckpt(run):
    logits = jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3)
    write(run, {"logits": logits, "names": ["a", "b"], **SEQUENCES})
    code = """
        import glob, polars, pyarrow
        (file,) = glob.glob(sys.argv[1] + "/eval.predictions/*/*.arrow")
        table = pyarrow.ipc.open_file(file).read_all()
        logits = table["logits"].combine_chunks().to_numpy_ndarray()
        print(logits.tolist(), table["names"].to_pylist())
        print(polars.read_ipc(file)["logits"].to_list(), polars.read_ipc(file)["tokens"].to_list())
    """
    assert python(code, run, without=["jaxckpt", "ml_dtypes"]).stdout.splitlines() == [
        "[[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]] ['a', 'b']",
        "[[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]] [[1, 2, 3], []]",
    ]


def test_mask_drops_padding_and_the_caller_may_reuse_its_arrays(run):
    columns = batch([0, 1, 2])
    with PredictionWriter(run, "eval") as writer:
        writer.append(columns)
        columns["ids"][:], columns["logits"][:] = (
            batch([3, 0, 0])["ids"],
            batch([3, 9, 9])["logits"],
        )
        writer.append(columns, mask=jnp.array([1, 0, 0]))
        writer.append(columns, mask=[False] * 3)
    assert_holds(PredictionReader(run, "eval"), batch(range(4)))


def test_padded_rows_are_stored_once_across_many_record_batches(run):
    batches = (batch(np.arange(at, at + 1024) % 25_000, 100) for at in range(0, 25_600, 1024))
    reader = write(run, *batches, expected_rows=25_000)
    assert_holds(reader, batch(range(25_000), 100))
    column, whole = reader["logits"], batch(range(25_000), 100)["logits"]
    for index in np.s_[
        -1, 9000:19000, ::-7001, 5:5, [24_999, 3, 3], whole[:, 0] > 2e4, (..., 1), (9, 2)
    ]:
        np.testing.assert_array_equal(column[index], whole[index], strict=True)
    assert [len(part["ids"]) for part in reader.batches(12_000)] == [12_000, 12_000, 1000]
    assert (column.shape, column.dtype) == (whole.shape, whole.dtype)


@given(
    st.lists(
        st.one_of(st.lists(st.integers(0, 30), max_size=6), st.sampled_from("fr")), max_size=12
    )
)
def test_any_appends_flushes_and_resumes_keep_each_id_once_in_order(tmp_path_factory, actions):
    run, flushed, seen = tmp_path_factory.mktemp("run"), {}, {}
    writer = PredictionWriter(run, "eval")
    for action in actions:
        if action == "f":
            writer.flush()
            flushed = dict(seen)
        elif action == "r":
            writer, seen = PredictionWriter(run, "eval", resume=True), dict(flushed)
        else:
            writer.append(
                {"ids": [f"n{n}" for n in action] or np.array([], str), "n": np.array(action, int)}
            )
            seen |= dict.fromkeys(action)
        assert writer.rows == len(seen)
    writer.close()
    assert PredictionReader(run, "eval").read().get("n", np.empty(0)).tolist() == list(seen)


@pytest.mark.parametrize("between", [[], [range(100, 9000)]], ids=["in memory", "on disk"])
def test_repeated_id_may_differ_by_rounding_only(run, between):
    with PredictionWriter(run, "eval") as writer:
        for ids in [range(4), *between]:
            writer.append(batch(ids, 100))
        rows, again = writer.rows, batch([2, 3, 50], 100)
        with pytest.raises(jaxckpt.MismatchError, match=r"logits +for the ids 3\n"):
            writer.append({**again, "logits": again["logits"] * np.float32([[1], [1.01], [1]])})
        assert writer.rows == rows
        writer.append({**again, "logits": again["logits"] * np.float32(1 + 1e-6)})
        with pytest.raises(jaxckpt.MismatchError, match="for the ids 60"):
            writer.append({**batch([1, 2], 100), "ids": np.array([60, 60])})
    assert len(PredictionReader(run, "eval")) == rows + 1


@pytest.mark.parametrize(
    ("change", "mask", "message"),
    [
        (
            {"logits": np.ones((2, 4), "f")},
            None,
            r"logits +has rows of float32\[4\], wanted float32\[3\]",
        ),
        ({"logits": np.ones((2, 3))}, None, r"logits +has rows of float64"),
        ({"logits": np.ones((3, 3), "f")}, None, r"logits +has 3 rows\n +ids +has 2 rows"),
        ({"logits": np.float32(1)}, None, r"logits +must have a value for each row"),
        ({"ids": ["a", 1]}, None, r"ids +mixes str"),
        ({"ids": [None, 1]}, None, r"ids +has the dtype object"),
        ({"ids": ["\ud800", "b"]}, None, r"ids +'utf-8' codec"),
        ({"extra": [1, 2]}, None, r"extra +was not in the first batch"),
        ({"ids": ...}, None, r"ids +is missing"),
        ({}, [True], r"mask= +has 1 rows"),
        ({}, [0, 2], r"mask= +must be true or false"),
    ],
)
def test_batch_that_does_not_fit_is_refused_by_column_and_the_writer_goes_on(
    run, change, mask, message
):
    with PredictionWriter(run, "eval") as writer:
        writer.append(batch([0, 1]))
        with pytest.raises(jaxckpt.MismatchError, match=message):
            writer.append({k: v for k, v in (batch([2, 3]) | change).items() if v is not ...}, mask)
        writer.append(batch([2, 3]))
    assert_holds(PredictionReader(run, "eval"), batch(range(4)))


def test_too_few_rows_is_an_error_that_keeps_them(run):
    with pytest.raises(jaxckpt.MismatchError, match="9,984 rows, and 10,000 were expected"):
        write(run, batch(range(9984)), expected_rows=10_000, metadata={"seed": 1})
    with pytest.raises(jaxckpt.NotFoundError, match="never closed"):
        PredictionReader(run, "eval")
    with pytest.raises(jaxckpt.MismatchError, match=r"seed +was 1, is 2"):
        PredictionWriter(run, "eval", resume=True, metadata={"seed": 2})
    reader = write(run, batch(range(9980, 10_000)), resume=True, metadata={"seed": 1})
    assert_holds(reader, batch(range(10_000)))
    assert PredictionWriter(run, "eval", resume=True).rows == 0


def test_exception_leaves_the_earlier_result_and_no_litter(run):
    write(run, batch([7]))
    before = contents(run)
    with pytest.raises(KeyboardInterrupt), PredictionWriter(run, "eval") as writer:
        writer.append(batch(range(9000), 100))
        raise KeyboardInterrupt
    with pytest.raises(jaxckpt.CheckpointError, match="got no rows"):
        write(run)
    assert contents(run) == before


KILLED = """
    import jaxckpt, numpy as np
    writer = jaxckpt.PredictionWriter(sys.argv[1], "eval", resume=True)
    while True:
        ids = np.arange(writer.rows, writer.rows + 3000)
        writer.append({"logits": (ids[:, None] + np.arange(100) / 4).astype("f"), "ids": ids})
        if writer.rows % 9000 == 0:
            writer.flush()
            print(writer.rows, flush=True)
"""


def test_killed_writer_resumes_from_its_last_flush_and_is_not_disturbed_while_it_lives(run):
    earlier = write(run, batch([7]))
    for _ in range(3):
        with subprocess.Popen(python_command(KILLED, run), stdout=subprocess.PIPE) as child:
            acknowledged = int(child.stdout.readline())
            with pytest.raises(jaxckpt.CheckpointError, match=f"written by process {child.pid}"):
                PredictionWriter(run, "eval", resume=True)
            child.kill()
        assert_holds(PredictionReader(run, "eval"), batch([7]))
    with PredictionWriter(run, "eval", resume=True) as writer:
        assert writer.rows >= acknowledged
    assert_holds(PredictionReader(run, "eval"), batch(range(writer.rows), 100))
    assert len(list((run / "eval.predictions").iterdir())) == 1
    assert_holds(earlier, batch([7]))


def test_writer_that_has_been_taken_over_stops_and_does_no_harm(run):
    old = PredictionWriter(run, "eval")
    old.append(batch([0]))
    old.flush()
    new = PredictionWriter(run, "eval", resume=True)
    old.append(batch([5]))
    with pytest.raises(jaxckpt.CheckpointError, match="taken over"):
        old.close()
    new.append(batch([1]))
    new.close()
    assert_holds(PredictionReader(run, "eval"), batch([0, 1]))


def test_full_disk_stops_the_writer_and_keeps_what_was_flushed(run):
    code = """
        import jaxckpt, numpy as np, pytest, resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        writer = jaxckpt.PredictionWriter(sys.argv[1], "eval")
        writer.append({"x": np.ones((2, 1000))})
        writer.flush()
        with pytest.raises(OSError, match="part-00001"):
            writer.append({"x": np.ones((2000, 1000))})
        with pytest.raises(jaxckpt.CheckpointError, match="has stopped"):
            writer.close()
    """
    assert python(code, run).stderr == ""
    assert len(files_in(run)) == 3
    assert len(write(run, resume=True)) == 2


def test_no_damage_gives_a_wrong_value_and_verify_finds_it_all(run, tmp_path):
    write(tmp_path / "sound", batch(range(5)))
    for file in files_in(tmp_path / "sound"):
        for offset in [*range(0, file.stat().st_size, 23), "cut", "deleted"]:
            shutil.rmtree(run, ignore_errors=True)
            damaged = shutil.copytree(tmp_path / "sound", run) / file.relative_to(
                tmp_path / "sound"
            )
            harm = {"cut": lambda f: os.truncate(f, 100), "deleted": os.remove}.get(offset)
            harm(damaged) if harm else flip(damaged, offset)
            with pytest.raises(jaxckpt.CorruptError, match=file.name):
                jaxckpt.verify(run)
            try:
                assert_holds(PredictionReader(run, "eval"), batch(range(5)))
            except jaxckpt.CorruptError as error:
                assert file.name in str(error)


def test_steps_are_kept_apart_listed_and_spared_by_retention(run):
    for step in (20, 10, 20):
        write(
            run, batch([step, len(jaxckpt.list_predictions(run.parent))]), step=step, name="a/val"
        )
    save_steps(run, range(4), keep=jaxckpt.Keep(last=1))
    listed = jaxckpt.list_predictions(run)
    assert [(info.name, info.step, info.rows) for info in listed] == [
        ("a/val", 10, 2),
        ("a/val", 20, 2),
    ]
    assert PredictionReader(run, "a/val")["ids"][:].tolist() == [20, 2]
    assert jaxckpt.latest_run(run.parent) == str(run)
    with pytest.raises(jaxckpt.NotFoundError, match="Its steps are 10, 20"):
        PredictionReader(run, "a/val", step=3)
    with pytest.raises(jaxckpt.NotFoundError, match="Did you mean 'a/val'"):
        PredictionReader(run, "a/vall")
    with pytest.raises(jaxckpt.CheckpointError, match="holds predictions"):
        jaxckpt.load(listed[0].path)


def test_every_reader_takes_the_one_of_table_and_pickle_that_replaced_the_other(run):
    def labels():
        readers = (jaxckpt.PickleReader, PredictionReader)
        found = [reader(run, "eval_test").read()["labels"] for reader in readers]
        return {values.item() for values in (*found, jaxckpt.load_predictions(run)["test_labels"])}

    pickled = jaxckpt.PickleWriter(run, "eval_test")
    pickled.write(
        {"logits": jnp.ones((1, 2)), "labels": np.ones(1), "note": "old", "all": np.ones(5)}
    )
    assert labels() == {1}
    assert list(PredictionReader(run, "eval_test").metadata) == ["note", "all"]
    write(run, {"logits": np.ones((1, 2)), "labels": [0]}, name="eval_test")
    assert labels() == {0}
    os.utime(pickled.path, (2e9, 2e9))
    assert labels() == {0}
    pickled.write({"logits": jnp.ones((1, 2)), "labels": np.ones(1)})
    os.utime(pickled.path, (1e9, 1e9))
    assert labels() == {1}


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", "", "a\0", 3])
@pytest.mark.parametrize("cls", [PredictionWriter, PredictionReader])
def test_name_cannot_escape_the_run(run, cls, name):
    with pytest.raises(jaxckpt.CheckpointError, match="not the name of a file within"):
        cls(run, name)


def test_predict_caches_features_and_carries_labels_beside_bare_logits(run):
    batches = [
        {"x": np.full((2, 3), n, "f"), "labels": [n, n], "mask": [True, n == 0]} for n in (0, 1)
    ]
    jaxckpt.predict(
        lambda b: {"features": jnp.exp(b["x"])}, iter(batches), PredictionWriter(run, "f")
    )
    assert PredictionReader(run, "f")["features"].shape == (4, 3)
    with PredictionWriter(run, "eval") as writer:
        jaxckpt.predict(lambda b: b["x"], batches, writer)
        writer.append({"logits": batches[0]["x"], "labels": [5, 5]})
    frame = PredictionReader(run, "eval").to_pandas()
    assert frame["labels"].tolist() == [0, 0, 1, 5, 5]
    assert frame["logits"][2].tolist() == [1, 1, 1]


def test_resumed_predict_without_ids_does_not_store_its_first_rows_again(run):
    batches = [np.full((2, 3), n) for n in range(3)]
    with pytest.raises(jaxckpt.MismatchError):
        jaxckpt.predict(np.negative, batches[:2], PredictionWriter(run, "eval", expected_rows=6))
    with pytest.raises(jaxckpt.CheckpointError, match="start from the first example again"):
        jaxckpt.predict(np.negative, batches, PredictionWriter(run, "eval", resume=True))
    jaxckpt.predict(np.negative, batches[2:], PredictionWriter(run, "eval", resume=True))
    assert PredictionReader(run, "eval")["logits"][:, 0].tolist() == [0, 0, -1, -1, -2, -2]


def test_version_1_unfinished_predictions_resume(run):
    shutil.copytree(DATA / "format-1" / "unfinished", run)
    with jaxckpt.PredictionWriter(run, "eval", metadata={"step": 7}, resume=True) as writer:
        assert writer.rows == 2
        writer.append({"ids": [1, 2], "x": [1.5, 2.5]})
    assert jaxckpt.PredictionReader(run, "eval").read()["x"].tolist() == [0.5, 1.5, 2.5]


def test_version_2_unfinished_predictions_resume(run):
    shutil.copytree(DATA / "format-2" / "unfinished", run)
    ckpt = jaxckpt.Checkpoint(run)
    ckpt.state = jaxckpt.State(params={"w": np.arange(3, dtype="f")}, step=7)
    with PredictionWriter(ckpt, "eval", resume=True) as writer:
        assert (writer.rows_seen, writer.rows) == (3, 2)
        writer.append({"site": ["south"], "scores": [[0.5]]})
    found = PredictionReader(run, "eval", step=7).read()
    assert found["site"].tolist() == ["north", None, "south"]
    assert [row.tolist() for row in found["scores"]] == [[], [], [0.5]]


def test_writer_that_could_not_start_leaves_no_marker_while_its_error_is_kept(run, monkeypatch):
    def write():
        with jaxckpt.PredictionWriter(run, "eval") as writer:
            writer.append({"x": [1]})

    def fail(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    write()
    with monkeypatch.context() as patch, pytest.raises(OSError) as kept:
        patch.setattr(os, "fsync", fail)
        write()
    write()
    assert (kept.value.errno, list(run.rglob("*.unfinished-*"))) == (errno.EIO, [])
