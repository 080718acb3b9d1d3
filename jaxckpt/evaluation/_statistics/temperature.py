"""Temperature scaling: the one number that best calibrates a model's confidence."""

import dataclasses
import math

from jaxckpt._errors import CheckpointError, warn
from jaxckpt.evaluation._metrics.batches import CountedBatch
from jaxckpt.evaluation._metrics.choosing import Columns, open_task
from jaxckpt.evaluation._metrics.scores import class_count, classified, refuse_temperature
from jaxckpt.evaluation._metrics.tables import Predictions

_LOWEST, _HIGHEST = 1e-3, 1e4


def fit_temperature(
    val: Predictions,
    *,
    task: str | None = None,
    columns: Columns | None = None,
    ignore_label: float | None = -100,
) -> float:
    """Finds the temperature that gives the least negative log-likelihood.

    Args:
        val: Predictions with logits or probabilities, as for `evaluate`. Use examples that the
            model was not trained on, and will not be tested on.
        task: As for `evaluate`.
        columns: As for `evaluate`.
        ignore_label: As for `evaluate`.

    Returns:
        What to divide the logits by, or to pass as `temperature=`. It is above 1 for a model that
        is too confident.

    Example:
        >>> val = {"logits": [[4.0, 0.0]] * 4, "labels": [0, 0, 0, 1]}
        >>> round(jaxckpt.fit_temperature(val), 2)
        3.64
    """
    # Importing this takes a quarter of a second, which no other function needs to spend.
    from scipy import optimize

    subject = "The val predictions"
    inputs = open_task(val, subject, task=task, columns=columns, ignore_label=ignore_label).inputs
    refuse_temperature(dataclasses.replace(inputs, temperature=_HIGHEST))
    classes, subject = class_count(inputs), inputs.reader.table.subject

    def total_loss(log_temperature: float) -> float:
        scaled = dataclasses.replace(inputs, temperature=math.exp(log_temperature))

        def loss(batch: CountedBatch) -> float:
            return float(classified(batch, scaled, classes)["loss"].sum())

        total = math.fsum(inputs.reader.map(loss))
        if math.isinf(total):
            raise CheckpointError(
                f"{subject} give a true class a probability of 0, so their likelihood is 0 at "
                "every temperature. per_example shows those rows, with an infinite loss."
            )
        return total

    bounds = math.log(_LOWEST), math.log(_HIGHEST)
    best = optimize.minimize_scalar(total_loss, bounds=bounds, options={"xatol": 1e-5})
    nearest = min(bounds, key=lambda bound: abs(bound - best.x))
    if total_loss(nearest) <= best.fun:
        warn(
            f"{subject} have no best temperature between {_LOWEST:g} and {_HIGHEST:g}. That "
            "happens if all predictions are right, or if they are no better than chance."
        )
        return math.exp(nearest)
    return math.exp(best.x)
