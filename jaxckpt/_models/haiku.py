"""Haiku, whose weights are a pair of dicts: `(params, state)`."""

import re
from collections.abc import Collection
from typing import Any

from jaxckpt._models.layers import CellLayout, KernelOrder, LayerConventions, LeavesByModule
from jaxckpt._models.model import COLLECTIONS, Model, Purpose
from jaxckpt._tree.flatten import flatten
from jaxckpt._tree.nodes import Branch, Node, Path, leaves, path_name

_MAPPINGS = ("dict", "ordered", "frozen")
_PARAMETER_NAMES = {"w", "b", "kernel", "weight", "bias", "embedding", "embeddings"}
_MOVING_AVERAGES = {"mean_ema": "mean", "var_ema": "var"}

KERNEL = "w"
CONV_KERNELS = (KernelOrder(), KernelOrder(in_first=True, out_first=True, flip=True))
"""The kernels of a convolution and of a transposed one."""
LSTM_GATES = "igfo"
"""The order of the gates in an LSTM's one matrix, whose rows take the input and then the state."""
LSTM_FORGET_BIAS = 1
"""What an LSTM adds to its forget gate at each step."""
GRU_LEAVES = {"w_i", "w_h", "b"}
SETTLED_COUNTER = 10**8
"""A step count for a finished moving average, which Haiku divides by `1 - decay**counter`."""


def is_pair(node: Node) -> bool:
    """Whether `node` is `(params, state)`, rather than some other pair such as two layers."""
    if not isinstance(node, Branch) or node.kind not in ("list", "tuple", "namedtuple"):
        return False
    parts = list(node.children.values())
    if len(parts) != 2 or not all(isinstance(p, Branch) and p.kind in _MAPPINGS for p in parts):
        return False
    first, second = ({path[-1] for path, _ in leaves(part)} for part in parts)
    return not second & (first | _PARAMETER_NAMES)


def recognise(value: Any) -> Model | None:
    if isinstance(value, tuple | list) and is_pair(flatten(value, "The weights")):
        return Model("pair", {"params": value[0], "state": value[1]})
    return None


def purpose(path: Path, box: Any) -> Purpose:
    is_average = re.search(r"_ema/\w+$|/(mean|var)$", path_name(path))
    return COLLECTIONS.get(path[0], "statistic" if is_average else "other")


def rebuild(tree: Any, graph: Any) -> Any:
    return tree.get("params", {}), tree.get("state", {})


def split_for_training(weights: Any, trainable: Collection[Path]) -> tuple[Any, Any]:
    return weights[0], weights[1]


def _regroup_moving_averages(modules: LeavesByModule) -> None:
    """`BatchNorm` keeps each statistic in a submodule, as `average`, `hidden` and `counter`."""
    for place, state in list(modules.items()):
        if place and place[-1] in _MOVING_AVERAGES and "average" in state:
            role, norm = _MOVING_AVERAGES[place[-1]], modules.setdefault(place[:-1], {})
            norm[role] = state.pop("average")
            norm.update({f"{role}:{name}": state.pop(name) for name in list(state)})


CONVENTIONS = LayerConventions(
    weight_kinds={KERNEL: "kernel", "embeddings": "embedding", "scale": "norm"},
    other_roles={"b": "bias", "offset": "bias"},
    cells=(CellLayout({"linear": "i", "linear_1": "h"}, name_contains="rnn"),),
    regroup=_regroup_moving_averages,
    has_collections=True,
)
