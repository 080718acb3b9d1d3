"""With no template, a tree comes back as it was saved."""

import collections
import dataclasses
import enum
import tempfile

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from flax.core import FrozenDict
from helpers import assert_same, python
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from trees import TREES, Point, X

import jaxckpt


@pytest.mark.parametrize("name", TREES)
def test_tree_comes_back_exactly(run, backend, name):
    jaxckpt.save(run, TREES[name], backend=backend)
    assert_same(jaxckpt.load(run), TREES[name])


def test_every_tree_comes_back_from_a_field_of_a_state(run, backend):
    jaxckpt.Checkpoint(run, backend=backend).save(jaxckpt.State(params=TREES, extras=TREES))
    assert_same(jaxckpt.Checkpoint(run).restore().params, TREES)
    assert_same(jaxckpt.Checkpoint(run).restore(only=["extras"]).extras, TREES)


def test_every_jax_dtype_comes_back(run, backend):
    names = "bool uint8 uint16 uint32 int8 int16 int32 float16 float32 complex64".split()  # noqa: SIM905
    names += [name for name in ml_dtypes.__all__ if name.startswith(("float8", "bfloat"))]
    names += ["int4", "uint4", "int2", "uint2", "float4_e2m1fn"]
    values = np.array([[1, 0], [1, 1]])
    tree = {n: values.astype(getattr(jnp, n)) for n in names if hasattr(jnp, n)}
    # JAX 0.12 has a name for this one, but cannot make an array of it.
    tree = {n: x if n == "float8_e5m3fnu" else jnp.asarray(x) for n, x in tree.items()}
    assert {"bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3"} <= set(tree)
    jaxckpt.save(run, tree, backend=backend)
    assert_same(jaxckpt.load(run), tree)


def test_arrays_that_span_checksum_blocks_come_back(run, backend):
    rng = np.random.default_rng(0)
    tree = [rng.integers(0, 256, n, np.uint8) for n in (5, 9 << 20, 0, (4 << 20) - 77, 3)]
    tree += [rng.random(3) for _ in range(1100 if backend == "pickle" else 3)]
    jaxckpt.save(run, tree, backend=backend)
    assert_same(jaxckpt.load(run), tree)


NARROWEST = getattr(jnp, "uint1", jnp.uint2)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.bool_, NARROWEST])
def test_thousands_of_like_arrays_come_back_whatever_debugging_is_on(run, dtype):
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 256, (2051, 8), np.uint8)
    values = noise.view(dtype) if jnp.issubdtype(dtype, jnp.floating) else (noise % 8).astype(dtype)
    jaxckpt.save(run, tree := jax.device_put(list(values)))
    with jax.debug_nans(), jax.disable_jit(), jax.transfer_guard_host_to_device("disallow"):
        found = jaxckpt.load(run)
    assert_same(found, tree)
    assert not any(leaf.committed for leaf in found)
    with jax.default_device(second := jax.devices()[1]):
        assert {leaf.device for leaf in jaxckpt.load(run)} == {second}
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), "x")):
        assert len({leaf.sharding for leaf in jaxckpt.load(run)}) == 1


def test_64_bit_arrays_return_as_numpy_when_x64_is_off(run, backend):
    expected = np.array([1 + 2**-40])
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64():
        jaxckpt.save(run, jnp.asarray(expected), backend=backend)
        assert_same(jaxckpt.load(run), jnp.asarray(expected))
    assert_same(jaxckpt.load(run), expected)


def test_restored_numpy_arrays_are_writable_and_independent(run, backend):
    shared = np.zeros(3)
    jaxckpt.save(run, [shared, shared], backend=backend)
    first, second = jaxckpt.load(run)
    first += 1
    assert second.tolist() == jaxckpt.load(run)[0].tolist() == [0, 0, 0]


def test_enums_are_stored_as_their_values(run, backend):
    Split, Level = enum.StrEnum("Split", "train"), enum.IntEnum("Level", "low")
    jaxckpt.save(run, {Split.train: X, Level.low: Split.train}, backend=backend)
    assert_same(jaxckpt.load(run), {"train": X, 1: "train"})


def test_namedtuple_keeps_its_fields_where_its_module_is_not_imported(run, backend):
    jaxckpt.save(run, Point(1, 2), backend=backend)
    code = "import jaxckpt; print(jaxckpt.load(sys.argv[1]), 'test_trees' in sys.modules)"
    assert python(code, run).stdout == "Point(x=1, y=2) False\n"


def test_unstorable_leaves_are_all_named_and_nothing_is_written(run, backend):
    gone = jnp.ones(2)
    gone.delete()
    tree = {
        "fn": {"act": jax.nn.relu},
        "objects": np.array([{}]),
        "masked": np.ma.array([1, 2], mask=[0, 1]),
        "abstract": jax.ShapeDtypeStruct((2,), "float32"),
        "donated": gone,
        "plain": dataclasses.make_dataclass("Plain", ["x"])(1),
        "sets": [{1}],
        "keys": {frozenset(): X},
    }
    with pytest.raises(jaxckpt.CheckpointError, match="8 values") as error:
        jaxckpt.save(run, tree, backend=backend)
    for path in ("fn/act", "objects", "masked", "abstract", "donated", "plain", "sets/0", "keys/"):
        assert f"\n  {path}" in str(error.value)
    assert not run.exists()


def test_saving_under_jit_is_refused(run):
    with pytest.raises(jaxckpt.CheckpointError, match=r"w .*outside jit"):
        jax.jit(lambda w: jaxckpt.save(run, {"w": w}))(X)


def test_tree_that_contains_itself_is_refused(run):
    tree = {}
    tree["loop"] = tree
    with pytest.raises(jaxckpt.CheckpointError, match="contains itself"):
        jaxckpt.save(run, tree)


TEXT_KEYS = st.text("a0./\\~%", max_size=3)
KEYS = TEXT_KEYS | st.integers(-1, 1) | st.sampled_from([None, 0.5, b"a", ("a", 0), (), 2**70])
SHAPES = hnp.array_shapes(min_dims=0, min_side=0, max_side=3)
NUMPY_ARRAYS = hnp.arrays(hnp.scalar_dtypes() | hnp.unicode_string_dtypes(max_len=3), SHAPES)
JAX_ARRAYS = st.builds(
    lambda values, dtype: jnp.asarray(values.astype(dtype)),
    hnp.arrays("i1", SHAPES),
    st.sampled_from(["?", "u1", "i4", "f2", "f4", "c8", jnp.bfloat16, jnp.float8_e5m2, jnp.int4]),
)
LEAVES = st.one_of(
    NUMPY_ARRAYS,
    NUMPY_ARRAYS.map(np.transpose),
    hnp.arrays("f4", SHAPES).map(jnp.asarray),
    JAX_ARRAYS,
    st.floats(width=32, allow_subnormal=False).map(jnp.asarray),
    st.builds(jax.random.key, st.integers(0, 9), impl=st.sampled_from(["threefry2x32", "rbg"])),
    st.none() | st.booleans() | st.integers() | st.floats() | st.complex_numbers(),
    st.text() | st.binary(),
)
RANDOM_TREES = st.recursive(
    LEAVES,
    lambda tree: (
        st.lists(tree, max_size=3)
        | st.lists(tree, max_size=3).map(tuple)
        | st.dictionaries(KEYS, tree, max_size=6)
        | st.dictionaries(KEYS, tree, max_size=3).map(collections.OrderedDict)
        | st.dictionaries(TEXT_KEYS, tree, max_size=3).map(FrozenDict)
        | st.builds(Point, tree, tree)
        | st.builds(optax.TraceState, tree)
    ),
    max_leaves=15,
)


@settings(max_examples=100)
@given(tree=st.dictionaries(KEYS, RANDOM_TREES, max_size=6) | RANDOM_TREES)
def test_random_trees_come_back_exactly(backend, tree):
    with tempfile.TemporaryDirectory() as folder:
        jaxckpt.save(folder, tree, backend=backend)
        assert_same(jaxckpt.load(folder), tree)
