"""Stateful objects, such as data iterators and random generators, which get and set their state.

Each process has its own such objects. A multi-process job stores a dict with the single key
`EACH_PROCESS`, whose value is the list of the processes' states.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt._tree.nodes import Branch, Node

EACH_PROCESS = "state_of_each_process"
TENSOR = "torch_tensor"
"""A PyTorch tensor inside a state is stored as the dict `{TENSOR: array}`."""

_METHODS = (
    ("get_state", "set_state"),
    ("state_dict", "load_state_dict"),
    ("getstate", "setstate"),
)


@dataclasses.dataclass(frozen=True)
class Accessors:
    """The functions that get and set one object's state."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]


def accessors(value: Any) -> Accessors | None:
    """Returns the functions that get and set an object's state, or None if it is not stateful."""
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


def of_each_process(states: Sequence[Node]) -> dict[Any, Node]:
    """Returns the children of the dict that stores the states of all processes."""
    return {EACH_PROCESS: Branch("list", dict(enumerate(states)))}


def states_in(node: Node) -> list[Node] | None:
    """The inverse of `of_each_process`. Returns None for any other node."""
    if isinstance(node, Branch) and list(node.children) == [EACH_PROCESS]:
        states = node.children[EACH_PROCESS]
        if isinstance(states, Branch):
            return list(states.children.values())
    return None


def own_states(node: Node) -> Node:
    """Replaces each list of all processes' states in a stored tree with this process's state.

    A list stays as it is if it was saved by a different number of processes.
    """
    if jax.process_count() == 1 or not isinstance(node, Branch):
        return node
    states = states_in(node)
    if states is not None:
        return states[jax.process_index()] if len(states) == jax.process_count() else node
    return node.map_children(own_states)
