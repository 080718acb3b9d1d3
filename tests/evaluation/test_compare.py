"""Comparing runs by step, over seeds and in pairs, from Python and from the command."""

import csv
import io
import json
import sys

import numpy as np
import pytest
from helpers import state_at

import jaxckpt
from jaxckpt._cli import main

RUNS = ["runs/a0", "runs/a1", "runs/b0", "runs/b1"]


def with_errors(errors):
    logits = np.where(np.arange(20) < errors, -2.0, 2.0) * np.resize([1, -1], 20)
    return {"logits": logits, "labels": [1, 0] * 10, "site": ["=n"] * 10 + ["s"] * 10}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Two rates with two seeds each. Step 100 is the best save, and is evaluated last."""
    root = tmp_path_factory.mktemp("sweep")
    for index, run in enumerate(RUNS):
        config = {"rate": 0.000125 * (1 + index // 2), "seed": index % 2}
        ckpt = jaxckpt.Checkpoint(root / run, config=config, keep=jaxckpt.Keep(None, 1, "loss"))
        for step in (100, 200):
            ckpt.save(state_at(step), metrics={"loss": step})
        for step in (200, 100):
            with jaxckpt.PredictionWriter(root / run, "eval_test", step=step) as writer:
                writer.append(with_errors(step // 100 + 2 * index))
    with jaxckpt.PredictionWriter(root / "early", "eval_test", step=100) as writer:
        writer.append(with_errors(0))
    (root / "runs" / "notes.txt").touch()
    return root


@pytest.fixture(autouse=True)
def in_sweep(sweep, monkeypatch):
    monkeypatch.chdir(sweep)


def test_steps_are_chosen_by_number_and_not_by_time():
    for step, chosen in [(None, 200), (100, 100), ("best", 100)]:
        frame = jaxckpt.compare("runs/*", step=step)
        assert (list(frame.index), set(frame["step"])) == (RUNS, {chosen})
        assert frame["accuracy"]["runs/a0"] == 1 - chosen / 2000
    frame = jaxckpt.compare(["r*/a0"], step="all")
    assert frame[["step", "accuracy"]].to_numpy().tolist() == [[100, 0.95], [200, 0.9]]


def test_unequal_steps_and_missing_results_give_warnings():
    with pytest.warns(UserWarning, match="runs/a0 at 200, early at 100"):
        jaxckpt.compare(["runs/a0", "early"])
    with pytest.warns(UserWarning, match="row of early is empty.*Its steps are 100"):
        frame = jaxckpt.compare(["early", "runs/a0"], step=200)
    assert frame.loc["early"].isna().all()
    assert frame["accuracy"]["runs/a0"] == 0.9


@pytest.mark.parametrize(
    "runs, options, message",
    [
        ("runs/*", {"name": "eval_tset"}, "Did you mean 'eval_test'"),
        ("runs/c*", {}, "No folder matches"),
        (["runs/a0", "runs/typo"], {}, "typo"),
        ("runs/*", {"step": "last"}, "step must be"),
        ("runs/*", {"over": "sead"}, "Did you mean 'seed'"),
        ("runs/*", {"over": "seed", "interval": 0.9}, "one of over and interval"),
    ],
)
def test_mistakes_are_refused(runs, options, message):
    with pytest.raises(jaxckpt.CheckpointError, match=message):
        jaxckpt.compare(runs, **options)


def test_runs_are_pooled_over_seeds():
    frame = jaxckpt.compare("runs/*", over="seed")
    assert frame[["step", "runs", "rate"]].to_numpy().tolist() == [
        [200, 2, 0.000125],
        [200, 2, 0.00025],
    ]
    assert frame["accuracy"].tolist() == pytest.approx([0.85, 0.65])
    assert frame["accuracy_std"].tolist() == pytest.approx([np.std([0.9, 0.8], ddof=1)] * 2)
    assert "seed" not in frame
    assert jaxckpt.compare("runs/*", over="seed", step="all")["step"].tolist() == [100, 200] * 2
    with pytest.warns(UserWarning, match="also differ in rate"):
        jaxckpt.compare(["runs/a0", "runs/b1"], over="seed")


def printed(capsys, *words):
    assert main(["eval", *words]) == 0
    return capsys.readouterr().out


def test_slices_and_intervals_reach_the_table_and_the_command(capsys):
    frame = jaxckpt.compare("runs/a1", step=100, by="site", interval=0.9)
    north = jaxckpt.evaluate(with_errors(3), by="site", interval=0.9)["by"]["site"]["=n"]
    assert frame["slice"].tolist() == ["all", "site==n", "site=s"]
    assert tuple(frame.iloc[1][["accuracy_low", "accuracy_high"]]) == north["intervals"]["accuracy"]
    words = ["runs/a1", "--step=100", "--by=site", "--interval=0.9"]
    assert json.loads(printed(capsys, *words, "--json")) == frame.reset_index().to_dict("records")
    assert "0.7 ({:.4g} to {:.4g})".format(*north["intervals"]["accuracy"]) in printed(
        capsys, *words
    )


def test_the_command_compares_two_runs_in_pairs(capsys):
    words = ["runs/b1", "runs/a0", "--paired", "--by=site"]
    result = json.loads(printed(capsys, *words, "--json"))
    assert (result["steps"], result["fixed"]) == ([200, 200], [2, 3, 4, 5, 6, 7])
    rows = list(csv.DictReader(io.StringIO(printed(capsys, *words, "--csv"))))
    assert [float(row["p_value"]) for row in rows] == pytest.approx([2 / 64, 2 / 64, 1])
    assert "metric: nll" in printed(capsys, *words, "--metric=nll")
    assert main(["eval", "runs/a0", "--paired"]) == 2


@pytest.mark.parametrize(
    "flags", [[], ["--by=site", "--interval=0.95"], ["--over=seed"], ["--paired", "--by=site"]]
)
def test_a_narrow_terminal_gets_every_number_whole(flags, capsys, monkeypatch):
    def numbers(text):
        return sorted(word for word in text.split() if "." in word)

    words = ["runs/a0", "runs/a1", *([] if "--paired" in flags else ["runs/b0"]), *flags]
    wide = printed(capsys, *words)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    narrow = printed(capsys, *words)
    assert max(map(len, narrow.splitlines())) <= 80
    assert numbers(narrow) == numbers(wide)
