"""`jaxckpt export` and `jaxckpt ls` on predictions."""

import csv
import json
import os

import jax.numpy as jnp
import numpy as np
import polars
import pyarrow.parquet as pq
import pytest
from helpers import DATA, files_in, flip, save_steps, state_at

import jaxckpt


def write(run, columns, name="eval_test", **options):
    with jaxckpt.PredictionWriter(run, name, **options) as writer:
        writer.append(columns)


def csv_rows(file):
    with open(file, newline="", encoding="utf-8") as stream:
        return list(csv.reader(stream))


def test_parquet_export_holds_every_row(cli, run, tmp_path):
    logits, target = np.arange(1_200_000, dtype="f").reshape(1200, 1000), tmp_path / "a/b.parquet"
    write(run, {"logits": logits, "site": ["=a", None] * 600, "tokens": [[1, 2], []] * 600})
    assert "Wrote 1,200 rows of eval_test" in cli("export", run, target)
    table = pq.read_table(target)
    np.testing.assert_array_equal(table["logits"].combine_chunks().to_numpy_ndarray(), logits)
    assert polars.read_parquet(target, columns=["site", "tokens"]).rows()[-2:] == [
        ("=a", [1, 2]),
        (None, []),
    ]


def test_every_kind_of_column_exports(cli, tmp_path):
    source = DATA / "format-1" / "predictions"
    for name in ("out.csv", "OUT.PARQUET"):
        assert cli("export", source, tmp_path / name, "--json")["rows"] == 2
    header, _, last = csv_rows(tmp_path / "out.csv")
    table = pq.read_table(tmp_path / "OUT.PARQUET")
    assert header == table.column_names == jaxckpt.PredictionReader(source, "eval").columns
    expected = np.arange(12, 24).reshape(3, 4).tolist()
    assert json.loads(last[header.index("bfloat16")]) == expected


def test_csv_export_keeps_values_whole_and_makes_no_formula(cli, run, tmp_path):
    formulas = ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", " =1"]
    texts = [*formulas, 'é,"b"\n=c', None]
    wide = np.random.default_rng(0).standard_normal((9, 1001)).astype("f")
    numbers = {"loss": jnp.full(9, -0.1), "id": np.full(9, -(2**62) - 1), "wide": wide}
    write(run, {"=name": texts, "words": [[text] for text in texts], **numbers})
    cli("export", run, tmp_path / "out.csv")
    header, *rows = csv_rows(tmp_path / "out.csv")
    names, words, losses, ids, cells = zip(*rows, strict=True)
    assert header == ["'=name", "words", "loss", "id", "wide"]
    assert list(names) == [*(f"'{text}" for text in formulas), texts[-2], ""]
    assert [json.loads(cell) for cell in words] == [[text] for text in texts]
    assert (set(losses), set(ids)) == ({"-0.1"}, {str(-(2**62) - 1)})
    np.testing.assert_array_equal(np.float32([json.loads(cell) for cell in cells]), wide)


def test_export_chooses_the_name_the_step_and_the_columns(cli, run, tmp_path):
    ckpt, target = jaxckpt.Checkpoint(run, keep=jaxckpt.Keep(best=1, metric="loss")), tmp_path / "t"
    for step in (1, 2, 3):
        ckpt.save(state_at(step), metrics={"loss": abs(step - 2)})
        write(ckpt, {"x": [step], "y": [0]}, "val")
    write(run, {"x": [0]})
    jaxckpt.PickleWriter(run, "old").write({"x": np.array([9])})
    assert "eval_test, val. Choose with --name" in cli("export", run, f"{target}.csv", status=2)
    choices = {"val": 3, "val --step=1": 1, "val --step=best": 2, "val --step=latest": 3, "old": 9}
    for words, expected in choices.items():
        cli("export", run, target, "--format=csv", "--fields=x", "--name", *words.split())
        assert csv_rows(target) == [["x"], [str(expected)]]
    assert "no column 'z'" in cli(
        "export", run, f"{target}.csv", "--name=val", "--fields=z", status=1
    )


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_export_of_damaged_predictions_leaves_the_earlier_file(cli, run, tmp_path, name):
    write(run, {"x": np.arange(1000)})
    flip(max(files_in(run), key=os.path.getsize), 4000)
    (tmp_path / name).write_text("earlier")
    assert "fails its checksum" in cli("export", run, tmp_path / name, status=1)
    assert [file.read_text() for file in tmp_path.iterdir() if file.is_file()] == ["earlier"]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        *((name, 2, "misleading") for name in ("out.npz", "out.pkl", "out.PT", "out.json")),
        ("out.csv --format=orbax", 2, "misleading"),
        ("out.csv --format=safetensors", 2, "misleading"),
        ("out.safetensors --format=pickle", 2, "misleading"),
        ("out.csv", 1, "has no table"),
        ("out.csv --cast=float16", 2, "applies to weights"),
        ("out --name=eval_test", 2, "must end in .parquet or .csv"),
    ],
)
def test_export_writes_nothing_under_a_misleading_name(cli, run, tmp_path, words, status, message):
    save_steps(run, [1])
    name, *flags = words.split()
    assert message in cli("export", run, tmp_path / name, *flags, status=status)
    assert not (tmp_path / name).exists()


def test_ls_lists_predictions_with_or_without_saves(cli, run):
    write(run, {"x": np.arange(1200)}, step=2)
    write(run, {"x": [0]}, "ood/val\x1b")
    header, _, *lines = cli("ls", run).splitlines()
    assert header.split() == ["predictions", "step", "rows", "saved"]
    assert [line.split()[:-2] for line in lines] == [
        ["eval_test", "2", "1,200"],
        ["ood/val\\x1b", "1"],
    ]
    save_steps(run, [1, 2])
    saves, tables = cli("ls", run).split("\n\n")
    assert (saves.split()[-1], tables) == ("latest", cli("ls", run, "--predictions"))
    assert [save["predictions"] for save in cli("ls", run, "--json")] == [[], ["eval_test"]]
    assert [table["rows"] for table in cli("ls", run, "--predictions", "--json")] == [1200, 1]
