"""`Conversion.save_pretrained`: what goes into a Hugging Face folder, and what is refused."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxckpt._errors import ConversionError, columns, count, some, warn
from jaxckpt._formats.parsing import parsing
from jaxckpt._storage.location import Location
from jaxckpt._tree.dtypes import HostArray
from jaxckpt._tree.host import whole_values
from jaxckpt._tree.nodes import Array
from jaxckpt.convert._export import hub_folder
from jaxckpt.convert._export.adapter import peft_adapter
from jaxckpt.convert._export.leaves import ExportedLeaves
from jaxckpt.convert._export.tensors import TensorMaker
from jaxckpt.convert._plan.applying import to_leaves
from jaxckpt.convert._plan.checking import fillable_leaves
from jaxckpt.convert._plan.plan import Plan
from jaxckpt.convert._sources.origin import CONFIG, DTYPE_KEYS, SourceOrigin
from jaxckpt.convert._sources.tensors import open_tensors


def save_model(
    folder: Location, plan: Plan, leaves: ExportedLeaves, origin: SourceOrigin, shard_bytes: float
) -> None:
    """Writes every tensor of the source, with LoRA merged."""
    maker = TensorMaker(plan, leaves)
    made = set(maker.names)
    _refuse_leftovers(folder, leaves, [name for name in plan.tensors if name not in made])
    maker.check_ties()
    files = origin.model_files()
    if CONFIG not in files and (folder / CONFIG).is_file():
        files[CONFIG] = (folder / CONFIG).read_bytes()
    with parsing(f"The {CONFIG} for {folder}", "JSON file"):
        config = dict(json.loads(files.get(CONFIG, b"{}")))
    # A loader fills in the other names of a tensor only if the config ties them.
    names = maker.names if config.get("tie_word_embeddings") is False else _once_each(plan, maker)
    nodes = {
        name: Array(plan.tensors[name].shape, maker.dtype(name).name, "numpy")
        for name in _grouped_by_leaf(names, maker)
    }
    widened = [node for name, node in nodes.items() if node.dtype != plan.tensors[name].dtype]
    if widened and config:
        # transformers 5 loads a model in its config's dtype, which would round these tensors.
        widest = max(widened, key=lambda node: node.stored_dtype.itemsize).dtype
        keys = config.keys() & DTYPE_KEYS or DTYPE_KEYS
        files[CONFIG] = hub_folder.json_file(config | dict.fromkeys(keys, widest))
    hub_folder.write_folder(folder, hub_folder.MODEL, nodes, maker.make, files, shard_bytes)
    if CONFIG not in files:
        warn(
            f"{folder} has no {CONFIG}, so transformers cannot load it yet. "
            "Add that file, or pass the original model's folder or Hub id as the source."
        )


def save_adapter(
    folder: Location,
    plan: Plan,
    leaves: ExportedLeaves,
    origin: SourceOrigin,
    converted: Mapping[str, Any],
) -> None:
    """Writes only the LoRA factors. `converted` has the leaves as they were before training."""
    _refuse_leftovers(folder, leaves, [])
    tensors, config = peft_adapter(plan, leaves, TensorMaker(plan, leaves), origin.model_name)
    changed = [
        name
        for name, original in _original_leaves(plan, origin, converted)
        if not np.array_equal(original, leaves.stored(name), equal_nan=True)
    ]
    if changed:
        raise ConversionError(
            f"An adapter has no base weights, but {count(len(changed), 'base weight')} changed "
            f'since the conversion: {some(changed)}. Pass lora="merge" to export them all.'
        )
    # With a config beside it, transformers would take the folder for the base model too.
    files = {name: text for name, text in origin.model_files().items() if name != CONFIG}
    files["adapter_config.json"] = hub_folder.json_file(config)
    nodes = {name: Array(array.shape, array.dtype.name, "numpy") for name, array in tensors.items()}
    hub_folder.write_folder(folder, hub_folder.ADAPTER, nodes, tensors.__getitem__, files, math.inf)


def _refuse_leftovers(folder: Location, leaves: ExportedLeaves, unfilled: list[str]) -> None:
    lora = set(leaves.unmerged_lora())
    rows = [(name, "is a tensor of the source that no leaf fills") for name in unfilled]
    others = []
    for leaf in leaves.unmapped:
        if leaf.name in lora:
            rows.append((leaf.name, "is not in a plain nnx.LoRALinear or nnx.LoRA of the mapping"))
        elif leaf.purpose == "other":
            others.append(leaf.name)
        else:
            rows.append((leaf.name, "has no tensor in the source"))
    if rows:
        raise ConversionError(
            f"The model in {folder} would differ from the JAX model in "
            f"{count(len(rows), 'place')}:\n{columns(rows)}\nConvert from a PyTorch model that has "
            "the same layers, or use to_torch, which leaves these out."
        )
    if others:
        warn(f"These variables are not parameters, and are not exported: {some(others)}.")


def _once_each(plan: Plan, maker: TensorMaker) -> list[str]:
    """Returns one name for each tensor. Of several, Hugging Face stores the module's first."""
    chosen: dict[str, str] = {}
    for name in maker.names:
        first = maker.first_of_tie(name)
        chosen.setdefault(first, name if plan.ordered else first)
    return list(chosen.values())


def _grouped_by_leaf(names: list[str], maker: TensorMaker) -> list[str]:
    """Puts the tensors of a stacked leaf in a row, so that it is fetched from its device once."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        groups.setdefault(tuple(maker.leaves_of(name)), []).append(name)
    return [name for group in groups.values() for name in group]


def _original_leaves(
    plan: Plan, origin: SourceOrigin, converted: Mapping[str, Any]
) -> Iterator[tuple[str, HostArray]]:
    """Yields each leaf as it was converted. It warns instead if that can no longer be known."""
    nodes = {name: Array(r.shape, r.dtype, "numpy") for name, r in plan.recipes.items()}
    # A NumPy leaf may have been changed in place, and a JAX leaf may have been donated.
    values = [converted.get(name) for name in nodes]
    if all(isinstance(value, jax.Array) and not value.is_deleted() for value in values):
        for name, node in nodes.items():
            yield name, whole_values({node: converted[name]}, f"Exporting {name}")[node]
    elif (source := origin.source()) is not None:
        tensors = open_tensors(source, origin.key)
        fillable_leaves(plan, tensors, strict=False, have_values=())
        for name, node in nodes.items():
            yield name, to_leaves(plan, tensors.read, {name: node}, borrowed=False)[name]
    else:
        warn(
            "The adapter is right only if the base weights have not changed since the conversion. "
            "To have that checked, pass the original model's path or Hub id as the source."
        )
