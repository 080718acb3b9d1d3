"""Measures the peak memory of resuming an NNX model and its Adam state, 1.1 GiB in all.

Each resume runs in a new process, as a job's does. The baseline is that process after its imports.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import optax
import orbax.checkpoint as ocp
from absl import app, flags, logging
from flax import nnx
from measure import extra_peak_bytes, print_table, timed

import jaxckpt

FOLDER = flags.DEFINE_string("folder", ".", "A folder on the disk to measure.")
ROUNDS = flags.DEFINE_integer("rounds", 3, "How many times each resume is measured.")
CHILD = flags.DEFINE_string("child", None, "The resume to make in this process.")
LAYERS, WIDTH = 24, 2048
initialiser_runs = []


def counted_normal(key, shape, dtype):
    jax.debug.callback(lambda: initialiser_runs.append(1))
    return jax.random.normal(key, shape, dtype)


def init() -> jaxckpt.State:
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        *(nnx.Linear(WIDTH, WIDTH, kernel_init=counted_normal, rngs=rngs) for _ in range(LAYERS))
    )
    return jaxckpt.State(model, None, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), step=0)


def as_tree(state: jaxckpt.State) -> dict:
    return {"params": nnx.state(state.params), "optimizer": nnx.state(state.optimizer_state)}


def in_place(folder: Path) -> jaxckpt.State:
    ckpt = jaxckpt.Checkpoint(folder / "pickle")
    ckpt.state = jax.block_until_ready(init())
    return ckpt.restore_or_save()


def stock_orbax(folder: Path) -> dict:
    sharding = jax.numpy.zeros(()).sharding
    shapes = jax.eval_shape(lambda: as_tree(init()))
    like = jax.tree.map(lambda x: x.update(sharding=sharding), shapes)
    return ocp.StandardCheckpointer().restore(folder / "stock", like)


RESUMES = {
    "init=": lambda folder: jaxckpt.Checkpoint(folder / "pickle").restore_or_save(init),
    "init=, Orbax backend": lambda folder: jaxckpt.Checkpoint(folder / "orbax").restore_or_save(
        init
    ),
    "In place, into a new model": in_place,
    "Stock Orbax, with eval_shape": stock_orbax,
}


def child(name: str, folder: Path) -> None:
    jax.numpy.zeros(1).block_until_ready()
    results = []
    peak = extra_peak_bytes(lambda: results.append(timed(lambda: RESUMES[name](folder))))
    jax.effects_barrier()
    ((seconds, state),) = results
    nbytes = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(state))
    print(json.dumps([peak / nbytes, len(initialiser_runs), seconds]))


def measured(name: str, folder: str, devices: int) -> list[float]:
    command = [sys.executable, __file__, f"--child={name}", f"--folder={folder}"]
    env = os.environ | {"XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}"}
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, env=env).stdout)


def main(argv: list[str]) -> None:
    logging.set_verbosity(logging.ERROR)
    if CHILD.value:
        return child(CHILD.value, Path(FOLDER.value))
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=FOLDER.value) as name:
        folder, state = Path(name).resolve(), init()
        for backend in ("pickle", "orbax"):
            jaxckpt.Checkpoint(folder / backend, backend=backend).save(state)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / "stock", as_tree(state))
        del state
        # With several devices, `init` is also compiled, for its shardings.
        cases = [(name, 1) for name in RESUMES] + [("init=", 2)]
        rounds = [
            [measured(name, str(folder), n) for name, n in cases] for _ in range(ROUNDS.value)
        ]
    rows = []
    for (name, devices), results in zip(cases, zip(*rounds, strict=True), strict=True):
        peak, runs, seconds = map(statistics.median, zip(*results, strict=True))
        rows.append([name, str(devices), f"{peak:.2f}", f"{runs:.0f}", f"{seconds:.2f}"])
    print_table(["Resume", "devices", "peak / state", "initialisers run", "seconds"], rows)


if __name__ == "__main__":
    app.run(main)
