"""Finds the variables of a training script that a resume may have to restore.

`jaxckpt check-resume` compares them between a plain run and a restarted one, so that it can name
the variable that was forgotten. They only explain a failure, and never decide the result.
"""

import collections.abc
import contextlib
import dataclasses
import inspect
import io
import itertools
import linecache
import operator
import os
import random
import re
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxckpt._checkpoint.state import State, fields_of
from jaxckpt._models import nnx, stateful
from jaxckpt._storage.checksums import digest
from jaxckpt._tree.classes import in_package, is_namedtuple
from jaxckpt._tree.containers import is_pytree_node

_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen",
)
_MOST_DEPTH, _MOST_ITEMS = 5, 50
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# What a number or an array is for, going by its name.
_USES = {
    "key": r"seed|(\b|_)(key|rng)",
    "schedule": r"sched|warm|decay|(\b|_)(lr|rate)(\b|_)",
    "data": r"batch|data|cursor|offset|(\b|_)(pos|position|idx|index|xs?|inputs|labels|tokens)\b",
}
# What a counter is for, going by the code that comes before its name on a line.
_CONTEXTS = {
    "key": r"(fold_in|key|seed|rng)\([^)\n]*",
    "schedule": r"(sched|\blr|rate)\w*\s*[=(].*",
    "data": r"(\w\[|(batch|data)\w*\()[^\])\n]*",
}


@dataclasses.dataclass
class _Scan:
    """One look at a script.

    Attributes:
        saved: The ids of the leaves of the state that is being saved.
        found: For each variable: its kind, a digest of its value, and whether it is being saved.
    """

    saved: set[int]
    source: list[str] = dataclasses.field(default_factory=list)
    found: dict[str, tuple[str, str, bool]] = dataclasses.field(default_factory=dict)
    seen: dict[int, Any] = dataclasses.field(default_factory=dict)

    def visit(self, name: str, value: Any, depth: int = 0) -> None:
        is_number = isinstance(value, int | float)
        if depth > _MOST_DEPTH or (id(value) in self.seen and not is_number):
            return
        self.seen[id(value)] = value
        # A look at a variable must not break the script, whatever the variable is.
        with contextlib.suppress(Exception):
            if not self._note(name, value):
                for suffix, child in itertools.islice(_parts(value), _MOST_ITEMS):
                    self.visit(name + suffix, child, depth + 1)

    def _note(self, name: str, value: Any) -> bool:
        """Records a variable of a kind that matters. Returns whether that is all of it."""
        if isinstance(value, _GENERATORS):
            self.add(name, "generator", [value], stateful.get_state(value))
        elif isinstance(value, collections.abc.Iterator) and not isinstance(value, io.IOBase):
            kind = "iterator" if stateful.accessors(value) else "plain iterator"
            self.add(name, kind, [value], _position(value))
        elif _is_optax_state(value):
            self._note_optimizer(name, value)
            for field, inner in value._asdict().items():
                if any(map(_is_optax_state, _optax_leaves(inner))):
                    self.visit(f"{name}.{field}", inner)
        elif nnx.is_a(value, "Module") or nnx.is_a(value, "Rngs"):
            for kind, variable in (("key", "RngState"), ("statistics", "BatchStat")):
                if leaves := nnx.arrays_of_type(value, variable):
                    self.add(f"{name} (its {variable})", kind, leaves, self._steady(leaves))
        elif re.search(r"batch_stats\W*$", name):
            leaves = jax.tree.leaves(value)
            self.add(name, "statistics", leaves, self._steady(leaves))
        elif isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
            self._note_number(name, value)
        else:
            return False
        return True

    def _note_optimizer(self, name: str, state: Any) -> None:
        own = [field for field in state if not any(map(_is_optax_state, _optax_leaves(field)))]
        leaves = jax.tree.leaves(own)
        is_schedule = "count" in state._fields and all(np.ndim(leaf) == 0 for leaf in leaves)
        kind = "schedule" if is_schedule else "optimizer"
        if leaves:
            self.add(name, kind, leaves, self._steady(leaves))

    def _steady(self, leaves: list[Any]) -> list[Any]:
        """Leaves out the saved floats, which differ after a resume whatever was forgotten."""
        counts = [leaf for leaf in leaves if not jax.numpy.issubdtype(leaf.dtype, np.inexact)]
        unsaved = [leaf for leaf in leaves if id(leaf) not in self.saved]
        return counts + unsaved[:2]

    def _note_number(self, name: str, value: Any) -> None:
        dtype = getattr(value, "dtype", None) or np.asarray(value).dtype
        last = re.findall(r"[A-Za-z_]\w*", name)[-1]
        use = next((use for use, words in _USES.items() if re.search(words, last.lower())), None)
        is_raw_key = dtype == np.uint32 and value.shape[-1:] == (2,)
        if is_raw_key or jax.numpy.issubdtype(dtype, jax.dtypes.prng_key):
            self.add(name, "key", [value], value)
        elif np.ndim(value) == 0 and dtype.kind in "iu":
            self.add(name, f"{use or self._use_in_source(last)} counter", [], value)
        elif use in ("schedule", "data") and not re.search("loss|acc|err", last):
            self.add(name, f"{use} value", [value], value)

    def _use_in_source(self, name: str) -> str:
        text = "".join(self.source)
        for use, context in _CONTEXTS.items():
            if re.search(rf"{context}(?<![\w'\"]){name}\b", text, re.IGNORECASE):
                return use
        return "other"

    def add(self, name: str, kind: str, leaves: list[Any], value: Any) -> None:
        is_saved = bool(leaves) and all(id(leaf) in self.saved for leaf in leaves)
        text = b"".join(_as_bytes(leaf) for leaf in jax.tree.leaves(value))
        self.found.setdefault(name, (kind, digest(text), is_saved))


def script_variables(state: State) -> dict[str, tuple[str, str, bool]]:
    """Returns, by name, the kind of each variable, a digest, and whether `state` has it."""
    leaves: list[Any] = []
    with contextlib.suppress(Exception):
        leaves = jax.tree.leaves(state)
    scan = _Scan(set(map(id, leaves)))
    for frame in _script_frames():
        scan.source = linecache.getlines(frame.f_code.co_filename)
        for name, value in [*frame.f_locals.items(), *frame.f_globals.items()]:
            if not name.startswith("__"):
                scan.visit(name, value)
    scan.visit("state", state)
    for module in (np.random, random):
        scan.add(module.__name__, "generator", [module], stateful.get_state(module))
    return scan.found


def _script_frames() -> Iterator[types.FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            yield frame
        frame = frame.f_back


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields what a container or one of the script's own objects holds, each with its suffix."""
    if isinstance(value, State):
        yield from ((f".{name}", field) for name, field in fields_of(value).items())
    elif is_namedtuple(type(value)):
        yield from ((f".{name}", field) for name, field in value._asdict().items())
    elif isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif nnx.is_graph_node(value) or is_pytree_node(value) or _is_own(value):
        yield from ((f".{name}", item) for name, item in vars(value).items())


def _is_own(value: Any) -> bool:
    module = inspect.getmodule(type(value))
    file = getattr(module, "__file__", None)
    return type(value).__module__ == "__main__" or bool(file and not file.startswith(_LIBRARIES))


def _is_optax_state(value: Any) -> bool:
    return is_namedtuple(type(value)) and in_package(type(value).__module__, "optax")


def _optax_leaves(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=_is_optax_state)


def _position(iterator: Any) -> Any:
    """Returns whatever shows how far an iterator has got."""
    if stateful.accessors(iterator) is not None:
        return stateful.get_state(iterator)
    if inspect.isgenerator(iterator) and iterator.gi_frame is not None:
        # Its arguments may well say where to start, and so differ after a sound resume.
        arguments = iterator.gi_code.co_varnames[: iterator.gi_code.co_argcount]
        inner = [v for name, v in iterator.gi_frame.f_locals.items() if name not in arguments]
    else:
        inner = list(getattr(iterator, "__dict__", {}).values())
    numbers = [value for value in inner if isinstance(value, int | np.integer)]
    states = [stateful.get_state(value) for value in inner if isinstance(value, _GENERATORS)]
    return [operator.length_hint(iterator), numbers, states]


def _as_bytes(leaf: Any) -> bytes:
    if isinstance(leaf, jax.Array):
        is_key = jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        leaf = np.asarray((jax.random.key_data(leaf) if is_key else leaf).addressable_data(0))
    return leaf.flat[: 1 << 16].tobytes() if isinstance(leaf, np.ndarray) else repr(leaf).encode()
