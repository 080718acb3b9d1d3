"""A reader and its columns act as the table and the arrays that they hold."""

import contextlib
import io
import json
import operator
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import polars
import pyarrow as pa
import pytest
from test_predictions import SEQUENCES, every_kind, write, write_sample

import jaxckpt

ARRAYS = {
    "logits": np.random.default_rng(0).standard_normal((12, 3, 2)).astype("f"),
    "labels": np.arange(12) % 3 + 1,
    "flag": np.arange(12) % 5 == 0,
    "site": np.array(["north", None, "south"] * 4, object),
}


@pytest.fixture(scope="module", params=["table", "pickle"])
def reader(request, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    if request.param == "pickle":
        jaxckpt.PickleWriter(run, "eval").write(ARRAYS | {"site": list(ARRAYS["site"])})
    else:
        with jaxckpt.PredictionWriter(run, "eval") as writer:
            for start in range(0, 12, 5):
                writer.append({name: values[start : start + 5] for name, values in ARRAYS.items()})
                writer.flush()
    return jaxckpt.PredictionReader(run, "eval")


def assert_equal(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def test_operators_give_what_the_array_gives(reader):
    names = "eq ne lt le gt ge add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor"
    column, array = reader["labels"], ARRAYS["labels"]
    for function in [*(getattr(operator, name) for name in names.split()), divmod]:
        for other in (2, np.int64(2), array[::-1], array[::-1].tolist()):
            assert_equal(function(column, other), function(array, other))
            assert_equal(function(other, column), function(other, array))
        assert_equal(function(column, column), function(array, array))
    for function in (operator.neg, operator.pos, operator.invert, abs):
        assert_equal(function(column), function(array))


USES = [
    lambda t: t["logits"].argmax(1),
    lambda t: t["logits"].astype("d").T,
    lambda t: t["logits"] @ np.ones(2),
    lambda t: (t["labels"].mean(), np.mean(t["labels"]), sum(t["labels"]), max(t["labels"])),
    lambda t: (t["logits"].ndim, t["logits"].size, t["logits"].nbytes, *np.shape(t["logits"])),
    lambda t: (3 in t["labels"], 9 in t["labels"], None in t["site"]),
    lambda t: t["site"] == "north",
    lambda t: t["labels"] == "north",
    lambda t: np.exp(t["logits"]),
    lambda t: np.sort(t["labels"]),
    lambda t: np.concatenate([t["labels"], t["labels"]]),
    lambda t: np.where(t["flag"], t["labels"], 0),
    lambda t: np.arange(12)[t["flag"]],
    lambda t: np.eye(4)[t["labels"]],
    lambda t: t["logits"][t["flag"]],
    lambda t: t["logits"][t["labels"]],
    lambda t: t["logits"][np.arange(12), t["labels"] - 1],
    lambda t: t["logits"][t["logits"] > 0],
    lambda t: jnp.asarray(t["logits"]),
    lambda t: jnp.argmax(t["logits"], 1),
    lambda t: jnp.ones(12) + t["labels"],
    lambda t: t["labels"] == jnp.ones(12),
    lambda t: jax.nn.softmax(t["logits"]),
    lambda t: jax.jit(jnp.negative)(t["logits"]),
    lambda t: jax.vmap(jnp.sum)(t["logits"]),
    lambda t: pandas.Series(t["labels"]),
    lambda t: pandas.Series(range(12)) == t["labels"],
    lambda t: pandas.DataFrame({"a": t["labels"], "b": t["flag"]}).query("b")["a"],
    lambda t: pandas.DataFrame({"a": range(12)}).assign(b=t["labels"]),
]


@pytest.mark.parametrize("use", USES, ids=range(len(USES)))
def test_numpy_jax_and_pandas_take_a_column_for_its_array(reader, use):
    assert_equal(np.asarray(use(reader)), np.asarray(use(ARRAYS)))


NEED_A_REAL_ARRAY = [
    lambda t: jnp.arange(4)[t["labels"]],
    lambda t: jnp.arange(12)[t["flag"]],
    lambda t: pandas.Series(range(12))[t["flag"]],
    lambda t: pandas.DataFrame({"a": range(12)})[t["flag"]],
    lambda t: pandas.DataFrame({"a": range(12)}).groupby(t["labels"]).sum(),
]


@pytest.mark.parametrize("use", NEED_A_REAL_ARRAY, ids=range(len(NEED_A_REAL_ARRAY)))
def test_where_a_library_insists_on_a_real_array_a_column_gives_no_wrong_answer(reader, use):
    with contextlib.suppress(ValueError, TypeError, LookupError):
        assert_equal(np.asarray(use(reader)), np.asarray(use(ARRAYS)))


def test_any_index_gives_what_the_array_gives(reader):
    indices = np.s_[3, -1, np.int8(2), True, None, ..., (), [], ::-5, [[1, 2], [2, 0]], [-1, 0, 0]]
    indices += np.s_[(0, slice(None), [1, 0]), (slice(2, 9), 1), (..., 0), jnp.array([4, 1])]
    for index in indices:
        assert_equal(reader["logits"][index], ARRAYS["logits"][index])
    for index in (12, -13, [12], [True], 0.5, "a"):
        with pytest.raises(IndexError):
            reader["logits"][index]


def test_a_column_never_seems_to_change_and_has_no_single_truth(reader):
    with pytest.raises(AttributeError, match="read-only"):
        reader["labels"].sort()
    with pytest.raises(ValueError, match="ambiguous"):
        bool(reader["flag"])
    column = reader["labels"]
    column += 1
    assert_equal(column - 1, reader["labels"][:])


SELECTIONS = np.s_[2:11, ::-2, 4:4, [7, -1, 7, 0], [], ARRAYS["flag"], jnp.array([3, 8])]


def test_selected_rows_are_a_reader_of_those_rows(reader):
    for index in SELECTIONS:
        chosen = reader[index]
        expected = {name: values[index] for name, values in ARRAYS.items()}
        assert (len(chosen), chosen.columns) == (len(expected["site"]), list(ARRAYS))
        for name, values in expected.items():
            assert_equal(chosen.read()[name], values)
            assert_equal(chosen[1:][::-1][name][:], values[1:][::-1])
        assert chosen.to_arrow()["site"].to_pylist() == expected["site"].tolist()
        assert sum(len(batch["site"]) for batch in chosen.batches(2)) == len(chosen)
    assert len(reader[reader["flag"]][[0, 0]]) == 2
    assert len(reader) == 12


@pytest.mark.parametrize(
    ("index", "message"),
    [([True], "mask has 1 values"), ([12], "no row 12"), (3, "a slice"), ([0.5], "float64")],
)
def test_selection_of_no_valid_rows_is_refused(reader, index, message):
    with pytest.raises(jaxckpt.CheckpointError, match=message):
        reader[index]


def test_threads_read_one_reader_at_once(reader):
    starts = [*range(10)] * 20
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda start: reader[start : start + 3].read(), starts))
    for start, part in zip(starts, parts, strict=True):
        for name, values in ARRAYS.items():
            assert_equal(part[name], values[start : start + 3])


def test_dataframe_of_a_reader_is_that_of_to_pandas(run):
    columns = {"top-5": np.float32([0.5, 2]), "class": ["a", "b"], "logits": np.eye(2)}
    reader = write(run, columns | SEQUENCES)
    frame = pandas.DataFrame(reader)
    pandas.testing.assert_frame_equal(frame, reader.to_pandas())
    assert frame["class"].tolist() == ["a", "b"]
    assert list(reader) == list(frame) == [*columns, *SEQUENCES]


def test_csv_of_a_dataframe_has_every_value_exactly(run):
    wide = np.random.default_rng(0).standard_normal((2, 2, 600)).astype("f")
    wide[0, 0, :3] = np.nan, np.inf, -np.inf
    reader = write(run, {"wide": wide, "ragged": [np.arange(1500), []], "words": [["a'"], []]})
    for frame in (reader.to_pandas(), pandas.DataFrame(reader)):
        cells = pandas.read_csv(io.StringIO(frame.to_csv()), index_col=0).map(json.loads)
        assert_equal(np.float32(cells["wide"].tolist()), wide)
        assert cells["ragged"].tolist() == [list(range(1500)), []]
        assert cells["words"].tolist() == [["a'"], []]


def test_what_comes_from_a_cell_is_a_plain_array(reader):
    cells = reader.to_pandas()["logits"]
    assert {type(np.stack(cells)), type(cells[0] + 1)} == {np.ndarray}
    assert type(cells[0].sum()) is np.float32
    assert b"jaxckpt" not in pickle.dumps(cells)


def test_printing_sends_no_control_characters(run):
    name = "score\x1b[2J\x9b\r"
    reader = write(run, {name: [1.0]}, name="e\x1b[31m", metadata={name: name})
    assert f"{reader}{reader[name]}{reader!r}{jaxckpt.list_predictions(run)}".isprintable()


def test_arrow_and_polars_get_the_values_of_every_kind_of_column(run):
    reader = write_sample(run)
    table = reader.to_arrow()
    assert pa.table(reader).schema == table.schema
    for name in ("?", "u1", "i8", "f2", "f8", "bfloat16", "float8_e4m3fn", "int4"):
        expected = every_kind()[name].astype("d").reshape(2, -1).tolist()
        assert table[name].combine_chunks().storage.to_pylist() == expected
    frame = polars.DataFrame(reader)
    assert frame.columns == table.column_names == reader.columns
    assert frame["text"].to_list() == every_kind()["text"].tolist()
    assert frame["tokens"].to_list() == SEQUENCES["tokens"]
    assert frame["f4"].to_list()[1] == list(range(12, 24))
    assert reader[:0].to_arrow(["tokens", "f4"]).schema.names == ["tokens", "f4"]


def test_arrow_gets_times_as_times(run):
    days = np.array(["2026-01-02", "NaT"], "M8[D]")
    table = write(run, {"day": days, "at": days.astype("M8[ms]")}).to_arrow()
    assert table.to_pydict() == {"day": days.tolist(), "at": days.astype("M8[ms]").tolist()}
