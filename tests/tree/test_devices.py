"""A restore gives what the template asks of the devices, and a save leaves the arrays alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, opened
from jax.experimental.layout import Format, Layout

import jaxckpt
from jaxckpt import Checkpoint, State

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)


def shardings(memory_kind="device"):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    return [
        jax.device_put(0, jax.devices()[1]).sharding.with_memory_kind(memory_kind),
        jax.NamedSharding(mesh, jax.P("x"), memory_kind=memory_kind),
        jax.NamedSharding(mesh, jax.P(), memory_kind=memory_kind),
    ]


def column_major():
    return [jax.device_put(VALUES, Format(Layout((1, 0)), sharding)) for sharding in shardings()]


def test_restore_keeps_the_layout_of_the_template(run, backend):
    like = column_major()
    jaxckpt.save(run, like, backend=backend)
    abstract = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.format) for x in like]
    for template in (like, abstract):
        for loaded, wanted in zip(jaxckpt.load(run, template), like, strict=True):
            assert loaded.format == wanted.format
            np.testing.assert_array_equal(loaded, VALUES)


def test_restore_keeps_the_memory_kind_of_an_abstract_template(run, backend):
    mesh = jax.make_mesh((2,), ("x",))
    sharding = jax.NamedSharding(mesh.abstract_mesh, jax.P("x"), memory_kind="pinned_host")
    jaxckpt.save(run, VALUES, backend=backend)
    like = jax.ShapeDtypeStruct(VALUES.shape, VALUES.dtype, sharding=sharding)
    assert jaxckpt.load(run, like).sharding.memory_kind == "pinned_host"
    with jax.set_mesh(mesh):
        loaded = jaxckpt.load(run, like)
    assert (loaded.sharding.memory_kind, loaded.sharding.spec) == ("pinned_host", jax.P("x"))


@pytest.mark.parametrize("place", range(3))
def test_pinned_host_array_may_be_donated_right_after_a_background_save(run, backend, place):
    sharding = shardings("pinned_host")[place]
    donate = jax.jit(lambda x: x, donate_argnums=0, out_shardings=sharding)
    try:
        array = donate(jax.device_put(VALUES, sharding))
    except jax.errors.JaxRuntimeError:
        pytest.skip("on the CPU, this JAX cannot put a result in pinned host memory")
    ckpt = Checkpoint(run, backend=backend)
    ckpt.save(State(array), wait=False)
    donate(array).block_until_ready()
    restored = ckpt.restore().params
    assert restored.sharding == sharding
    np.testing.assert_array_equal(restored, VALUES)


@pytest.mark.parametrize("name", ["tree", "tree.safetensors"])
def test_save_leaves_no_host_copy_on_the_arrays(tmp_path, name):
    tree = [*column_major(), jnp.ones(8, jnp.int4)]
    jaxckpt.save(tmp_path / name, tree)
    for array in tree:
        # JAX has no public way to ask for its cache.
        assert all(
            x._npy_value is None for x in [array, *(s.data for s in array.addressable_shards)]
        )


def test_resuming_works_under_a_transfer_guard(run, backend):
    def fields():
        extras = {
            "key": jax.random.key(0),
            "weak": jnp.asarray(0.5),
            "ref": jax.new_ref(jnp.ones(2)),
        }
        return {"params": column_major(), "step": jnp.array(1), "extras": extras}

    ckpt, loss = Checkpoint(run, backend=backend, every_steps=1), jnp.float32(0.5)
    ckpt.state, resumed = State(**fields()), opened(run, **fields())
    with jax.transfer_guard("disallow"):
        assert ckpt.maybe_save(metrics={"loss": loss}, wait=False)
        state = resumed.restore()
    assert_same([state.step, state.extras["key"]], [jnp.array(1), jax.random.key(0)])
