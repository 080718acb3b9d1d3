"""Measures the time and memory of converting GPT-2, against `torch.load` and a plain loop."""

import collections
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from measure import extra_peak_bytes, print_table, spread, timed

import jaxckpt

ROUNDS = flags.DEFINE_integer("rounds", 15, "How many times each contestant runs.")
FOLDER = flags.DEFINE_string("folder", ".", "A folder on the disk to measure.")
MEMORY = flags.DEFINE_string("memory", None, "Measure converting this file, in this process.")

# GPT-2 stores its kernels as Flax does. Most models do not, so both cases are run.
FILES = {"as published": False, "as Linear layers": True}


def is_kernel(name: str) -> bool:
    return name.endswith(".weight") and ".c_" in name


def leaf_path(name: str) -> list[str]:
    *module, last = name.replace("h.", "h_").split(".")
    if last == "weight":
        last = "kernel" if is_kernel(name) else "scale" if "ln_" in name else "embedding"
    return [*module, last]


def nested(leaves: dict) -> dict:
    tree: dict = {}
    for name, leaf in leaves.items():
        *module, last = leaf_path(name)
        branch = tree
        for key in module:
            branch = branch.setdefault(key, {})
        branch[last] = leaf
    return {"params": tree}


def abstract_target() -> dict:
    shapes = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768)}
    layers = {"ln_f": (768,)}
    for block in (f"h.{index}" for index in range(12)):
        layers |= {f"{block}.ln_1": (768,), f"{block}.ln_2": (768,)}
        layers |= {f"{block}.attn.c_attn": (768, 2304), f"{block}.attn.c_proj": (768, 768)}
        layers |= {f"{block}.mlp.c_fc": (768, 3072), f"{block}.mlp.c_proj": (3072, 768)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return nested({name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()})


def race(path: Path, transposed: bool) -> list[list[str]]:
    # Not at the top, so that the process that measures memory goes without it.
    import torch

    def turned(name: str, array: np.ndarray) -> np.ndarray:
        return array.T if transposed and is_kernel(name) else array

    def by_hand() -> dict:
        weights = {n: t for n, t in torch.load(path).items() if not n.endswith(".attn.bias")}
        return nested({name: jnp.asarray(turned(name, t.numpy())) for name, t in weights.items()})

    published = jaxckpt.read_torch("hf://openai-community/gpt2")
    torch.save({n: torch.tensor(turned(n, a).copy()) for n, a in published.items()}, path)
    target, expected = abstract_target(), by_hand()
    contestants = {
        "by hand": by_hand,
        "from_torch": lambda: jaxckpt.from_torch(path, target).weights,
    }
    seconds = collections.defaultdict(list)
    for seed in range(ROUNDS.value):
        for name in random.Random(seed).sample(list(contestants), len(contestants)):
            elapsed, result = timed(contestants[name])
            seconds[name].append(elapsed)
            assert jax.tree.all(jax.tree.map(np.array_equal, result, expected)), name
            del result
    ratio = statistics.median(seconds["by hand"]) / statistics.median(seconds["from_torch"])
    return [*(spread(seconds[name]) for name in contestants), f"{ratio:.2f}"]


def main(argv: list[str]) -> None:
    if MEMORY.value:
        target, _ = abstract_target(), jnp.zeros(1).block_until_ready()
        from_torch = jaxckpt.from_torch  # Its package is imported here.
        sizes, done = [4 * leaf.size for leaf in jax.tree.leaves(target)], []
        peak = extra_peak_bytes(lambda: done.append(from_torch(MEMORY.value, target)))
        (folder := Path(MEMORY.value).with_name("export")).mkdir()
        (folder / "config.json").write_text("{}")
        export = extra_peak_bytes(lambda: done[0].save_pretrained(folder))
        print(f"{peak / sum(sizes):.2f} {(export - max(sizes)) / sum(sizes):.1%}")
        return
    rows = []
    for name, transposed in FILES.items():
        with tempfile.TemporaryDirectory(prefix="benchmark-", dir=FOLDER.value) as folder:
            times = race(path := Path(folder, "gpt2.pt"), transposed)
            command = [sys.executable, __file__, f"--memory={path}"]
            memory = subprocess.check_output(command, text=True) if sys.platform == "linux" else ""
        rows.append([name, *times, *(memory.split() or ["", ""])])
    header = ["GPT-2", "by hand", "from_torch", "times faster", "peak memory / result"]
    print_table([*header, "save_pretrained: peak beyond the largest tensor / model"], rows)


if __name__ == "__main__":
    app.run(main)
