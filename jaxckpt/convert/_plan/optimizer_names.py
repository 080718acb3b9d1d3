"""Finds which parameter each position in a PyTorch optimizer's state stands for."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxckpt._errors import CheckpointError, ConversionError, choices
from jaxckpt._loading.state_dict import unwrapped
from jaxckpt._models.model import Shape
from jaxckpt.convert._plan.plan import Plan

_MOST_STATES = 200_000
_ADVICE = (
    "Pass the optimizer itself, or names=[...] with its parameters' names, group after group. An "
    "optimizer built from model.named_parameters() stores them."
)


def parameter_names(
    plan: Plan, saved: Mapping[str, Any], names: Sequence[str] | None
) -> dict[int, str]:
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
        return _by_position(plan, groups, shapes)
    if len(names) != len(positions):
        raise CheckpointError(f"names has {len(names)} entries, for {len(positions)} parameters.")
    found = dict(
        zip(
            positions,
            names if {*names} <= plan.tensors.keys() else unwrapped([*names]),
            strict=True,
        )
    )
    for position, name in found.items():
        if name not in plan.tensors:
            raise ConversionError(
                f"The model has no parameter {name!r}. {choices(name, plan.tensors)}"
            )
        if shapes.get(position, shape := plan.tensors[name].shape) != shape:
            raise ConversionError(
                f"The optimizer's state for {name} is {list(shapes[position])}, not {list(shape)}."
            )
    return found


def _by_position(
    plan: Plan, groups: list[list[int]], shapes: Mapping[int, Shape]
) -> dict[int, str]:
    """Takes each group to be in the model's order, and accepts only a sole way to deal them out."""
    model = [(name, plan.tensors[name].shape) for name in plan.parameters]
    if not plan.ordered:
        fits = {at: [name for name, own in model if own == shape] for at, shape in shapes.items()}
        if any(len(names) != 1 for names in fits.values()):
            raise ConversionError(
                "PyTorch knows an optimizer's parameters by position, and the weights came from a "
                f"source that does not keep their order. {_ADVICE}"
            )
        return {position: names[0] for position, names in fits.items()}
    # For how far each group has been dealt: up to two ways there, each a chain of assignments.
    ways: dict[tuple[int, ...], list[Any]] = {(0,) * len(groups): [None]}
    total = sum(map(len, groups))
    for index, (name, shape) in enumerate(model):
        following: dict[tuple[int, ...], list[Any]] = {}
        for dealt, chains in ways.items():
            # A frozen parameter may be in no group.
            moves = [(dealt, chains)] if total - sum(dealt) < len(model) - index else []
            for number, (group, at) in enumerate(zip(groups, dealt, strict=True)):
                if at < len(group) and shapes.get(group[at], shape) == shape:
                    after = (*dealt[:number], at + 1, *dealt[number + 1 :])
                    moves.append((after, [(group[at], name, chain) for chain in chains]))
            for after, longer in moves:
                following[after] = [*following.get(after, []), *longer][:2]
        if len(ways := following) > _MOST_STATES:
            raise ConversionError(f"The optimizer has too many groups to tell apart. {_ADVICE}")
    chains = ways.get(tuple(map(len, groups)), [])
    if len(chains) != 1:
        problem = "fit the model's in more than one way" if chains else "do not fit the model's"
        raise ConversionError(
            f"By position and shape, the optimizer's parameters {problem}. {_ADVICE}"
        )
    found, chain = {}, chains[0]
    while chain is not None:
        position, found[position], chain = chain
    return found
