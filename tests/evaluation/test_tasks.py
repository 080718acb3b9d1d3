"""Each task's metrics against scikit-learn, SciPy and torch: with ties, gaps, masks and -inf."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from sklearn import metrics

import jaxckpt
from jaxckpt.evaluation._metrics import batches


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "_VALUES_PER_BATCH", 512)


def assert_has(result, expected, rel=1e-9):
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel, nan_ok=True)


def quietly(function, *arguments, **options):
    """scikit-learn warns of absent classes."""
    with warnings.catch_warnings(action="ignore"):
        return function(*arguments, **options)


def tied_logits(shape, seed=0):
    """Coarse logits. Class 0 is ruled out and never true, and class 1 is predicted but not true."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, shape[-1], size=shape[:-1])
    logits = (rng.standard_normal(shape) + 1.5 * np.eye(shape[-1])[labels]).round()
    logits[..., 0] = -np.inf
    return logits, labels


def nll(logits, labels):
    return -special.log_softmax(logits, -1)[np.arange(len(labels)), labels].mean()


@pytest.mark.parametrize("classes, dtype, rel", [(9, np.float64, 1e-9), (300, np.float32, 1e-6)])
def test_multiclass(classes, dtype, rel):
    logits, labels = tied_logits((400, classes))
    predicted, p = logits.argmax(1), special.softmax(logits / 2, 1)
    top5 = np.argsort(-logits, axis=1, kind="stable")[:, :5]
    expected = {
        "accuracy": metrics.accuracy_score(labels, predicted),
        "macro_f1": metrics.f1_score(labels, predicted, average="macro"),
        "balanced_accuracy": quietly(metrics.balanced_accuracy_score, labels, predicted),
    }
    ids = jaxckpt.evaluate({"predictions": predicted, "labels": labels}, task="multiclass")
    assert_has(ids, expected)
    assert "nll" not in ids
    expected |= {
        "top5_accuracy": (top5 == labels[:, None]).any(1).mean(),
        "nll": nll(logits / 2, labels),
        "brier": ((p - np.eye(classes)[labels]) ** 2).sum(1).mean(),
    }
    table = {"logits": logits.astype(dtype), "labels": labels}
    assert_has(jaxckpt.evaluate(table, temperature=2), expected, rel)
    for name in ("probabilities", "predictions"):
        assert_has(jaxckpt.evaluate({name: p, "labels": labels}), expected)


def test_soft_labels_and_a_true_class_that_is_ruled_out():
    logits, labels = tied_logits((50, 6))
    soft = 0.8 * np.eye(6)[labels] + [0, 0.04, 0.04, 0.04, 0.04, 0.04]
    p = special.softmax(logits, 1)
    expected = {
        "nll": -special.xlogy(soft, p).sum(1).mean(),
        "brier": ((p - soft) ** 2).sum(1).mean(),
        "accuracy": np.mean(logits.argmax(1) == labels),
    }
    assert_has(jaxckpt.evaluate({"logits": logits, "labels": soft}), expected)
    result = jaxckpt.evaluate({"logits": logits, "labels": 0 * labels}, interval=0.95)
    assert (result["nll"], result["accuracy"]) == (np.inf, 0)
    assert np.isnan(result["intervals"]["nll"]).all()


def binary_metrics(scores, labels):
    predicted = scores > 0
    return {
        "auroc": quietly(metrics.roc_auc_score, labels, scores),
        "average_precision": quietly(metrics.average_precision_score, labels, scores),
        "precision": metrics.precision_score(labels, predicted, zero_division=0),
        "recall": metrics.recall_score(labels, predicted, zero_division=0),
        "f1": metrics.f1_score(labels, predicted, zero_division=0),
        "macro_f1": metrics.f1_score(labels, predicted, average="macro"),
        "nll": np.logaddexp(0, np.where(labels, -scores, scores)).mean(),
    }


@pytest.mark.parametrize(
    "form",
    [
        lambda x: {"logits": x},
        lambda x: {"logits": x[:, None]},
        lambda x: {"logits": jnp.asarray(x, jnp.bfloat16)},
        lambda x: {"logits": np.stack([-x / 2, x / 2], 1)},
        lambda x: {"probabilities": special.expit(x)},
        lambda x: {"probabilities": special.expit(np.stack([-x, x], 1))},
    ],
)
@pytest.mark.parametrize("positives", [0.3, 0, 1])
def test_binary(form, positives):
    rng = np.random.default_rng(0)
    labels = rng.random(300) < positives
    scores = (rng.standard_normal(300) + labels).round()
    assert_has(jaxckpt.evaluate(form(scores) | {"labels": labels}), binary_metrics(scores, labels))


def test_extreme_logits_keep_their_order():
    result = jaxckpt.evaluate({"logits": [-np.inf, 50, 60, np.inf], "labels": [0, 0, 1, 1]})
    assert_has(result, {"auroc": 1, "average_precision": 1, "nll": 12.5})


def test_multilabel():
    rng = np.random.default_rng(0)
    labels = rng.random((300, 4)) < 0.4
    logits = (rng.standard_normal(labels.shape) + labels).round()
    expected = {
        "micro_f1": metrics.f1_score(labels, logits > 0, average="micro"),
        "macro_f1": metrics.f1_score(labels, logits > 0, average="macro"),
        "macro_auroc": metrics.roc_auc_score(labels, logits),
        "macro_average_precision": metrics.average_precision_score(labels, logits),
        "subset_accuracy": metrics.accuracy_score(labels, logits > 0),
    }
    assert_has(jaxckpt.evaluate({"logits": logits, "labels": labels}), expected)
    assert_has(
        jaxckpt.evaluate({"probabilities": special.expit(logits), "labels": labels}), expected
    )

    known = rng.random(labels.shape) < 0.8
    result = jaxckpt.evaluate({"logits": logits, "labels": np.where(known, labels, -100)})
    by_label = [
        binary_metrics(x[k], y[k]) for x, y, k in zip(logits.T, labels.T, known.T, strict=True)
    ]
    for name in ("f1", "auroc", "average_precision"):
        assert result[f"label_{name}"] == pytest.approx([found[name] for found in by_label])
        assert result[f"macro_{name}"] == pytest.approx(result[f"label_{name}"].mean())

    labels[:, 0], logits[:, 0] = False, -np.inf
    result = jaxckpt.evaluate({"logits": logits, "labels": labels})
    assert np.isnan(result["macro_auroc"])
    assert_has(result, {"macro_f1": quietly(metrics.f1_score, labels, logits > 0, average="macro")})


def regression_metrics(predicted, labels):
    return {
        "mse": metrics.mean_squared_error(labels, predicted),
        "rmse": metrics.root_mean_squared_error(labels, predicted),
        "mae": metrics.mean_absolute_error(labels, predicted),
        "r2": quietly(metrics.r2_score, labels, predicted),
    }


@pytest.mark.parametrize("shape", [(1,), (200,), (200, 1), (200, 3)])
@pytest.mark.parametrize("offset", [0, 1e9])
def test_regression(shape, offset):
    rng = np.random.default_rng(0)
    labels = offset + rng.standard_normal(shape) * np.arange(1, 1 + shape[-1])
    predicted = labels + rng.standard_normal(shape)
    result = jaxckpt.evaluate({"predictions": predicted, "labels": labels})
    assert_has(result, regression_metrics(predicted, labels))


def test_regression_of_constant_labels_of_a_column_vector_and_of_unsigned_integers():
    for predicted, labels in [
        ([0.5] * 3, [0.5] * 3),
        ([[0.1], [0.2], [0.4]], [0.5] * 3),
        (np.uint8([1, 200, 3]), np.uint8([2, 100, 250])),
    ]:
        result = jaxckpt.evaluate({"predictions": predicted, "labels": labels}, task="regression")
        assert_has(result, regression_metrics(np.float64(predicted), np.float64(labels)))
    # The mean of three times 0.1 is not exactly 0.1, for which scikit-learn's r2 is -1e32.
    assert jaxckpt.evaluate({"predictions": [0.1, 0.2, 0.4], "labels": [0.1] * 3})["r2"] == 0


def test_regression_pools_the_positions_that_count():
    rng = np.random.default_rng(0)
    predicted, labels = rng.standard_normal((2, 60, 5, 2))
    mask = rng.random((60, 5)) < 0.6
    table = {"predictions": predicted, "labels": np.where(mask[..., None], labels, np.nan)}
    expected = regression_metrics(predicted[mask].ravel(), labels[mask].ravel())
    assert_has(jaxckpt.evaluate(table | {"mask": mask}), expected)


def test_a_regression_warns_if_the_ignored_label_may_be_real():
    table = {"predictions": [-99.5, -120.0, 3.0], "labels": [-100.0, -121.0, 3.0]}
    with pytest.warns(UserWarning, match="ignore_label=None"):
        assert jaxckpt.evaluate(table)["rows"] == 2
    assert jaxckpt.evaluate(table, ignore_label=None)["rows"] == 3


@pytest.mark.parametrize("space", [(7,), (4, 5), (2, 3, 4), (5, 1)])
def test_segmentation(space):
    logits, labels = tied_logits((30, *space, 5))
    mask = np.random.default_rng(1).random(labels.shape) < 0.8
    true, predicted = labels[mask], logits.argmax(-1)[mask]
    expected = {
        "mean_iou": metrics.jaccard_score(true, predicted, average="macro"),
        "mean_dice": metrics.f1_score(true, predicted, average="macro"),
        "pixel_accuracy": metrics.accuracy_score(true, predicted),
    }
    void = np.where(mask, labels, 255).astype(np.uint8)
    for table in [
        {"logits": logits, "labels": labels, "mask": mask},
        {"logits": logits, "labels": np.eye(5)[labels], "mask": mask},
        {"logits": logits, "labels": void[..., None]},
        {"predictions": logits.argmax(-1).astype(np.uint8), "labels": void},
    ]:
        assert_has(jaxckpt.evaluate(table, task="segmentation", ignore_label=255), expected)
    with pytest.warns(UserWarning, match="ignore_label=255"):
        jaxckpt.evaluate(table, task="segmentation")


def test_segmentation_with_one_logit_and_with_images_of_several_sizes():
    rng = np.random.default_rng(0)
    logits = [rng.standard_normal((size, size + 1, 1)) for size in (3, 4, 2)]
    labels = [rng.integers(2, size=image.shape[:2]) for image in logits]
    true, scores = (np.concatenate([x.ravel() for x in images]) for images in (labels, logits))
    result = jaxckpt.evaluate({"logits": logits, "labels": labels})
    assert result["class_iou"] == pytest.approx(
        metrics.jaccard_score(true, scores > 0, average=None)
    )


def test_tokens_padded_ragged_and_as_log_probs(run):
    logits, labels = tied_logits((40, 6, 11))
    lengths = np.resize([1, 0, 6, 3, 5], 40)
    mask = np.arange(6) < lengths[:, None]
    loss = nll(logits[mask], labels[mask])
    expected = {"rows": 32, "tokens": mask.sum(), "nll": loss, "perplexity": np.exp(loss)}
    log_probs = np.take_along_axis(special.log_softmax(logits, -1), labels[..., None], -1)[..., 0]
    padded = {"log_probs": np.where(mask, log_probs, np.nan), "mask": mask}
    assert_has(jaxckpt.evaluate(padded), expected)

    expected["accuracy"] = np.mean(logits.argmax(-1)[mask] == labels[mask])
    ragged = {
        name: [row[:length] for row, length in zip(values, lengths, strict=True)]
        for name, values in {"logits": logits, "labels": labels}.items()
    }
    with jaxckpt.PredictionWriter(run, "eval") as writer:
        writer.append(ragged)
    reader = jaxckpt.PredictionReader(run, "eval")
    with_ids = padded | {"predictions": logits.argmax(-1), "labels": labels}
    for table in (ragged, reader, reader.to_arrow(), reader.to_pandas(), with_ids):
        assert_has(jaxckpt.evaluate(table), expected)
    ignored = {"logits": logits, "labels": np.where(mask, labels, -100)}
    assert_has(jaxckpt.evaluate(ignored, task="tokens"), expected)


@pytest.mark.torch
def test_losses_are_torchs(torch):
    functional, (logits, labels) = torch.nn.functional, tied_logits((20, 6, 11))
    labels[:, 4:] = -100
    result = jaxckpt.evaluate({"logits": logits, "labels": labels}, task="tokens")
    loss = functional.cross_entropy(torch.tensor(logits).movedim(-1, 1), torch.tensor(labels))
    assert result["nll"] == pytest.approx(loss.item())
    scores, targets = torch.tensor(logits[:, 0, 1:]), torch.tensor(logits[:, 1, 1:] > 0).double()
    losses = functional.binary_cross_entropy_with_logits(scores, targets, reduction="none")
    found = jaxckpt.per_example({"logits": scores, "labels": targets})["loss"]
    assert found == pytest.approx(losses.mean(1).numpy())


def test_per_example_has_the_rows_that_count():
    logits, labels = tied_logits((90, 5))
    labels[::3] = -100
    ids, counted = np.array([f"id{row}" for row in range(90)]), labels >= 0
    found = jaxckpt.per_example({"logits": logits, "labels": labels, "ids": ids})
    logits, labels = logits[counted], labels[counted]
    assert list(found) == ["ids", "predicted", "correct", "confidence", "loss"]
    assert found["ids"].tolist() == ids[counted].tolist()
    assert found["correct"].tolist() == (logits.argmax(1) == labels).tolist()
    assert found["confidence"] == pytest.approx(special.softmax(logits, 1).max(1))
    assert found["loss"] == pytest.approx(-special.log_softmax(logits, 1)[range(60), labels])

    found = jaxckpt.per_example({"predictions": [0.5, 9.0, 2.0], "labels": [1.5, -100, 4.0]})
    np.testing.assert_equal(found, {"ids": [0, 2], "predicted": [0.5, 2], "loss": [1, 4]})
    found = jaxckpt.per_example({"log_probs": [[-1.0, -3.0], [-5.0]]})
    np.testing.assert_equal(found, {"ids": [0, 1], "loss": [2, 5], "tokens": [2, 1]})
