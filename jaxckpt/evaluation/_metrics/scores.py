"""Checks a batch's class scores and labels, and reduces each softmax to a few numbers."""

import numpy as np

from jaxckpt._errors import CheckpointError, warn
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._metrics.batches import CountedBatch
from jaxckpt.evaluation._metrics.tasks import Records, ScoreKind, TaskInputs

MAX_CLASS_ID = 100_000

BAD_LOGITS = "logits that are NaN or infinite"
BAD_PROBABILITIES = "probabilities that are not between 0 and 1, or do not add up to 1"
_LABEL_ADVICE = ' (ignore_label= leaves out a void label, and task="regression" takes any number)'

# Wide enough for probabilities that were stored in bfloat16 or rounded to a few digits.
_SUM_TOLERANCE = 0.02
# This bounds the memory for one very long row. With smaller blocks, threads wait for the GIL.
_VALUES_PER_BLOCK = 1 << 20
# With more classes, the exponentials are most of the work, and float32 more than halves it.
_MAX_FLOAT64_CLASSES = 64
_USUAL_VOID_LABEL = 255


def are_probabilities(values: HostArray) -> HostArray:
    """Returns, for each position, whether it holds one probability or a distribution."""
    if values.ndim == 1:
        return np.asarray((values >= 0) & (values <= 1))
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray((values.min(1) >= 0) & (np.abs(values.sum(1) - 1) <= _SUM_TOLERANCE))


def class_count(inputs: TaskInputs) -> int:
    """Returns the number of classes. For class ids, that takes a pass over the table."""
    reader = inputs.reader
    if inputs.kind is not ScoreKind.CLASS_IDS:
        return (
            max(2, reader.shapes["scores"][-1]) if len(reader.shapes["scores"]) > reader.axes else 2
        )

    def highest(batch: CountedBatch) -> list[int]:
        return [class_ids(batch, role, MAX_CLASS_ID).max() for role in ("scores", "labels")]

    predicted, label = np.max(list(reader.map(highest)), axis=0).tolist()
    if label == _USUAL_VOID_LABEL and predicted < label - 1:
        warn(
            f"{reader.table.subject} have the label {label}, and no prediction above {predicted}. "
            f"It counts as a class. If it marks what to leave out, pass ignore_label={label}."
        )
    return int(max(predicted, label, 1)) + 1


def class_ids(batch: CountedBatch, role: str, classes: int) -> HostArray:
    """Returns a column of class numbers as integers. Invalid ones are refused, and become 0."""
    values = batch.values[role]
    noun = "labels" if role == "labels" else "predictions"
    if values.ndim > 1:
        is_class = are_probabilities(values)
        batch.refuse(f"{noun} that are neither one-hot nor add up to 1", ~is_class)
        return np.asarray(values.argmax(1))
    is_class = (values >= 0) & (values < np.int64(classes))
    if values.dtype.kind == "f":
        is_class &= values == values.round()
    problem = f"{noun} that are neither a class from 0 to {classes - 1} nor one-hot"
    batch.refuse(problem + _LABEL_ADVICE * (role == "labels"), ~is_class)
    return np.where(is_class, values, 0).astype(np.int64)


def class_logits(batch: CountedBatch, kind: ScoreKind) -> HostArray:
    """Returns `[positions, classes]` logits, as float32 if there are many and they were stored so.

    A single score is that of class 1 of two.
    """
    scores = batch.scores
    if kind is ScoreKind.PROBABILITIES:
        is_valid = are_probabilities(scores)
        batch.refuse(BAD_PROBABILITIES, ~is_valid)
        scores = scores.astype(np.float64)
        scores[~is_valid] = 0.5
        with np.errstate(divide="ignore"):
            if scores.ndim == 1:
                return np.stack([np.log(1 - scores), np.log(scores)], 1)
            np.log(scores, out=scores)
        return scores
    if scores.ndim == 1:
        scores = scores.astype(np.float64)
        # Shifted so that the higher logit is 0, which also gives a logit of +inf a meaning.
        return np.stack([np.minimum(-scores, 0), np.minimum(scores, 0)], 1)
    is_narrow = scores.dtype == np.float32 and scores.shape[1] > _MAX_FLOAT64_CLASSES
    return scores if is_narrow else scores.astype(np.float64, copy=False)


def log_softmax(batch: CountedBatch, inputs: TaskInputs) -> HostArray:
    """Returns the log-probability of every class, in float64."""
    logits = class_logits(batch, inputs.kind).astype(np.float64)
    positions, top = np.arange(len(logits)), logits.argmax(1)
    highest = logits[positions, top]
    batch.refuse(BAD_LOGITS, ~np.isfinite(highest))
    with np.errstate(invalid="ignore", over="ignore"):
        logits -= highest[:, None]
        logits /= inputs.temperature
        others = np.exp(logits)
    others[positions, top] = 0
    # `log` of the whole sum would round every very confident row to exactly 0.
    logits -= np.log1p(others.sum(1, keepdims=True))
    return logits


def classified(
    batch: CountedBatch, inputs: TaskInputs, classes: int, *, in_full: bool = False
) -> Records:
    """Returns each position's `label` and `predicted` class, and its `loss` if it has scores.

    Args:
        in_full: Whether to add `confidence`, `brier` and `in_top5`.
    """
    labels = class_ids(batch, "labels", classes)
    if inputs.kind is ScoreKind.CLASS_IDS:
        return {"label": labels, "predicted": class_ids(batch, "scores", classes)}
    logits = class_logits(batch, inputs.kind)
    size = max(1, _VALUES_PER_BLOCK // classes)
    blocks = [slice(start, start + size) for start in range(0, len(labels), size)]
    with np.errstate(invalid="ignore", over="ignore"):
        parts = [_softmax_sums(logits[b], labels[b], inputs.temperature, in_full) for b in blocks]
        sums = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        positions, predicted = np.arange(len(labels)), sums["predicted"]
        highest = logits[positions, predicted].astype(np.float64)
        batch.refuse(BAD_LOGITS, ~np.isfinite(highest))
        others = sums["others"].astype(np.float64)
        loss = np.log1p(others) + (highest - logits[positions, labels]) / inputs.temperature
        found = {"label": labels, "predicted": predicted, "loss": loss}
        if in_full:
            confidence, is_correct = 1 / (1 + others), predicted == labels
            squares = sums["squares"] * confidence**2
            # For a correct row, this form keeps a tiny score from cancelling to 0.
            brier = np.where(
                is_correct,
                squares + (others * confidence) ** 2,
                squares + confidence**2 + 1 - 2 * np.exp(-loss),
            )
            found |= {"confidence": confidence, "brier": brier, "in_top5": sums["in_top5"]}
    is_soft = batch.labels.ndim > 1 and (batch.labels[positions, labels] != 1).any()
    return found | _against_soft_labels(batch, inputs) if is_soft else found


def _softmax_sums(
    logits: HostArray, labels: HostArray, temperature: float, in_full: bool
) -> Records:
    """Sums the weights of all classes but the predicted one, whose own weight is 1."""
    positions, predicted = np.arange(len(labels)), logits.argmax(1)
    weights = logits - logits[positions, predicted][:, None]
    if temperature != 1:
        weights /= temperature
    np.exp(weights, out=weights)
    weights[positions, predicted] = 0
    sums = {"predicted": predicted, "others": weights.sum(1)}
    if in_full:
        sums["squares"] = np.vecdot(weights, weights)
        sums["in_top5"] = _is_in_top5(logits, labels, predicted)
    return sums


def _is_in_top5(logits: HostArray, labels: HostArray, predicted: HostArray) -> HostArray:
    """As in `argmax`, the lower class wins a tie."""
    true = logits[np.arange(len(labels)), labels][:, None]
    rank = _count_by_row(logits > true)
    # Ties can matter only for a wrong prediction that is in the top five without them.
    unsure = np.flatnonzero((rank < 5) & (predicted != labels))
    is_lower_class = np.arange(logits.shape[1]) < labels[unsure, None]
    rank[unsure] += _count_by_row((logits[unsure] == true[unsure]) & is_lower_class)
    return rank < 5


def _count_by_row(is_true: HostArray) -> HostArray:
    # Several times as fast as `count_nonzero` along an axis.
    return np.asarray(is_true.view(np.uint8).sum(1, dtype=np.int32))


def _against_soft_labels(batch: CountedBatch, inputs: TaskInputs) -> Records:
    log_probs, targets = log_softmax(batch, inputs), batch.labels.astype(np.float64)
    with np.errstate(invalid="ignore"):
        loss = -np.where(targets > 0, targets * log_probs, 0).sum(1)
        return {"loss": loss, "brier": ((np.exp(log_probs) - targets) ** 2).sum(1)}


def refuse_temperature(inputs: TaskInputs) -> None:
    """Raises if a temperature was given for scores that have no softmax."""
    if inputs.temperature != 1 and inputs.kind not in (ScoreKind.LOGITS, ScoreKind.PROBABILITIES):
        raise CheckpointError(
            f"{inputs.reader.table.subject} have no logits or probabilities for each class, so a "
            "temperature cannot be applied."
        )
