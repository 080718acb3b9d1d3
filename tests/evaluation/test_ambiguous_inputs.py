"""Input that has two readings gives the right one, a warning or an error: never the other."""

import jax
import numpy as np
import polars
import pytest
from sklearn import metrics

import jaxckpt

RNG = np.random.default_rng(0)


def scalars(result):
    return {name: value for name, value in result.items() if np.isscalar(value)}


@pytest.mark.parametrize(
    ("task", "shape", "void"),
    [("tokens", (4, 10), -100), ("segmentation", (3, 4, 6), 255), ("segmentation", (3, 4, 6), 0)],
)
def test_one_hot_labels_with_void_positions_score_as_their_class_ids(task, shape, void):
    labels, logits = RNG.integers(1, 5, size=shape), RNG.standard_normal((*shape, 5))
    labels[..., -1] = void
    by_id, one_hot = (
        jaxckpt.evaluate({"logits": logits, "labels": each}, task=task, ignore_label=void)
        for each in (labels, jax.nn.one_hot(labels, 5))
    )
    accuracy = (logits.argmax(-1) == labels)[labels != void].mean()
    assert by_id.get("accuracy", by_id.get("pixel_accuracy")) == pytest.approx(accuracy)
    assert scalars(one_hot) == pytest.approx(scalars(by_id))


def test_maps_that_may_not_be_masks_of_two_classes_are_refused():
    classes_first = jax.nn.one_hot(RNG.integers(3, size=(2, 5, 6)), 3, axis=1)
    sparse = np.zeros((2, 5, 6))
    sparse[0, 1, 2] = 1
    for labels, message in ((classes_first, "moveaxis"), (sparse, "last axis of length 1")):
        with pytest.raises(jaxckpt.CheckpointError, match=message):
            jaxckpt.evaluate({"logits": 4 * labels - 2, "labels": labels}, task="segmentation")
    table = {"logits": 4 * sparse[..., None] - 2, "labels": sparse}
    assert jaxckpt.evaluate(table)["mean_iou"] == 1


def test_a_void_class_that_is_predicted_is_an_error_but_not_a_class():
    table = {"predictions": [[[0, 1, 1, 1, 2, 2, 2, 2]]], "labels": [[[1, 1, 1, 1, 2, 2, 2, 0]]]}
    result = jaxckpt.evaluate(table, task="segmentation", ignore_label=0)
    assert (result["mean_iou"], result["pixel_accuracy"]) == (0.875, pytest.approx(6 / 7))


def test_predicted_classes_of_images_of_several_sizes():
    labels = [np.eye(4, dtype=int), np.ones((2, 3), int)]
    table = {"predictions": [np.ones_like(each) for each in labels], "labels": labels}
    assert jaxckpt.evaluate(table, task="segmentation")["pixel_accuracy"] == 10 / 22


def test_a_classifiers_log_probs_are_not_taken_for_tokens():
    table = {"log_probs": np.log([[0.9, 0.1], [0.2, 0.8]]), "labels": np.eye(2)}
    with pytest.raises(jaxckpt.CheckpointError, match='"logits": "log_probs"'):
        jaxckpt.evaluate(table)


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_a_stored_task_acts_as_the_argument(run, task):
    table = {"logits": RNG.standard_normal((20, 3)), "labels": np.eye(3)[np.arange(20) % 3]}
    with jaxckpt.PredictionWriter(run, "eval", metadata={"task": task}) as writer:
        writer.append(table)
    result = jaxckpt.evaluate(jaxckpt.PredictionReader(run, "eval"))
    assert scalars(result) == scalars(jaxckpt.evaluate(table, task=task))


def test_predicted_labels_have_no_ranking_metrics():
    predicted, labels = RNG.random((2, 30, 3)) < 0.5
    result = jaxckpt.evaluate({"predictions": predicted, "labels": labels}, task="multilabel")
    assert result["macro_f1"] == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))
    assert not {"macro_auroc", "macro_average_precision", "label_auroc"} & result.keys()


def test_pooling_outputs_with_different_means_gives_a_warning():
    predictions, labels = RNG.standard_normal((2, 100, 2)) + np.array([0, 100])
    mask = np.arange(200).reshape(100, 2) > 0
    with pytest.warns(UserWarning, match="inflates r2"):
        jaxckpt.evaluate({"predictions": predictions, "labels": labels, "mask": mask})


@pytest.mark.parametrize("options", [{"cluster": "patient"}, {"metric": "recall"}])
def test_three_fixed_rows_are_no_proof(options):
    old = {"logits": [-1.0, -1.0, -1.0], "labels": [1, 1, 1], "patient": [0, 1, 2]}
    result = jaxckpt.paired(old, old | {"logits": [2.0, 2.0, 2.0]}, **options)
    assert result["p_value"] == 0.25
    assert np.isnan(result["interval"]).all()


def test_paired_refuses_other_masked_rows_when_there_are_no_labels():
    log_probs = [[-1.0, -1.0], [-2.0, -2.0], [-9.0, -9.0]]
    with pytest.raises(jaxckpt.MismatchError, match="masks"):
        jaxckpt.paired(*({"log_probs": log_probs, "mask": m} for m in ([1, 1, 0], [0, 1, 1])))


@pytest.mark.parametrize(
    ("table", "task", "message"),
    [
        ({"logits": [[1.0, 0, 0], None, [0.0, 1, 0]], "labels": [0, 1, 1]}, None, "row 1 has"),
        ({"logits": [[1.0, 2], [3.0]], "labels": [[0, 1], [1]]}, "multilabel", "differ in length"),
        ({"logits": [[1.0, 0, 0]], "labels": [255]}, None, "ignore_label="),
    ],
)
def test_malformed_rows_are_explained(table, task, message):
    with pytest.raises(jaxckpt.CheckpointError, match=message):
        jaxckpt.evaluate(polars.DataFrame(table, strict=False), task=task)


def test_sets_take_the_columns_that_calibrate_took():
    columns, logits = {"logits": "out", "labels": "y"}, 4 * np.eye(3)[[0, 1, 2] * 5]
    calibration = jaxckpt.calibrate({"out": logits, "y": [0, 1, 2] * 5}, columns=columns)
    np.testing.assert_array_equal(calibration.sets({"out": logits}, columns=columns), logits > 0)


def test_a_run_named_twice_counts_once_and_no_slice_is_lost(tmp_path, cli):
    for name in "ab":
        with jaxckpt.PredictionWriter(tmp_path / name, "eval_test") as writer:
            writer.append({"logits": np.eye(2), "labels": [0, 1], "site": ["None", None]})
    assert len(jaxckpt.compare([tmp_path / "*", tmp_path / "a"])) == 2
    assert cli("eval", tmp_path / "*", "--paired", "--by=site", "--csv").count("site=None") == 2
    assert "Pass --interval=0.95" in cli("eval", tmp_path / "a", "--cluster=site", status=1)
