"""What the analysis functions take, and what they do with input that is ambiguous or wrong."""

import copy
import pickle

import jax
import numpy as np
import pandas
import polars
import pyarrow.parquet
import pytest
from scipy import special

import jaxckpt

RNG = np.random.default_rng(0)
LOGITS, LABELS = RNG.standard_normal((60, 4)), RNG.integers(4, size=60)
TABLE = {"logits": LOGITS, "labels": LABELS, "site": np.resize(["north", None, "south"], 60)}


def stored(run, columns, **options):
    with jaxckpt.PredictionWriter(run, "eval", **options) as writer:
        writer.append(columns)
    return jaxckpt.PredictionReader(run, "eval")


def as_parquet(reader):
    pyarrow.parquet.write_table(reader.to_arrow(), "table.parquet", row_group_size=7)
    return "table.parquet"


def as_shuffled_frame(reader):
    frame = reader.to_pandas().astype({"site": "category", "labels": "Int64"})
    return frame.set_axis(np.arange(60)[::-1]).set_index("site", append=True)


@pytest.mark.parametrize(
    "form",
    [
        lambda reader: reader,
        lambda reader: reader[np.arange(60)],
        lambda reader: {name: reader[name] for name in reader},
        lambda reader: {name: values.tolist() for name, values in reader.read().items()},
        lambda reader: reader.read() | {"note": "text", "epoch": 3},
        lambda reader: reader.to_pandas(),
        lambda reader: dict(reader.to_pandas().astype({"site": "string"})),
        lambda reader: reader.to_arrow(),
        lambda reader: pyarrow.concat_tables([reader.to_arrow()[:9], reader.to_arrow()[9:]]),
        lambda reader: pyarrow.table({name: values.tolist() for name, values in TABLE.items()}),
        lambda reader: polars.DataFrame(reader).cast({"site": polars.Categorical}),
        as_shuffled_frame,
        as_parquet,
    ],
)
def test_every_kind_of_table_gives_the_same(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"by": "site", "interval": 0.9, "metrics": {"top": lambda b: b["logits"].max(1)}}
    result = jaxckpt.evaluate(form(stored("run", TABLE)), **options)
    np.testing.assert_equal(result, jaxckpt.evaluate(TABLE, **options))
    assert list(result["by"]["site"]) == ["north", "south", None]
    assert result["top"] == pytest.approx(LOGITS.max(1).mean())


def test_paths_that_are_no_parquet_file_are_named(tmp_path):
    (tmp_path / "table.csv").write_text("logits,labels\n1,0\n")
    for name, message in [("table.csv", "table.csv is not a valid Parquet"), ("", "is a folder")]:
        with pytest.raises(jaxckpt.CheckpointError, match=message):
            jaxckpt.evaluate(tmp_path / name)
    with pytest.raises(jaxckpt.NotFoundError, match="absent"):
        jaxckpt.evaluate(tmp_path / "absent.parquet")


def test_columns_can_have_other_names():
    table = {"out": special.softmax(LOGITS, 1), "y": LABELS, "logits": -LOGITS, "mask": LABELS}
    result = jaxckpt.evaluate(table, columns={"probabilities": "out", "labels": "y", "mask": None})
    assert result["nll"] == pytest.approx(jaxckpt.evaluate(TABLE)["nll"])


ANALYSES = [
    lambda table: jaxckpt.evaluate(table, by="site", interval=0.95),
    lambda table: jaxckpt.evaluate(table, metrics={"m": lambda batch: batch["logits"][:, 0]}),
    lambda table: jaxckpt.per_example(table),
    lambda table: jaxckpt.paired(table, table | {"logits": table["logits"] ** 3}, by="site"),
    lambda table: jaxckpt.conformal(table, table, trials=3),
    lambda table: jaxckpt.calibrate(table).threshold,
    lambda table: jaxckpt.fit_temperature(table | {"logits": table["logits"] + 2 * np.eye(4)[0]}),
]


@pytest.mark.parametrize("analysis", ANALYSES)
@pytest.mark.parametrize("how", ["mask", "label"])
def test_padding_counts_nowhere(analysis, how):
    clean = TABLE | {"ids": np.arange(60), "labels": LABELS * (LABELS > 2)}
    padded = {name: np.repeat(values, 2, axis=0) for name, values in clean.items()}
    padded["logits"][::2], padded["site"][::2] = np.nan, "padding"
    if how == "mask":
        padded["mask"], padded["labels"][::2] = np.arange(120) % 2, 99
    else:
        padded["labels"][::2] = -100
    np.testing.assert_equal(analysis(padded), analysis(clean))


@pytest.mark.parametrize("analysis", ANALYSES[:-1])
@pytest.mark.filterwarnings("ignore:.*look like probabilities")
def test_probabilities_under_the_name_logits_give_a_warning(analysis):
    with pytest.warns(UserWarning, match=r'columns=\{"probabilities": "logits"\}'):
        analysis(TABLE | {"logits": special.softmax(LOGITS, 1).astype(np.float16)})


def test_single_probabilities_and_unnamed_logits_give_a_warning():
    with pytest.warns(UserWarning, match="look like probabilities"):
        jaxckpt.evaluate({"logits": special.expit(LOGITS[:, 0]), "labels": LABELS > 1})
    with pytest.warns(UserWarning, match="read as logits"):
        result = jaxckpt.evaluate({"predictions": LOGITS, "labels": LABELS})
    assert result["nll"] == jaxckpt.evaluate(TABLE)["nll"]


def test_a_classifiers_attention_mask_is_not_used():
    with pytest.warns(UserWarning, match=r"mask of the shape \[9\].*not used"):
        assert jaxckpt.evaluate(TABLE | {"mask": np.zeros((60, 9), bool)})["rows"] == 60


SEQUENCES = {"logits": LOGITS.reshape(6, 10, 4), "labels": LABELS.reshape(6, 10)}


@pytest.mark.parametrize(
    "table, tasks",
    [
        (SEQUENCES, ["tokens", "segmentation"]),
        ({"predictions": LABELS, "labels": LABELS}, ["multiclass", "regression"]),
        (
            {"predictions": special.expit(LOGITS[:, 0]), "labels": LABELS > 1},
            ["binary", "regression"],
        ),
        ({"logits": LOGITS, "labels": np.eye(5)[LABELS + 1, :4]}, ["multilabel", "multiclass"]),
    ],
)
def test_a_table_that_fits_several_tasks_needs_one_named(table, tasks, run):
    with pytest.raises(jaxckpt.CheckpointError, match=" or ".join(f'task="{t}"' for t in tasks)):
        jaxckpt.evaluate(table)
    reader = stored(run, table, metadata={"task": tasks[0]})
    np.testing.assert_equal(jaxckpt.evaluate(reader), jaxckpt.evaluate(table, task=tasks[0]))


@pytest.mark.parametrize(
    "table, options, message",
    [
        ([1, 2], {}, "not a list"),
        (TABLE, {"task": "multi_class"}, "Did you mean 'multiclass'"),
        (TABLE, {"task": "binary"}, "4 classes"),
        (TABLE, {"task": "regression"}, "of one shape"),
        (TABLE, {"task": "tokens"}, "do not fit the task tokens"),
        (TABLE, {"columns": {"label": "site"}}, "Did you mean 'labels'"),
        (TABLE, {"columns": {"labels": "y"}}, "no column 'y'"),
        (TABLE, {"by": "sites"}, "Did you mean 'site'"),
        (TABLE, {"by": "logits"}, "one value in each"),
        (TABLE, {"interval": 95}, "such as 0.95"),
        (TABLE, {"cluster": "site"}, "Pass interval"),
        (TABLE, {"cluster": "site", "interval": 0.9}, "no value in 'site' in row 1"),
        (TABLE, {"temperature": 0}, "positive"),
        (TABLE, {"metrics": {"nll": len}}, "already has 'nll'"),
        (TABLE, {"metrics": {"m": lambda batch: batch["logits"].mean()}}, "one number for each"),
        (TABLE | {"mask": np.full(60, 0.5)}, {}, "neither true nor false in 60 rows"),
        (TABLE | {"mask": np.zeros(60)}, {}, "no rows that count"),
        ({"probabilities": LOGITS, "labels": LABELS}, {}, "not between 0 and 1"),
        ({"log_probs": LOGITS, "labels": LABELS}, {}, '"logits": "log_probs"'),
        ({"log_probs": [[-1.0], [0.5, -1.0]]}, {}, "above 0 in 1 row: 1"),
        ({"log_probs": [[-1.0]]}, {"temperature": 2}, "cannot be applied"),
        ({"predictions": [0.5, np.nan], "labels": [2.0, 3.0]}, {}, "NaN or infinite in 1 row: 1"),
        ({"logits": np.ones((2, 3, 5, 6)), "labels": np.ones((2, 5, 6))}, {}, "on the first axis"),
        (SEQUENCES | {"mask": np.ones((6, 9))}, {"task": "tokens"}, "mask of the shape"),
        (
            {"logits": [np.ones((2, 3)), np.ones((3, 3))], "labels": [[0, 1], [0, 1, 2, 0]]},
            {},
            r"\[3\] positions in row 1, but labels for \[4\]",
        ),
    ],
)
def test_bad_input_is_refused_with_its_cause(table, options, message):
    with pytest.raises(jaxckpt.CheckpointError, match=message):
        jaxckpt.evaluate(table, **options)


def test_the_input_is_not_changed():
    def greedy(batch):
        batch["logits"] -= batch["logits"].max(1, keepdims=True)
        return batch["logits"].min(1)

    table = copy.deepcopy(TABLE)
    jaxckpt.evaluate(table, temperature=2, metrics={"spread": greedy})
    jaxckpt.conformal(table, table)
    np.testing.assert_equal(table, TABLE)


def test_results_print_as_tables_and_keep_text_as_text():
    table = TABLE | {"site": np.resize(["<b>", "\x1b[2J"], 60), "ids": np.arange(60)}
    result = jaxckpt.evaluate(table, by="site", interval=0.95)
    low, high = result["intervals"]["accuracy"]
    words = ["accuracy", f"{result['accuracy']:.5g}", f"{low:.4g}", "to", f"{high:.4g}"]
    assert words in [line.split() for line in str(result).splitlines()]
    for shown in (result, jaxckpt.paired(table, table, by="site")):
        assert "\x1b" not in str(shown)
        assert max(map(len, str(shown).splitlines())) <= 80
        assert ">&lt;b&gt;</td>" in shown._repr_html_()
    assert "and 50 more rows" in str(jaxckpt.per_example(table))
    assert len(pandas.DataFrame(jaxckpt.per_example(table))) == 60


def test_results_can_be_stored_like_any_dict(run):
    result = jaxckpt.evaluate(TABLE, interval=0.95)
    assert type(pickle.loads(pickle.dumps(result))) is dict
    assert jax.tree.map(lambda value: 2 * value, result)["rows"] == 120
    jaxckpt.save(run / "result", result)
    np.testing.assert_equal(jaxckpt.load(run / "result"), result)
    ckpt = jaxckpt.Checkpoint(run / "run")
    ckpt.save(jaxckpt.State(params={}, step=1), metrics=jaxckpt.evaluate({"log_probs": [-2.0]}))
    assert ckpt.history()[0].metrics["nll"] == 2
