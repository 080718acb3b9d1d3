"""Metrics against scikit-learn, conformal sets against MAPIE and their guarantee, and displays."""

import csv
import io
import json

import matplotlib.figure
import numpy as np
import pytest
import scipy.special
from helpers import python, state_at
from mapie.classification import SplitConformalClassifier
from sklearn import base, calibration, metrics

import jaxckpt
from jaxckpt import evaluation
from jaxckpt._cli import main

GROUPS = np.array([0, 0, 1, 1, 1, 2, 2, 2])


def predictions(rows, seed=0, classes=8):
    """Overconfident logits: the labels are drawn from a flatter distribution."""
    rng = np.random.default_rng(seed)
    logits = 3 * rng.standard_normal((rows, classes))
    return {"logits": logits, "labels": (0.7 * logits + rng.gumbel(size=logits.shape)).argmax(1)}


def stored(run, columns, name="eval_test"):
    with jaxckpt.PredictionWriter(run, name) as writer:
        writer.append(columns)
    return jaxckpt.PredictionReader(run, name)


def by_scikit_learn(logits, labels):
    p, classes = scipy.special.softmax(logits, 1), range(logits.shape[1])
    accuracy, confidence = calibration.calibration_curve(p.argmax(1) == labels, p.max(1), n_bins=15)
    sizes = np.histogram(p.max(1), 15, (0, 1))[0]
    return {
        "accuracy": metrics.accuracy_score(labels, p.argmax(1)),
        "top5_accuracy": metrics.top_k_accuracy_score(labels, p, k=5, labels=classes),
        "nll": metrics.log_loss(labels, p, labels=classes),
        "brier": sum(metrics.brier_score_loss(labels == c, p[:, c]) for c in classes),
        "ece": np.average(np.abs(accuracy - confidence), weights=sizes[sizes > 0]),
    }


def test_metrics_are_scikit_learns_over_several_chunks(run):
    columns = predictions(150_000)
    logits, labels = columns.values()
    result = jaxckpt.evaluate(stored(run, columns), groups=GROUPS)
    for name, value in by_scikit_learn(logits, labels).items():
        assert result[name] == pytest.approx(value, rel=1e-9)
    for group in range(3):
        rows = GROUPS[labels] == group
        for name, value in by_scikit_learn(logits[rows], labels[rows]).items():
            assert result[f"group_{name}"][group] == pytest.approx(value, rel=1e-9)
    predicted = logits.argmax(1)
    recall = metrics.recall_score(labels, predicted, average=None)
    np.testing.assert_allclose(result["class_accuracy"], recall)
    np.testing.assert_array_equal(result["confusion"], metrics.confusion_matrix(labels, predicted))
    by_group = metrics.confusion_matrix(GROUPS[labels], GROUPS[predicted])
    np.testing.assert_array_equal(result["group_confusion"], by_group)


@pytest.mark.parametrize("form", [np.float32, lambda y: np.eye(8)[y], lambda y: y[:, None], list])
def test_labels_in_any_form_give_the_same(form):
    columns = predictions(50)
    result = jaxckpt.evaluate({**columns, "labels": form(columns["labels"])})
    np.testing.assert_equal(result, jaxckpt.evaluate(columns))


def test_extreme_tied_and_single_logits():
    logits = np.array([[3e38, -3e38, 0], [1e4, 1e4, 1e4], [50, 0, 0]], "f")
    result = jaxckpt.evaluate(
        {"logits": logits, "labels": [0, 1, 0]}, groups={0: "b", 1: "b", 2: "a"}
    )
    assert (result["accuracy"], result["nll"]) == pytest.approx((2 / 3, np.log(3) / 3))
    np.testing.assert_equal(
        (result["groups"], result["group_accuracy"]), (["a", "b"], [np.nan, 2 / 3])
    )
    assert jaxckpt.evaluate({"logits": logits[2:], "labels": [0]})["nll"] == pytest.approx(
        2 * np.exp(-50), abs=0
    )
    binary = jaxckpt.evaluate({"logits": [2.0, -1.0], "labels": [1, 1]})
    assert binary["nll"] == pytest.approx(
        metrics.log_loss([1, 1], scipy.special.expit([2, -1]), labels=[0, 1])
    )


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("logits", np.nan, "NaN or infinite in 2 rows: 3, 70000"),
        ("logits", -np.inf, "NaN or infinite in 2 rows: 3, 70000"),
        *(
            ("labels", value, "neither a class from 0 to 7.* in 2 rows: 3, 70000")
            for value in (-1, 8, 0.5, np.nan)
        ),
    ],
)
def test_bad_rows_are_named(column, value, message):
    columns = {name: values.astype(float) for name, values in predictions(70_001).items()}
    columns[column][[3, 70_000]] = value
    with pytest.raises(jaxckpt.CheckpointError, match=message):
        jaxckpt.evaluate(columns)
    with pytest.raises(jaxckpt.CheckpointError, match=f"The test predictions.*{message}"):
        jaxckpt.conformal(predictions(20), columns)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (predictions(0), "no rows"),
        ({"logits": np.ones((2, 3))}, "need logits and labels"),
        ({"logits": np.ones((2, 3)), "labels": [0]}, "2 rows of logits, and 1 labels"),
        ({"logits": np.ones((2, 3)), "labels": np.full((2, 3), 0.5)}, "nor add up to 1 in 2 rows"),
        ({"logits": np.ones((2, 3)), "labels": ["a", "b"]}, "real numbers"),
        ({"logits": np.ones((2, 3, 4)), "labels": [0, 1]}, "one logit per class"),
    ],
)
def test_input_that_is_no_classifiers_is_refused(columns, message):
    with pytest.raises(jaxckpt.CheckpointError, match=message):
        jaxckpt.evaluate(columns)


class Softmax(base.ClassifierMixin, base.BaseEstimator):
    def fit(self, logits, labels):
        self.classes_ = np.arange(logits.shape[1])
        return self

    def predict_proba(self, logits):
        return scipy.special.softmax(logits, 1)

    def predict(self, logits):
        return logits.argmax(1)


def mapie_sets(val, test, score, **options):
    model = Softmax().fit(*val.values())
    mapie = SplitConformalClassifier(model, 0.9, score, random_state=0).conformalize(*val.values())
    return mapie.predict_set(test["logits"], options)[1][..., 0]


def test_threshold_sets_are_mapies(run):
    val, test = predictions(5004, 1), predictions(70_000, 2)
    result = jaxckpt.conformal(val, stored(run, test), groups=GROUPS)
    sets, labels = mapie_sets(val, test, "lac"), test["labels"]
    # MAPIE's quantile may be the next score up, which takes in one row in 5,000 more.
    for name, values in {
        "coverage": sets[np.arange(len(sets)), labels],
        "size": sets.sum(1),
    }.items():
        assert result[name] == pytest.approx(values.mean(), rel=2e-3)
        assert result[f"class_{name}"][3] == pytest.approx(values[labels == 3].mean(), rel=2e-3)
        assert result[f"group_{name}"][1] == pytest.approx(
            values[GROUPS[labels] == 1].mean(), rel=2e-3
        )


def test_adaptive_sets_are_as_large_as_mapies_and_a_penalty_trims_the_largest():
    val, test = predictions(20_000, 1), predictions(20_000, 2)
    sets, result = (
        mapie_sets(val, test, "aps", include_last_label="randomized"),
        jaxckpt.conformal(val, test, method="aps"),
    )
    assert result["size"] == pytest.approx(sets.sum(1).mean(), rel=0.03)
    trimmed = jaxckpt.conformal(val, test, method="raps", penalty=1, free_classes=3)
    assert trimmed["size_shares"][5:].sum() == 0 < result["size_shares"][5:].sum()


def test_threshold_is_the_exact_order_statistic():
    # True-class probabilities of 0.1 to 0.9. At alpha 0.1 the lowest is the threshold.
    def columns(p):
        return {"logits": scipy.special.logit(p), "labels": np.ones(len(p))}

    val, test = columns(np.arange(1, 10) / 10), columns(np.array([0.09, 0.1, 0.15, 0.25]))
    assert [jaxckpt.conformal(val, test, alpha=a)["coverage"] for a in (0.1, 0.2)] == [0.75, 0.25]


@pytest.mark.parametrize("method", ["threshold", "aps", "raps"])
@pytest.mark.parametrize("rows", [14, 100])
def test_coverage_over_many_splits_is_what_the_theory_says(method, rows):
    result = jaxckpt.conformal(
        predictions(rows, 1), predictions(500, 2), method=method, trials=2000
    )
    exact = np.ceil((rows + 1) * 0.9) / (rows + 1)
    assert result["coverage"] >= 0.9 - 1e-3
    assert result["coverage"] == pytest.approx(exact, abs=4 * result["coverage_std"] / 2000**0.5)
    assert 0 < result["size_std"] < result["size"] < 8


def test_too_few_calibration_rows_give_full_sets():
    with pytest.warns(UserWarning, match="needs 9 val rows. With 8"):
        result = jaxckpt.conformal(predictions(8), predictions(50), trials=3)
    assert (result["coverage"], result["size"]) == (1, 8)


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["a", "=b"]):
        config = {
            "path": name,
            "same": 1,
            "optimizer": {"rate": seed / 10},
            "nll": f"@[b]<i>{seed}",
        }
        ckpt = jaxckpt.Checkpoint(name, config=config, keep=jaxckpt.Keep(None, 1, "<$x^$>"))
        for step, loss in enumerate([3, 1, 2]):
            ckpt.save(state_at(step), metrics={"<$x^$>": loss})
        stored(name, predictions(50, seed))
    return ["a", "=b"]


def test_comparison_has_the_metrics_and_the_fields_that_differ(runs, capsys):
    frame = jaxckpt.compare(runs)
    assert list(frame.index) == runs
    assert list(frame)[-3:] == ["ece", "optimizer.rate", "config.nll"]
    assert frame["nll"]["=b"] == jaxckpt.evaluate(predictions(50, 1))["nll"]

    def printed(*flags):
        assert main(["eval", *runs, *flags]) == 0
        return capsys.readouterr().out

    assert json.loads(printed("--json")) == frame.reset_index().to_dict("records")
    row = list(csv.DictReader(io.StringIO(printed("--csv"))))[1]
    assert (row["run"], row["config.nll"], float(row["nll"])) == (
        "'=b",
        "'@[b]<i>1",
        frame["nll"]["=b"],
    )
    assert "@[b]<i>1" in printed()


def test_missing_extra_is_named_and_the_command_needs_none(runs):
    code = """
        class Uninstalled:
            def find_spec(self, name, *_):
                if name in ("pandas", "matplotlib"):
                    raise ModuleNotFoundError(name)

        sys.meta_path.insert(0, Uninstalled())
        import jaxckpt, pytest
        assert "pyarrow" not in sys.modules
        from jaxckpt._cli import main
        assert main(["eval", "a"]) == 0
        for call in (jaxckpt.compare, jaxckpt.evaluation.plot_history):
            with pytest.raises(jaxckpt.CheckpointError, match='"analysis" extra'):
                call("a")
    """
    python(code)


def test_tables_for_notebooks_keep_text_as_text(runs):
    jaxckpt.save("tree", {"<b>": np.ones(2)})
    report = jaxckpt.from_torch({"<b>": np.ones(2)}, {"<b>": np.ones(2)}).report
    shown = [jaxckpt.describe("tree"), report, stored("c", {"<b>": [1]})]
    assert all(">&lt;b&gt;</td>" in thing._repr_html_() for thing in shown)
    table = jaxckpt.Checkpoint("a")._repr_html_()
    assert "&lt;$x^$&gt;" in table
    assert [">best<" in row for row in table.split("<tr>")[2:]] == [False, True, False]
    assert "0 saves" in jaxckpt.Checkpoint("absent")._repr_html_()


def test_plots_draw_their_numbers(runs):
    figure, columns = matplotlib.figure.Figure(), predictions(500)
    result, axes = jaxckpt.evaluate(columns), iter(figure.subplots(1, 4))
    history = evaluation.plot_history("a", ax=next(axes))
    assert [line.get_xydata().tolist() for line in history.lines] == [
        [[0, 3], [1, 1], [2, 2]],
        [[1, 1]],
    ]
    curve = evaluation.plot_reliability(columns, ax=next(axes)).lines[1]
    assert curve.get_xdata()[-1] > curve.get_ydata()[-1] > 0.5
    confusion = evaluation.plot_confusion(result, names=["$^$", *"bcdefgh"], ax=next(axes))
    assert sum(int(text.get_text()) for text in confusion.texts) == 500
    sets = jaxckpt.conformal(columns, columns)
    bars = evaluation.plot_set_sizes(sets, ax=next(axes)).patches
    assert sum(size * bar.get_height() for size, bar in enumerate(bars)) == pytest.approx(
        sets["size"]
    )
    figure.savefig("plots.png")
