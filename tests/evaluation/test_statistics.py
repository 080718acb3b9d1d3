"""Slices, intervals, paired tests, calibration and temperature."""

import json

import intervals as simulation
import numpy as np
import pytest
from helpers import DATA
from scipy import optimize, special, stats
from sklearn import metrics

import jaxckpt
from jaxckpt.evaluation._metrics import batches
from jaxckpt.evaluation._metrics.ranking import Ranking


def two_models(task, rows=300, clustered=False):
    return simulation.examples(task, rows, clustered, np.random.default_rng(0))


def take(table, rows):
    return {name: values[rows] for name, values in table.items()}


def scalars(result):
    return {name: value for name, value in result.items() if isinstance(value, int | float)}


@pytest.mark.parametrize("task", simulation.TASKS)
def test_a_slice_is_evaluated_as_if_alone(task, monkeypatch):
    monkeypatch.setattr(batches, "_VALUES_PER_BATCH", 2048)
    table = two_models(task, clustered=True)[0]
    table |= {"size": np.resize([0.5, np.nan, 2.0], 300), "site": np.repeat(["b", "a"], 150)}
    options = {"task": task, "interval": 0.9, "cluster": "cluster"}
    options["metrics"] = {"number": lambda batch: batch["cluster"]}
    result = jaxckpt.evaluate(table, by=["site", "size"], **options)
    assert [list(slices) for slices in result["by"].values()] == [["a", "b"], [0.5, 2.0, None]]
    assert scalars(result) == pytest.approx(scalars(jaxckpt.evaluate(table, **options)))
    for found, rows in [
        (result["by"]["site"]["a"], table["site"] == "a"),
        (result["by"]["size"][None], np.isnan(table["size"])),
    ]:
        alone = jaxckpt.evaluate(take(table, rows), **options)
        assert scalars(found) == pytest.approx(scalars(alone))
        for name, bounds in alone["intervals"].items():
            assert found["intervals"][name] == pytest.approx(bounds, abs=1e-6)


def test_intervals_are_the_classical_ones_where_those_exist():
    table = two_models("multiclass", 2000)[0]
    first = table["logits"][:, 0]
    result = jaxckpt.evaluate(table, interval=0.9, metrics={"first": lambda b: b["logits"][:, 0]})
    wilson = stats.binomtest(round(2000 * result["accuracy"]), 2000).proportion_ci(0.9, "wilson")
    assert result["intervals"]["accuracy"] == pytest.approx(tuple(wilson), abs=2e-5)
    t_interval = stats.ttest_1samp(first, 0).confidence_interval(0.9)
    assert result["intervals"]["first"] == pytest.approx(tuple(t_interval))


def test_a_perfect_score_has_an_interval_and_one_row_has_none():
    table = {"logits": [3.0, -3.0] * 20, "labels": [1, 0] * 20, "site": [0] + [1] * 39}
    result = jaxckpt.evaluate(table, interval=0.95, by="site")
    for name, lowest in [("accuracy", 0.9), ("recall", 0.82), ("auroc", 0.82)]:
        assert result["intervals"][name] == pytest.approx((lowest, 1), abs=0.011)
    assert np.isnan(list(result["by"]["site"][0]["intervals"].values())).all()


@pytest.mark.parametrize("task", simulation.TASKS)
def test_copies_of_a_row_in_its_cluster_narrow_no_interval(task):
    table, options = two_models(task, 80)[0], {"task": task, "interval": 0.95}
    once = jaxckpt.evaluate(table, **options)["intervals"]
    copies = take(table, np.tile(np.arange(80), 4))
    for name, bounds in jaxckpt.evaluate(copies, cluster="cluster", **options)["intervals"].items():
        assert np.ptp(bounds) == pytest.approx(np.ptp(once[name]), rel=0.15)


def test_intervals_are_seeded():
    table = two_models("regression", 3000)[0]
    found = [jaxckpt.evaluate(table, interval=0.95, seed=seed)["intervals"] for seed in (0, 0, 1)]
    assert found[0] == found[1] != found[2]


def test_the_change_without_each_row_is_exact_for_ranking_metrics():
    rng = np.random.default_rng(0)
    labels = rng.random(25) < 0.4
    scores = (rng.standard_normal(25) + labels).round()
    ranking = Ranking(scores, labels)
    for (value, changes), metric in [
        (ranking.auroc(), metrics.roc_auc_score),
        (ranking.average_precision(), metrics.average_precision_score),
    ]:
        without = [metric(np.delete(labels, row), np.delete(scores, row)) for row in range(25)]
        assert value - changes == pytest.approx(without)


@pytest.mark.slow
@pytest.mark.parametrize(
    "task, clustered", [("multiclass", True), ("regression", False), ("tokens", True)]
)
def test_intervals_cover_and_paired_tests_reject_as_often_as_they_say(task, clustered):
    truth = simulation.true_values(task, 400_000)
    shares = simulation.coverage(task, 400, clustered, truth, trials=1000)
    assert {name: share for name, share in shares.items() if not 0.93 <= share <= 0.97} == {}
    assert 0.03 <= simulation.rejections(task, 400, clustered, None, trials=600) <= 0.07


def test_paired_accuracy_is_mcnemars_test_on_the_joined_rows():
    old, new = (table | {"ids": np.arange(300) + 1000} for table in two_models("multiclass"))
    was, now = (table["logits"].argmax(1) == table["labels"] for table in (old, new))
    shuffled = take(new | {"site": np.arange(300) % 2}, np.random.default_rng(0).permutation(300))
    shuffled["labels"] = np.eye(8, dtype=np.float32)[shuffled["labels"]]
    result = jaxckpt.paired(old, shuffled, by="site")
    for found, rows in [
        (result, np.ones(300, bool)),
        (result["by"]["site"][1], old["ids"] % 2 > 0),
    ]:
        fixed, broken = (old["ids"][rows & changed].tolist() for changed in (now > was, now < was))
        assert (found["fixed"].tolist(), found["broken"].tolist()) == (fixed, broken)
        assert found["difference"] == pytest.approx(now[rows].mean() - was[rows].mean())
        exact = stats.binomtest(len(fixed), len(fixed) + len(broken))
        assert found["p_value"] == pytest.approx(exact.pvalue)
        assert found["interval"][0] < found["difference"] < found["interval"][1]


def test_a_paired_mean_is_the_paired_t_test():
    old, new = two_models("regression")
    losses = [(table["predictions"] - table["labels"]) ** 2 for table in (old, new)]
    result, expected = jaxckpt.paired(old, new), stats.ttest_rel(losses[1], losses[0])
    assert (result["metric"], result["p_value"]) == ("mse", pytest.approx(expected.pvalue))
    assert result["interval"] == pytest.approx(tuple(expected.confidence_interval()))
    assert result["broken"][0] == np.argmax(losses[1] - losses[0])


@pytest.mark.parametrize("task", simulation.TASKS)
def test_every_metric_can_be_paired_in_any_row_order(task):
    old, new = (table | {"ids": np.arange(300)} for table in two_models(task, clustered=True))
    backwards = take(new, slice(None, None, -1))
    before, after = (jaxckpt.evaluate(table, task=task, interval=0.9) for table in (old, new))
    for name in before["intervals"]:
        options = {"task": task, "metric": name, "cluster": "cluster"}
        result, other = (jaxckpt.paired(old, table, **options) for table in (new, backwards))
        assert (result["first"], result["second"]) == pytest.approx((before[name], after[name]))
        assert other["interval"] == pytest.approx(result["interval"])
        assert other["fixed"].tolist() == result["fixed"].tolist()
        same = jaxckpt.paired(new, backwards, **options)
        assert (same["p_value"], len(same["fixed"])) == (1, 0)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda t: take(t, slice(1, None)), "first predictions have 1 example .* ids 0"),
        (lambda t: t | {"ids": t["ids"] // 2}, "second predictions have some ids more than once"),
        (lambda t: t | {"mask": t["ids"] != 7}, "the ids 7"),
        (lambda t: t | {"labels": t["labels"] ^ (t["ids"] == 5)}, "other labels .* the ids 5"),
        (lambda t: {n: v[::-1] for n, v in t.items() if n != "ids"}, "give both a column `ids`"),
        (lambda t: {n: v[1:] for n, v in t.items() if n != "ids"}, "the second have 299"),
    ],
)
def test_paired_refuses_other_examples_or_labels(change, message):
    old, new = (table | {"ids": np.arange(300)} for table in two_models("multiclass"))
    with pytest.raises(jaxckpt.MismatchError, match=message):
        jaxckpt.paired(old, change(new))


def test_paired_notices_two_swapped_labels_within_a_row():
    labels = np.arange(12).reshape(2, 6)
    old = {"log_probs": -np.ones((2, 6)), "labels": labels}
    with pytest.raises(jaxckpt.MismatchError, match="other labels"):
        jaxckpt.paired(old, old | {"labels": labels[:, [1, 0, 2, 3, 4, 5]]})


@pytest.mark.parametrize("method", ["threshold", "aps", "raps"])
def test_a_stored_calibration_gives_the_sets_that_conformal_measures(method, tmp_path):
    table = two_models("multiclass", 900)[0]
    val, test = take(table, slice(400)), take(table, slice(400, None))
    options = {"method": method, "alpha": 0.2, "seed": 3, "temperature": 1.5, "free_classes": 1}
    jaxckpt.calibrate(val, **options).save(tmp_path / "new" / "calibration.json")
    calibration = jaxckpt.Calibration.load(tmp_path / "new" / "calibration.json")
    assert calibration == jaxckpt.calibrate(val, **options)
    sets, expected = (
        calibration.sets({"logits": test["logits"]}),
        jaxckpt.conformal(val, test, **options),
    )
    assert sets[np.arange(500), test["labels"]].mean() == pytest.approx(expected["coverage"])
    assert sets.sum(1).mean() == pytest.approx(expected["size"])
    with pytest.raises(jaxckpt.MismatchError, match=r"7 classes, .* made for 8"):
        calibration.sets({"logits": test["logits"][:, 1:]})


def test_a_calibration_of_format_1_still_opens():
    calibration = jaxckpt.Calibration.load(DATA / "format-1" / "calibration.json")
    # The thresholds are 0.5, infinity and 2, and a probability of 0.5 has the score 0.69.
    sets = calibration.sets({"logits": [[0, -np.inf, 0], [0, 0, -np.inf]]})
    assert sets.tolist() == [[False, True, True], [False, True, False]]


def test_calibration_by_class_covers_each_class(tmp_path):
    table = two_models("multiclass", 20_000)[0]
    table["logits"][:, 1] -= 4
    val, test = take(table, slice(10_000)), take(table, slice(10_000, None))
    val["mask"] = val["labels"] != 0
    with pytest.warns(UserWarning, match="in every set: 0"):
        jaxckpt.calibrate(val, by_class=True).save(tmp_path / "c.json")
    assert json.loads((tmp_path / "c.json").read_text())["threshold"][0] is None
    sets = jaxckpt.Calibration.load(tmp_path / "c.json").sets(test)
    coverage = [sets[test["labels"] == label, label].mean() for label in range(8)]
    assert coverage == pytest.approx([1] + [0.9] * 7, abs=0.035)
    assert jaxckpt.calibrate(val).sets(test)[test["labels"] == 1, 1].mean() < 0.75


@pytest.mark.parametrize(
    "change",
    [lambda t: t[:40], lambda t: "[]", lambda t: t.replace('"classes": 8', '"classes": "8"')],
)
def test_a_damaged_calibration_is_refused(change, tmp_path):
    file = tmp_path / "c.json"
    jaxckpt.calibrate(two_models("multiclass")[0]).save(file)
    file.write_text(change(file.read_text()))
    with pytest.raises(jaxckpt.CorruptError, match=r"c\.json"):
        jaxckpt.Calibration.load(file)


@pytest.mark.parametrize("task", ["multiclass", "binary", "tokens", "multilabel"])
def test_the_fitted_temperature_has_the_least_loss(task):
    table = two_models(task)[0]
    logits, labels = table["logits"], table["labels"]
    if logits.shape == labels.shape:
        logits = np.stack([0 * logits, logits], -1)

    def loss(temperature):
        log_probs = special.log_softmax(logits / temperature, -1)
        true = np.take_along_axis(log_probs, labels[..., None], -1)[..., 0]
        return -true[table.get("mask", ...)].mean()

    best = optimize.minimize_scalar(loss, bounds=(0.1, 10)).x
    assert jaxckpt.fit_temperature(table, task=task) == pytest.approx(best, rel=1e-4)


def test_a_temperature_that_does_not_exist_is_reported():
    with pytest.warns(UserWarning, match="no best temperature"):
        jaxckpt.fit_temperature({"logits": [2.0, -2.0], "labels": [1, 0]})
    with pytest.raises(jaxckpt.CheckpointError, match="probability of 0"):
        jaxckpt.fit_temperature({"probabilities": [0.0, 0.6], "labels": [1, 0]})
