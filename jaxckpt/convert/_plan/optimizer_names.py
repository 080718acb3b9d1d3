"""Finds the name of each parameter in a PyTorch optimizer's state, which stores only positions."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxckpt._errors import CheckpointError, ConversionError, choices
from jaxckpt._loading.state_dict import unwrapped
from jaxckpt._tree.shards import Shape
from jaxckpt.convert._plan.plan import Plan

_MOST_SEARCH_STATES = 200_000
_ADVICE = (
    "Pass the optimizer itself, or names=[...] with its parameters' names, group after group. An "
    "optimizer built from model.named_parameters() stores the names."
)


class _Naming(NamedTuple):
    """A linked list that gives a name to each of some positions."""

    position: int
    name: str
    earlier: "_Naming | None"


def parameter_names(
    plan: Plan, saved: Mapping[str, Any], names: Sequence[str] | None
) -> dict[int, str]:
    """Returns the name of each position, from `names`, from `saved`, or from order and shapes."""
    groups = [[int(position) for position in group["params"]] for group in saved["param_groups"]]
    positions = [position for group in groups for position in group]
    shapes = {
        int(position): tuple(value.shape)
        for position, entry in saved["state"].items()
        for key, value in entry.items()
        if key != "step" and value is not None
    }
    if names is None and all("param_names" in group for group in saved["param_groups"]):
        names = [name for group in saved["param_groups"] for name in group["param_names"]]
    if names is None:
        return _by_order(plan, groups, shapes) if plan.ordered else _by_shape(plan, shapes)
    if len(names) != len(positions):
        raise CheckpointError(f"names has {len(names)} entries, for {len(positions)} parameters.")
    if not {*names} <= plan.tensors.keys():
        names = unwrapped([*names])
    found = dict(zip(positions, names, strict=True))
    for position, name in found.items():
        if name not in plan.tensors:
            raise ConversionError(
                f"The model has no parameter {name!r}. {choices(name, plan.tensors)}"
            )
        shape = plan.tensors[name].shape
        if shapes.get(position, shape) != shape:
            raise ConversionError(
                f"The optimizer's state for {name} is {list(shapes[position])}, not {list(shape)}."
            )
    return found


def _by_shape(plan: Plan, shapes: Mapping[int, Shape]) -> dict[int, str]:
    """Names the positions if each has a shape that only one parameter has."""
    fitting = {
        position: [name for name in plan.parameters if plan.tensors[name].shape == shape]
        for position, shape in shapes.items()
    }
    if any(len(names) != 1 for names in fitting.values()):
        raise ConversionError(
            "A PyTorch optimizer refers to its parameters by position, and the weights came from a "
            f"source that does not keep their order. {_ADVICE}"
        )
    return {position: names[0] for position, names in fitting.items()}


def _by_order(plan: Plan, groups: list[list[int]], shapes: Mapping[int, Shape]) -> dict[int, str]:
    """Names the positions if there is just one way that keeps each group in the model's order.

    It goes through the model's parameters in order, giving each to the next position of any group
    where the shape fits. A search state is how many positions of each group have a name. Two ways
    to reach a state are enough to show that the answer is ambiguous, so no more are kept.
    """
    states: dict[tuple[int, ...], list[_Naming | None]] = {(0,) * len(groups): [None]}
    total = sum(map(len, groups))
    for index, name in enumerate(plan.parameters):
        shape, remaining = plan.tensors[name].shape, len(plan.parameters) - index
        next_states: dict[tuple[int, ...], list[_Naming | None]] = {}
        for counts, namings in states.items():
            # A frozen parameter may be in no group.
            moves = {counts: namings} if total - sum(counts) < remaining else {}
            for number, (group, at) in enumerate(zip(groups, counts, strict=True)):
                if at < len(group) and shapes.get(group[at], shape) == shape:
                    after = (*counts[:number], at + 1, *counts[number + 1 :])
                    moves[after] = [_Naming(group[at], name, naming) for naming in namings]
            for after, extended in moves.items():
                next_states[after] = [*next_states.get(after, []), *extended][:2]
        states = next_states
        if len(states) > _MOST_SEARCH_STATES:
            raise ConversionError(f"The optimizer has too many groups to tell apart. {_ADVICE}")
    namings = states.get(tuple(map(len, groups)), [])
    if len(namings) != 1:
        problem = "fit the model's in more than one way" if namings else "do not fit the model's"
        raise ConversionError(
            f"By position and shape, the optimizer's parameters {problem}. {_ADVICE}"
        )
    found, naming = {}, namings[0]
    while naming is not None:
        found[naming.position], naming = naming.name, naming.earlier
    return found
