"""Objects that hand over their state through a pair of methods: iterators, generators, loaders.

Each process has its own. A save from several processes stores a dict with the one key
`EACH_PROCESS`, which holds a list of their states.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt._models.model import is_instance
from jaxckpt._tree.nodes import Branch, Node

EACH_PROCESS = "state_of_each_process"
TENSOR = "torch_tensor"
"""The one key of a dict that stands for a PyTorch tensor within such a state."""

_METHODS = (
    ("get_state", "set_state"),
    ("state_dict", "load_state_dict"),
    ("getstate", "setstate"),
)


@dataclasses.dataclass(frozen=True)
class Accessors:
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def accessors(value: Any) -> Accessors | None:
    """Returns the functions that read and set an object's state, or None if it has none."""
    if isinstance(value, np.random.Generator):
        value = value.bit_generator
    if isinstance(value, np.random.BitGenerator):
        return Accessors(lambda: value.state, lambda state: setattr(value, "state", state))
    if isinstance(value, np.random.RandomState):
        return Accessors(lambda: value.get_state(legacy=False), value.set_state)
    if isinstance(value, type):
        return None
    for getter, setter in _METHODS:
        if callable(getattr(value, getter, None)) and callable(getattr(value, setter, None)):
            return Accessors(getattr(value, getter), getattr(value, setter))
    return None


def get_state(value: Any) -> Any:
    found = accessors(value)
    assert found is not None
    return found.get()


def is_tensor(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor")


def tensor_as_data(tensor: Any) -> dict[str, Any]:
    import torch

    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return {TENSOR: tensor.view(torch.int16).numpy().view(jax.numpy.bfloat16)}
    return {TENSOR: tensor.numpy()}


def tensor_from_data(values: Any) -> Any:
    import torch

    if values.dtype == jax.numpy.bfloat16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def of_each_process(states: Sequence[Node]) -> dict[Any, Node]:
    """Returns the children of the dict that is stored for the states of all processes."""
    return {EACH_PROCESS: Branch("list", dict(enumerate(states)))}


def states_in(node: Node) -> list[Node] | None:
    """The inverse of `of_each_process`. Returns None for any other node."""
    if isinstance(node, Branch) and list(node.children) == [EACH_PROCESS]:
        states = node.children[EACH_PROCESS]
        if isinstance(states, Branch):
            return list(states.children.values())
    return None


def own_states(node: Node) -> Node:
    """Returns a stored tree with this process's own states, if as many processes saved it."""
    if jax.process_count() == 1 or not isinstance(node, Branch):
        return node
    states = states_in(node)
    if states is not None:
        return states[jax.process_index()] if len(states) == jax.process_count() else node
    children = {key: own_states(child) for key, child in node.children.items()}
    return dataclasses.replace(node, children=children)
