"""Optimizers, schedules and losses from a config section's `name` and `params`."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp

from jaxckpt._errors import CheckpointError, choices
from jaxckpt._plain_data import is_mapping, whole_number
from jaxckpt.training._plateau import Plateau

_LENGTHS = ("decay_steps", "transition_steps")


def _functions(*modules: Any) -> dict[str, Any]:
    public = ((name, getattr(module, name)) for module in modules for name in dir(module))
    return {name: value for name, value in public if inspect.isfunction(value) and name[0] != "_"}


def _chosen(section: Any, kind: str, known: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the function that a section names, and its params without those that are None."""
    if not is_mapping(section):
        raise CheckpointError(
            f"The {kind} must be a config with a name and params, not {section!r}."
        )
    fields = dict(section.items())
    _check_names(fields, ("name", "params"), f"The {kind}'s config")
    if (name := str(fields.get("name"))) not in known:
        raise CheckpointError(f"There is no {kind} {name!r}. {choices(name, known)}")
    params = fields.get("params") or {}
    return known[name], {key: value for key, value in params.items() if value is not None}


def _check_names(given: Mapping[str, Any], known: Any, owner: str) -> None:
    for name in (name for name in given if name not in known):
        raise CheckpointError(f"{owner} has no {name!r}. {choices(name, known)}")


def _check_call(
    function: Any, params: Mapping[str, Any], extra: Any = (), supplied: int = 0
) -> None:
    """Checks `params` against all but the first `supplied` of a function's own."""
    own = list(inspect.signature(function).parameters.values())[supplied:]
    name = function.__name__.strip("_")
    named = [p for p in own if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    if len(named) == len(own):
        _check_names(params, [*(p.name for p in named), *extra], name)
    if missing := [p.name for p in named if p.default is p.empty and p.name not in params]:
        raise CheckpointError(f"{name} needs {' and '.join(missing)} in its params.")


def _called(function: Any, params: Mapping[str, Any], *first: Any) -> Any:
    _check_call(function, params, supplied=len(first))
    try:
        return function(*first, **params)
    except (TypeError, ValueError) as error:
        raise CheckpointError(
            f"{function.__name__.strip('_')} refuses {params}: {error}"
        ) from error


def build_optimizer(config: Any, schedule: Any = None) -> Any:
    """Returns the optimizer of `optax` or `optax.contrib` that `config.name` is.

    Args:
        config: Its `params` are the optimizer's own, and `clip_norm` for the gradients.
        schedule: From `build_schedule`, in place of a `learning_rate` among them.
    """
    import optax

    known = {
        name: function
        for name, function in _functions(optax.contrib, optax).items()
        if not name.startswith("scale_by")
        if {"learning_rate", "max_learning_rate"} & inspect.signature(function).parameters.keys()
    }
    function, params = _chosen(config, "optimizer", known)
    if schedule is not None:
        if "learning_rate" in params:
            raise CheckpointError("The optimizer has both a learning_rate and a schedule.")
        params["learning_rate"] = schedule.rate if isinstance(schedule, Plateau) else schedule
    _check_call(function, params, ["clip_norm"])
    clip_norm = params.pop("clip_norm", None)
    tx = _called(function, params)
    tx = tx if clip_norm is None else optax.chain(optax.clip_by_global_norm(clip_norm), tx)
    return schedule.wrap(tx) if isinstance(schedule, Plateau) else tx


def build_schedule(config: Any, steps: int) -> Any:
    """Returns a function from the step to the learning rate, or a `Plateau`.

    Args:
        config: Its `name` is `cosine` or `one_cycle`, whose `params` are the `initial`, `peak` and
            `final` rates and the share of the run for `warmup`; `plateau`; or one of optax's.
        steps: The run's length in updates. It is also the default length for optax's schedules.
    """
    import optax

    if (whole_number(steps) or 0) < 1:
        raise CheckpointError(f"steps must be a positive integer, not {steps!r}.")
    stock = {
        n: f
        for n, f in _functions(optax.schedules).items()
        if n.endswith("_schedule") or "decay" in n
    }
    short = {name.removesuffix("_schedule"): function for name, function in stock.items()}
    own = {"cosine": _cosine, "one_cycle": _one_cycle, "plateau": Plateau}
    function, params = _chosen(config, "schedule", stock | short | own)
    if function in (_cosine, _one_cycle):
        return _called(function, params, steps)
    lengths = {name: steps for name in _LENGTHS if name in inspect.signature(function).parameters}
    return _called(function, lengths | params)


def _cosine(
    steps: int, peak: float, initial: float = 0, final: float = 0, warmup: float = 0
) -> Any:
    import optax

    rising = int(_share(warmup) * steps)
    return optax.warmup_cosine_decay_schedule(initial, peak, rising, steps, final)


def _one_cycle(
    steps: int,
    peak: float,
    initial: float | None = None,
    final: float | None = None,
    warmup: float = 0.3,
) -> Any:
    """Half a cosine up and half a cosine down, which the run's last update ends."""
    import optax

    initial = peak / 25 if initial is None else initial
    final = initial / 1e4 if final is None else final
    top = max(_share(warmup) * steps - 1, 0)

    def between(start: float, end: float, length: float) -> Callable[[Any], Any]:
        share = optax.cosine_decay_schedule(1, max(length, 1e-9))
        return lambda step: end + (start - end) * share(step)

    halves = [between(initial, peak, top), between(peak, final, steps - 1 - top)]
    return optax.join_schedules(halves, [top])


def _share(warmup: float) -> float:
    if not 0 <= warmup < 1:
        raise ValueError("warmup is a share of the run, from 0 to under 1")
    return warmup


def build_loss(config: Any) -> Callable[[Any, Any], Any]:
    """Returns a function from predictions and targets to the mean of the `optax.losses` one.

    Besides that loss's own, `params` may have `class_weights`, for a mean in which each example
    counts as its true class does; or for `sigmoid_binary_cross_entropy`, `positive_weights`.
    """
    import optax

    function, params = _chosen(config, "loss", _functions(optax.losses))
    _check_call(function, params, ["class_weights", "positive_weights"], supplied=2)
    by_class, positive = (params.pop(name, None) for name in ("class_weights", "positive_weights"))
    if positive is not None and function is not optax.losses.sigmoid_binary_cross_entropy:
        raise CheckpointError("positive_weights is for sigmoid_binary_cross_entropy.")

    def loss(predictions: Any, targets: Any) -> Any:
        if positive is None:
            losses = function(predictions, targets, **params)
        else:
            if_true, if_false = (function(predictions, jnp.full_like(targets, y)) for y in (1, 0))
            losses = jnp.asarray(positive) * targets * if_true + (1 - targets) * if_false
        if by_class is None:
            return losses.mean()
        if (weights := jnp.asarray(by_class)).shape != predictions.shape[-1:]:
            raise CheckpointError(
                f"There are {weights.size} class_weights, for {predictions.shape[-1]} classes."
            )
        if losses.shape == predictions.shape:
            return (losses * weights).mean()
        own = targets @ weights if targets.shape == predictions.shape else weights[targets]
        return (losses * own).sum() / jnp.where(own.sum() > 0, own.sum(), 1)

    return loss


def fill_path(path: str, config: Any) -> str:
    """Returns `path` with each `{field}` filled from the config, as in `runs/lr_{lr:.0e}`."""

    def value(match: re.Match[str]) -> str:
        found = config
        for name in match[1].split("."):
            fields = dict(found.items()) if is_mapping(found) else {}
            _check_names({name: None}, fields, f"The config, for {path},")
            found = fields[name]
        if found is None:
            raise CheckpointError(f"{path} needs the config's {match[1]}, which is not set.")
        try:
            return f"{{0{match[2]}}}".format(found)
        except (ValueError, TypeError) as error:
            raise CheckpointError(
                f"{path} cannot format {found!r} as {match[0]}: {error}"
            ) from None

    return re.sub(r"\{([A-Za-z_][\w.]*)([!:][^{}]*|)\}", value, str(path))
