"""The curves, error bars and points that the plots draw."""

import intervals as simulation
import matplotlib.figure
import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

import jaxckpt
from jaxckpt import evaluation


@pytest.fixture
def ax():
    figure = matplotlib.figure.Figure()
    yield figure.subplots()
    figure.draw_without_rendering()


def two_models(task, rows=300):
    return simulation.examples(task, rows, False, np.random.default_rng(0))


def test_reliability_has_wilson_error_bars(ax):
    result = jaxckpt.evaluate(two_models("binary")[0])
    rows, accuracy = (result["reliability"][key][-1] for key in ("rows", "accuracy"))
    bar = evaluation.plot_reliability(result, ax=ax).collections[0].get_segments()[-1]
    wilson = stats.binomtest(round(rows * accuracy), rows).proportion_ci(method="wilson")
    assert bar[:, 1] == pytest.approx(tuple(wilson))


def test_curves_are_scikit_learns(ax):
    table = two_models("binary")[0]
    labels, scores = table["labels"], table["logits"].round()
    table["logits"] = scores
    roc = evaluation.plot_roc(table, label="_$^$", ax=ax).lines[0]
    assert (
        pytest.approx(np.array(metrics.roc_curve(labels, scores, drop_intermediate=False)[:2]))
        == roc.get_xydata().T
    )
    assert len(ax.get_legend().texts) == 1
    recall, precision = evaluation.plot_precision_recall(table, ax=ax).lines[2].get_data()
    area = np.diff(recall) @ precision[1:]
    assert area == pytest.approx(metrics.average_precision_score(labels, scores))


def test_each_label_has_a_curve_and_other_tasks_have_none(ax):
    evaluation.plot_roc(two_models("multilabel")[0], names=list("abcd"), ax=ax)
    assert [text.get_text()[:8] for text in ax.get_legend().texts][1] == "b: AUROC"
    with pytest.raises(jaxckpt.MismatchError, match="binary or multilabel"):
        evaluation.plot_roc(two_models("multiclass")[0], ax=ax)
    with pytest.raises(jaxckpt.MismatchError, match="classifier"):
        evaluation.plot_reliability(two_models("regression")[0], ax=ax)


def test_a_sample_of_the_residuals_keeps_the_outlier(ax):
    table = two_models("regression", 200_000)[0]
    table["labels"][5] = table["predictions"][5] + 99
    points = evaluation.plot_residuals(table, ax=ax).collections[0].get_offsets()
    assert 20_000 <= len(points) <= 20_100
    assert points[:, 1].max() == pytest.approx(99)


def test_slices_are_drawn_with_their_intervals(ax):
    old, new = (t | {"site": np.resize(["$^$", "b"], 300)} for t in two_models("regression"))
    result = jaxckpt.evaluate(old, by="site", interval=0.95)
    difference = jaxckpt.paired(old, new, by="site")
    evaluation.plot_slices(result, "mae", ax=ax)
    evaluation.plot_slices(difference, ax=ax)
    assert [tuple(lines.get_segments()[1][:, 0]) for lines in ax.collections] == [
        result["by"]["site"]["b"]["intervals"]["mae"],
        difference["by"]["site"]["b"]["interval"],
    ]


def test_of_many_slices_the_extremes_are_drawn(ax):
    result = jaxckpt.evaluate(two_models("regression")[0], by="cluster")
    drawn = evaluation.plot_slices(result, ax=ax).lines[0].get_xdata()
    every = sorted(found["mse"] for found in result["by"]["cluster"].values())
    assert list(drawn) == every[:20] + every[-20:]
