"""Confidence intervals from the jackknife, each formed on the scale that suits its metric."""

import math
import numbers
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
from scipy import special

from jaxckpt._errors import CheckpointError
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._metrics.tasks import Scale
from jaxckpt.evaluation._statistics.measuring import Estimate

Interval: TypeAlias = tuple[float, float]

UNKNOWN = (math.nan, math.nan)

# A standard error below this is the rounding error of sums that cancel.
_NO_VARIATION = 1e-12
_SIMULATIONS = 1000
_CANDIDATES = 10


def check_level(level: object) -> None:
    if isinstance(level, bool) or not (isinstance(level, numbers.Real) and 0 < float(level) < 1):
        raise CheckpointError(
            f"interval must be a level between 0 and 1, such as 0.95, not {level!r}."
        )


def standard_error(changes: HostArray) -> float:
    """Returns the jackknife's standard error, or NaN if there are no two units to compare."""
    if len(changes) < 2 or not np.isfinite(changes).all():
        return math.nan
    return float(changes.std()) * math.sqrt(len(changes) - 1)


def t_quantile(level: float, units: int) -> float:
    return float(special.stdtrit(units - 1, (1 + level) / 2))


def intervals(
    estimates: Mapping[str, Estimate], scales: Mapping[str, Scale], level: float, seed: int
) -> dict[str, Interval]:
    """Returns an interval for each metric that has one. It always holds the metric's value."""
    found: dict[str, Interval] = {}
    for name, scale in scales.items():
        estimate = estimates[name]
        if scale is Scale.COUNT:
            continue
        if scale is Scale.PERPLEXITY:
            with np.errstate(over="ignore"):
                low, high = np.exp(found["nll"])
        elif math.isnan(standard_error(estimate.changes)):
            low, high = UNKNOWN
        elif scale is Scale.CALIBRATION:
            low = _lowest_calibration_error(estimates["calibration_gaps"], level, seed)
            high = min(_jackknife_interval(estimate, Scale.ANY, level)[1], 1)
        else:
            low, high = _jackknife_interval(estimate, scale, level)
        value = estimate.value
        found[name] = float(np.minimum(low, value)), float(np.maximum(high, value))
    return found


def _jackknife_interval(estimate: Estimate, scale: Scale, level: float) -> Interval:
    value, units = float(estimate.value), len(estimate.changes)
    error, quantile = standard_error(estimate.changes), t_quantile(level, units)
    if scale is Scale.SHARE:
        return _wilson_interval(estimate, error, quantile)
    if scale is Scale.POSITIVE:
        return _log_interval(value, quantile * error)
    if scale is Scale.AT_MOST_ONE:
        low, high = _log_interval(1 - value, quantile * error)
        return 1 - high, 1 - low
    return value - quantile * error, value + quantile * error


def _log_interval(value: float, margin: float) -> Interval:
    """Returns an interval that is symmetric in the logarithm, as suits a skewed positive mean."""
    if value <= 0:
        return value - margin, value + margin
    factor = math.exp(min(margin / value, 700))
    return value / factor, value * factor


def _wilson_interval(estimate: Estimate, error: float, quantile: float) -> Interval:
    """Returns Wilson's interval, for as many coin flips as would have this standard error."""
    share = float(np.clip(estimate.value, 0, 1))
    varies = error > _NO_VARIATION and 0 < share < 1
    flips = share * (1 - share) / error**2 if varies else estimate.trials
    if not flips:
        return 0, 1
    if estimate.row_values is None:
        # A mean of ratios by class, such as macro F1, is biased when classes have few rows.
        bias = -(len(estimate.changes) - 1) * estimate.changes.mean()
        share = float(np.clip(share - np.clip(bias, -2 * error, 2 * error), 0, 1))
    low, high = wilson_bounds(share, flips, quantile)
    return float(low), float(high)


def wilson_bounds(share: HostArray | float, flips: HostArray | float, quantile: float) -> HostArray:
    pull = quantile**2 / flips
    centre, margin = share + pull / 2, np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return np.asarray(np.clip(np.array([centre - margin, centre + margin]) / (1 + pull), 0, 1))


def _lowest_calibration_error(gaps: Estimate, level: float, seed: int) -> float:
    """Returns the lowest true calibration error under which the measured one is not unusual.

    Noise adds to every absolute gap, so the measured sum is too high, by more the better a model is
    calibrated. For each candidate, the measured gaps are scaled to that sum and noise is simulated.
    """
    units, bins = gaps.changes.shape
    measured, rng = np.abs(gaps.value).sum(), np.random.default_rng(seed)
    if not measured:
        return 0
    centred = gaps.changes - gaps.changes.mean(0)
    variances, axes = np.linalg.eigh(centred.T @ centred * (units - 1) / units)
    root = axes * np.sqrt(variances.clip(0)) @ axes.T
    noise = rng.standard_normal((_SIMULATIONS, bins)) @ root
    # With few units the variances are uncertain too, as in a t interval.
    noise *= t_quantile(level, units) / special.ndtri((1 + level) / 2)
    candidates = np.linspace(max(measured - np.abs(noise).sum(1).max(), 0), measured, _CANDIDATES)
    simulated = np.abs(candidates[:, None, None] * gaps.value / measured + noise) @ np.ones(bins)
    highest_usual = np.sort(simulated, axis=1)[:, int(_SIMULATIONS * (1 + level) / 2)]
    return float(np.interp(measured, np.maximum.accumulate(highest_usual), candidates))
