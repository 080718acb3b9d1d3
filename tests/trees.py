"""Trees with awkward keys and leaves, which every format must give back exactly."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict

X, Y = jnp.arange(3.0), jnp.arange(3.0) + 10
Point = collections.namedtuple("Point", "x y")

TREES = {
    "integer key beside its text": collections.OrderedDict({0: X, "0": Y}),
    "dotted key beside its path": {"a.b": X, "a": {"b": Y}},
    "dotted key beside a list": {"a.0": X, "a": [Y]},
    "slashed key beside its path": {"a/b": X, "a": {"b": Y}, "a/": X + 1, "/a": Y + 1},
    "odd keys": {"": X, "..": Y, "é [1]": X, "\ud800": Y, "a\\b": X, (1, "a"): Y, None: X, 1.5: Y},
    "text under odd keys": {"a/~/b": "x", "a": "y", "a/b": ["", "z"]},
    "unsorted keys": {"z": X, "a": Y, 3: X},
    "empty arrays": {"jax": jnp.zeros((0, 3)), "numpy": np.zeros((2, 0), np.int8)},
    "transposed": {"t": np.arange(6.0).reshape(2, 3).T, "strided": np.arange(10)[::-3]},
    "broadcast": np.broadcast_to(np.arange(3), (2, 3)),
    "keys": [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"), (2, 3))],
    "legacy key": jax.random.PRNGKey(3),
    "weak types": [jnp.asarray(1.5), jnp.asarray(2), jnp.full((2, 2), -0.0), jnp.asarray(1j)],
    "scalars": [1, -(2**70), 0.1, -0.0, float("nan"), float("inf"), True, 1j, "é\n", "", b"\0"],
    "numpy scalars": [np.float64(0.1), np.int8(-3), np.bool_(True), np.array(2.5, np.float16)],
    "64 bits": {"f": np.array([1 + 2**-40]), "i": np.array([2**62 + 1])},
    "other numpy": [np.array(["a", "bé"]), np.array([1], ">i4"), np.array(["2020"], "M8[D]")],
    "nan payload": np.array([0x7FC00001, 0xFFC12345], np.uint32).view(np.float32),
    "empty containers": {"a": {}, "b": [], "c": (), "d": None, "e": {"f": {}}},
    "frozen": FrozenDict({"a": {"b": X}, "c": Y}),
    "namedtuple": Point(X, [Y, (X,)]),
    "shared leaf": [X, X],
    "bare array": X,
    "bare number": 3,
    "bare None": None,
    "bare empty dict": {},
    "key named tree": {"tree": {"tree": X}},
}
