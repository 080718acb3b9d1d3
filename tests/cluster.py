"""Real `jax.distributed` jobs on loopback, and the sharded state that their tests save."""

import os
import socket
import subprocess
import tempfile
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from helpers import python_command
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt

START = """
    import os, signal, time, warnings, jax, numpy as np, pytest
    me, size, port, heartbeat = map(int, sys.argv[1:5])
    jax.distributed.initialize(
        f"127.0.0.1:{port}", size, me, heartbeat_timeout_seconds=heartbeat,
        coordinator_bind_address=f"127.0.0.1:{port}", cluster_detection_method="deactivate",
    )
    import jaxckpt, helpers, cluster
    from jax.experimental.multihost_utils import sync_global_devices as meet
    from jax.sharding import NamedSharding, PartitionSpec as P
    warnings.simplefilter("error", UserWarning)
    args = sys.argv[5:]
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def devices(count, env=os.environ):
    return {**env, "XLA_FLAGS": f"--xla_force_host_platform_device_count={count}"}


def job(code, *args, size=2, each=2, heartbeat=100, must_pass=True, env=os.environ):
    """Runs `code` in `size` processes of `each` devices. Returns their statuses and outputs."""
    code, port = textwrap.dedent(START) + textwrap.dedent(code), free_port()
    with tempfile.TemporaryDirectory() as logs:
        children = []
        for me in range(size):
            with open(f"{logs}/{me}", "w") as log:
                command = python_command(code, me, size, port, heartbeat, *args)
                children.append(
                    subprocess.Popen(command, stdout=log, stderr=log, env=devices(each, env))
                )
        try:
            statuses = [child.wait(240) for child in children]
        except subprocess.TimeoutExpired:
            statuses = ["hung"] * size
        finally:
            for child in children:
                child.kill()
                child.wait()
        outputs = [Path(logs, str(me)).read_text() for me in range(size)]
    assert "hung" not in statuses and not (must_pass and any(statuses)), "\n".join(outputs)
    return statuses, outputs


def mesh_of(*shape):
    found = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    return jax.sharding.Mesh(found, ("x", "y"))


SPECS = {
    "rows": ("x",),
    "columns": (None, "y"),
    "blocks": ("x", "y"),
    "all": (("x", "y"),),
    "copies": (),
    "narrow": ("x",),
    "empty": ("x",),
    "count": (),
}
OTHER_SPECS = SPECS | {"rows": (None, "x"), "columns": (("y", "x"),), "copies": ("x",), "all": ()}


def values(step):
    rng = np.random.default_rng(step)
    floats = {name: rng.standard_normal((64, 48), np.float32) for name in list(SPECS)[:5]}
    return floats | {
        "blocks": floats["blocks"].astype(jnp.bfloat16),
        "narrow": rng.integers(0, 16, (16, 3)).astype(jnp.uint4),
        "empty": np.zeros((8, 0), np.float32),
        "count": np.array(step, np.int32),
    }


def placed(value, mesh, spec):
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])


def key_words(step):
    return np.arange(16, dtype=np.uint32).reshape(8, 2) + step


def sharded_state(step, mesh, specs=SPECS):
    params = {name: placed(value, mesh, specs[name]) for name, value in values(step).items()}
    keys = jax.random.wrap_key_data(placed(key_words(step), mesh, ("x",)))
    count = jax.jit(lambda: step, out_shardings=NamedSharding(mesh, PartitionSpec()))()
    extras = {"keys": keys, "position": np.arange(3) + step, "note": f"save {step}"}
    return jaxckpt.State(params, {}, (jnp.full(4, step), count), step=step, extras=extras)


def assert_restored(state, step, mesh, specs=SPECS):
    """Each shard that this process has must be where `specs` says, and hold the saved values."""
    assert (state.step, state.extras["note"]) == (step, f"save {step}")
    assert state.extras["position"].tolist() == [step, step + 1, step + 2]
    assert state.optimizer_state[0].tolist() == [step] * 4
    count = state.optimizer_state[1]
    assert (int(count), count.weak_type, count.sharding.mesh) == (step, True, mesh)
    found = state.params | {"keys": jax.random.key_data(state.extras["keys"])}
    for name, value in (values(step) | {"keys": key_words(step)}).items():
        sharding = NamedSharding(mesh, PartitionSpec(*specs.get(name, ("x",))))
        assert found[name].sharding.is_equivalent_to(sharding, value.ndim) or not value.size, name
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape)
        for shard in found[name].addressable_shards:
            assert np.array_equal(shard.data, value[shard.index]), name
