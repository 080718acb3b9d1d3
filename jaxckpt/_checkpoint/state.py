"""`State`, and how a stored one is fitted to it."""

import dataclasses
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

from jaxckpt._errors import CheckpointError, choices
from jaxckpt._formats.source import Source
from jaxckpt._tree.fit import Dtypes, Fitting
from jaxckpt._tree.flatten import flatten
from jaxckpt._tree.nodes import Branch, Constant, Node, is_none
from jaxckpt._tree.placing import Device


@jax.tree_util.register_dataclass
@dataclasses.dataclass(slots=True, eq=False)
class State:
    """What a training run needs in order to go on. It is a pytree, and its fields are mutable.

    Attributes:
        params: The model's weights.
        model_state: What the model keeps besides, such as batch statistics.
        optimizer_state: The optimizer's state.
        epoch: Numbers the save when `step` is not set.
        step: Numbers the save.
        extras: Anything else, by name: EMA weights, a PRNG key, the position in the data.
    """

    params: Any = None
    model_state: Any = None
    optimizer_state: Any = None
    epoch: Any = None
    step: Any = None
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in FIELDS:
            raise AttributeError(
                f"State has no field {name!r}. {choices(name, FIELDS)} "
                f"Anything else goes in state.extras[{name!r}]."
            )
        object.__setattr__(self, name, value)


FIELDS = tuple(field.name for field in dataclasses.fields(State))


def fields_of(state: State) -> dict[str, Any]:
    if not isinstance(state.extras, Mapping):
        raise CheckpointError(f"state.extras must be a dict, not {type(state.extras).__name__}.")
    return {name: getattr(state, name) for name in FIELDS}


def is_set(state: State, name: str) -> bool:
    return bool(state.extras) if name == "extras" else getattr(state, name) is not None


def number_of(state: State) -> tuple[str, int]:
    """Returns what a save of `state` is numbered by, and its number."""
    for unit in ("step", "epoch"):
        if (value := getattr(state, unit)) is not None:
            if (number := whole_number(value)) is None:
                raise CheckpointError(
                    f"state.{unit} numbers the save, so it must be one whole number, not {value!r}."
                )
            return unit, number
    return "save", 0


def whole_number(value: Any) -> int | None:
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral | float):
        return None
    return int(value) if abs(value) < 2**64 and value == int(value) else None  # type: ignore[operator]


def fields_to_read(only: str | Collection[str] | None) -> tuple[str, ...]:
    if only is None:
        return FIELDS
    names = [only] if isinstance(only, str) else list(only)
    for name in names:
        if name not in FIELDS:
            raise CheckpointError(f"only= takes fields, not {name!r}. {choices(name, FIELDS)}")
    return tuple(name for name in FIELDS if name in (*names, "epoch", "step"))


def fetch_fields(
    source: Source, template: State, dtypes: Dtypes, device: Device
) -> Callable[[], dict[str, Any]]:
    """As `Source.fetch`, for its fields, each fitted to the template's if that is set."""
    assert isinstance(source.root, Branch)
    fitting = Fitting(dtypes, source.loose)
    wanted = fields_of(template)
    fields: dict[Any, Node] = {}
    stored = dict(source.root.children)
    # A loop that counts only epochs must not get a step, which would then number all its saves.
    counts_steps = template.step is not None or is_none(stored["epoch"])
    if source.step is not None and is_none(stored["step"]) and counts_steps:
        stored["step"] = Constant(source.step)
    for name, saved in stored.items():
        like = flatten(wanted[str(name)], f"The template for {source.label}")
        if name == "extras":
            fields[name] = _fit_extras(fitting, saved, like)
        else:
            fields[name] = saved if is_none(like) else fitting.fit(saved, like, (name,))
    fitting.check(
        source.label,
        "the state",
        "A field or extra that is left unset comes back as it was saved, and one that is new can "
        "be set after the restore. To start from the leaves that fit, use load_pretrained.",
    )
    return source.fetch(Branch("dict", fields), fitting.targets, device)


def _fit_extras(fitting: Fitting, saved: Node, wanted: Node) -> Node:
    if not isinstance(saved, Branch) or not isinstance(wanted, Branch):
        return fitting.fit(saved, wanted, ("extras",))
    extras = dict(saved.children)
    for key, like in wanted.children.items():
        if is_none(like):
            extras.setdefault(key, like)
        elif key in extras:
            extras[key] = fitting.fit(extras[key], like, ("extras", key))
        else:
            fitting.missing(like, ("extras", key))
    return Branch("dict", extras)
