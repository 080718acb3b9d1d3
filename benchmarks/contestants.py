"""The states of the checkpoint benchmark, and how each tool saves and restores one."""

import itertools
import pickle
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.flax
from measure import sync_all

import jaxckpt

WIDTHS = (32, 48, 64, 96, 128)
# Dense kernels, biases and convolution kernels, from 128 B to 64 KiB.
MIXED_SHAPES = [
    *itertools.product(WIDTHS, WIDTHS),
    *((width,) for width in WIDTHS),
    (3, 3, 16, 16),
    (3, 3, 16, 32),
]
STATES = {
    "large": [(2048, 2048)] * 64,
    "many": list(itertools.islice(itertools.cycle(MIXED_SHAPES), 5000)),
}
"""The shape of each leaf of each state."""

Tree = dict[str, jax.Array]


def random_state(name: str) -> Tree:
    draw = jax.jit(
        lambda seed, shape: jax.random.normal(jax.random.key(seed), shape), static_argnums=1
    )
    leaves = {f"leaf_{index}": draw(index, shape) for index, shape in enumerate(STATES[name])}
    return jax.block_until_ready(leaves)


class Jaxckpt:
    def __init__(self, backend: str) -> None:
        self.backend = backend

    def start_save(self, path: Path, tree: Tree, wait: bool = False) -> Callable[[], None]:
        ckpt = jaxckpt.Checkpoint(path, backend=self.backend)
        ckpt.save(jaxckpt.State(params=tree), wait=wait)
        return ckpt.wait

    def save(self, path: Path, tree: Tree) -> None:
        self.start_save(path, tree, wait=True)

    def restore(self, path: Path, like: Tree) -> Tree:
        ckpt = jaxckpt.Checkpoint(path)
        ckpt.state.params = like
        return ckpt.restore().params


class Orbax:
    def __init__(self) -> None:
        self.checkpointer = ocp.StandardCheckpointer()

    def start_save(self, path: Path, tree: Tree) -> Callable[[], None]:
        self.checkpointer.save(path / "state", tree)
        return self.checkpointer.wait_until_finished

    def save(self, path: Path, tree: Tree) -> None:
        self.start_save(path, tree)()
        sync_all(path)

    def restore(self, path: Path, like: Tree) -> Tree:
        return self.checkpointer.restore(path / "state", like)


class Safetensors:
    def save(self, path: Path, tree: Tree) -> None:
        safetensors.flax.save_file(dict(tree), path / "state")
        sync_all(path)

    def restore(self, path: Path, like: Tree) -> Tree:
        return safetensors.flax.load_file(path / "state")


class Pickle:
    def save(self, path: Path, tree: Tree) -> None:
        with open(path / "state", "wb") as file:
            pickle.dump(tree, file, protocol=5)
        sync_all(path)

    def restore(self, path: Path, like: Tree) -> Tree:
        with open(path / "state", "rb") as file:
            return pickle.load(file)


class RawWrite:
    def save(self, path: Path, tree: Tree) -> None:
        with open(path / "state", "wb") as file:
            for leaf in tree.values():
                file.write(np.asarray(leaf))
        sync_all(path)
