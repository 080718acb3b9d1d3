"""Sharded state in one process, and `device=`."""

import cluster
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, files_in, flip, python, save_steps, state_at
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt

ON_EIGHT = """
    import jaxckpt, cluster
    ckpt = jaxckpt.Checkpoint(sys.argv[1], backend=sys.argv[2])
    ckpt.save(cluster.sharded_state(5, cluster.mesh_of(4, 2)))
    for shape in [(4, 2), (2, 4), (8, 1), (1, 1), (1, 2)]:
        for specs in (cluster.SPECS, cluster.OTHER_SPECS):
            ckpt.state = cluster.sharded_state(0, mesh := cluster.mesh_of(*shape), specs)
            cluster.assert_restored(ckpt.restore(), 5, mesh, specs)
"""


def rows():
    return NamedSharding(cluster.mesh_of(2, 1), P("x"))


def columns():
    return NamedSharding(cluster.mesh_of(2, 1), P(None, "x"))


def test_save_on_eight_devices_restores_on_any_mesh_or_none(run, backend):
    python(ON_EIGHT, run, backend, env=cluster.devices(8))
    ckpt = jaxckpt.Checkpoint(run)
    ckpt.state = cluster.sharded_state(0, mesh := cluster.mesh_of(2, 1), cluster.OTHER_SPECS)
    cluster.assert_restored(ckpt.restore(), 5, mesh, cluster.OTHER_SPECS)
    assert_same(
        jaxckpt.load(run)["params"], {k: jnp.asarray(v) for k, v in cluster.values(5).items()}
    )
    jaxckpt.verify(run)


def test_stock_orbax_restores_a_sharded_save_to_its_own_shardings(run):
    import orbax.checkpoint as ocp

    value = np.arange(48, dtype=np.float32).reshape(8, 6)
    jaxckpt.save(run, {"w": jax.device_put(value, rows())}, backend="orbax")
    like = {"w": jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=columns())}
    restored = ocp.StandardCheckpointer().restore(next(run.iterdir()), like)["w"]
    assert restored.sharding == columns()
    assert np.array_equal(restored, value)


def test_replicated_leaf_is_written_once(run, backend):
    value = np.random.default_rng(0).random((512, 512), np.float32)
    everywhere = NamedSharding(cluster.mesh_of(2, 1), P())
    jaxckpt.save(run, jax.device_put(value, everywhere), backend=backend)
    assert sum(file.stat().st_size for file in files_in(run)) < 1.05 * value.nbytes


@pytest.mark.parametrize("shape", [(10, 1_000_003), (4099 * 2, 1100), (2, 2, 4_500_000)])
def test_large_arrays_of_awkward_sizes_cross_between_shardings(run, backend, shape):
    value = np.random.default_rng(0).random(shape, np.float32)
    other = columns() if shape[1] % 2 == 0 else rows()
    for saved, wanted in [(rows(), other), (other, rows()), (None, other), (rows(), None)]:
        jaxckpt.save(run, {"w": jax.device_put(value, saved)}, backend=backend)
        like = {"w": jax.ShapeDtypeStruct(shape, value.dtype, sharding=wanted)}
        assert np.array_equal(jaxckpt.load(run, like)["w"], value)


@pytest.mark.parametrize("sharding", [rows, columns])
def test_checksums_hold_across_resharding_and_partial_reads(run, backend, sharding):
    value = np.random.default_rng(0).random((256, 256), np.float32)
    ckpt = jaxckpt.Checkpoint(run, backend=backend)
    ckpt.save(jaxckpt.State(jax.device_put(value, rows()), optimizer_state=np.ones(2)))
    largest = max(files_in(run), key=lambda file: file.stat().st_size)
    flip(largest, largest.stat().st_size // 3)
    ckpt.state = jaxckpt.State(jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding()))
    with pytest.raises(jaxckpt.CorruptError, match=largest.name):
        ckpt.restore(only=["params"])


def test_sharded_arrays_may_be_donated_during_a_background_save(run, backend):
    step = jax.jit(lambda w: w + 1, donate_argnums=0)
    weights = step(jax.device_put(np.zeros((2000, 2000), np.float32), rows()))
    with jaxckpt.Checkpoint(run, backend=backend) as ckpt:
        ckpt.save(jaxckpt.State(weights), wait=False)
        for _ in range(5):
            weights = step(weights)
    assert np.all(jaxckpt.load(run, device="host")["params"] == 1)


def test_weak_types_casts_and_the_mesh_in_force_apply_to_sharded_leaves(run, backend):
    mesh = cluster.mesh_of(2, 1)
    tree = {"weak": jnp.full(4, 2.5), "cast": jnp.arange(4.0)}
    jaxckpt.save(run, tree, backend=backend)
    abstract = NamedSharding(mesh.abstract_mesh, P("x"))
    like = {
        "weak": jax.ShapeDtypeStruct((4,), jnp.float32, sharding=abstract),
        "cast": jax.ShapeDtypeStruct((4,), jnp.bfloat16, sharding=abstract),
    }
    with jax.set_mesh(mesh):
        loaded = jaxckpt.load(run, like, dtypes="cast")
    assert_same(loaded, {"weak": tree["weak"], "cast": jnp.arange(4, dtype=jnp.bfloat16)})
    assert {leaf.sharding for leaf in loaded.values()} == {rows()}


def test_check_finite_looks_at_every_shard(run):
    value = jax.device_put(np.array([0, 0, 0, np.nan], np.float32), rows())
    with pytest.raises(jaxckpt.CheckpointError, match="params  1 of 4 values"):
        jaxckpt.Checkpoint(run, check_finite=True).save(jaxckpt.State(value))


def test_device_overrides_the_template_and_narrows_nothing(run, backend):
    ckpt, second = save_steps(run, [1], backend=backend), jax.devices()[1]
    state = ckpt.restore(device=second)
    assert state.params["w"].devices() == state.optimizer_state[0].devices() == {second}
    assert_same(state, state_at(1))


def test_host_gives_numpy_but_for_keys(run, backend):
    tree = {"w": jax.device_put(jnp.arange(4.0), rows()), "key": jax.random.key(1)}
    jaxckpt.save(run, tree, backend=backend)
    for like in (None, tree):
        loaded = jaxckpt.load(run, like, device="host")
        assert_same(loaded, {"w": np.arange(4, dtype=np.float32), "key": tree["key"]})


def test_one_sharding_for_a_tree_replicates_the_leaves_that_it_cannot_divide(tmp_path):
    np.savez(
        tmp_path / "w.npz", even=np.ones((4, 3), "f4"), odd=np.ones(3, "f4"), one=np.ones((), "f4")
    )
    loaded = jaxckpt.load(tmp_path / "w.npz", device=rows())
    specs = {name: leaf.sharding.spec for name, leaf in loaded.items()}
    assert specs == {"even": P("x"), "odd": P(), "one": P()}


def test_unknown_device_is_refused(run):
    with pytest.raises(jaxckpt.CheckpointError, match="or \"host\" for NumPy, not 'cuda'"):
        jaxckpt.Checkpoint(run).restore(device="cuda")
