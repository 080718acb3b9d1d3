"""Writes tensors and their config files as a Hugging Face folder."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping

from jaxckpt._errors import CheckpointError, some
from jaxckpt._formats import safetensors_file
from jaxckpt._formats.folders import HUB_FILES
from jaxckpt._storage.location import Location
from jaxckpt._tree.dtypes import HostArray
from jaxckpt._tree.nodes import Array

MODEL, ADAPTER = "model.safetensors", "adapter_model.safetensors"

_INDEX = f"{MODEL}.index.json"
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_METADATA = {"exported_by": "jaxckpt", "format": "pt"}


def write_folder(
    folder: Location,
    file_name: str,
    nodes: Mapping[str, Array],
    make: Callable[[str], HostArray],
    other_files: Mapping[str, bytes],
    max_shard_bytes: float,
) -> None:
    """Writes the tensors, in place of an earlier export. Any other files in the folder stay.

    Args:
        file_name: `MODEL` or `ADAPTER`.
        nodes: The shape and the dtype of each tensor, by name.
        make: Returns a tensor's values. It is called for one tensor at a time.
        other_files: The contents of the config and tokenizer files, by name.
    """
    earlier = _earlier_export(folder, file_name)
    shards = _shards(nodes, max_shard_bytes)
    names = [f"model-{n:05d}-of-{len(shards):05d}.safetensors" for n in range(1, len(shards) + 1)]
    files = dict(zip(names if len(shards) > 1 else [file_name], shards, strict=True))
    folder.make_folder()
    # No file appears until all are written. They then appear in the reverse of this order, so that
    # the file which a loader looks for comes last.
    with contextlib.ExitStack() as stack:
        if len(files) > 1:
            stack.enter_context((folder / _INDEX).replace())(_index(files))
        for name, shard in files.items():
            write = stack.enter_context((file := folder / name).replace())
            safetensors_file.write_tensors(file, write, shard, make, _METADATA)
        for name, content in other_files.items():
            stack.enter_context((folder / name).replace())(content)
        if len(files) > 1:
            # A kill from here on must not leave an index that mixes the shards of two exports.
            (folder / _INDEX).remove()
            folder.sync()
    kept = {*files, _INDEX} if len(files) > 1 else set(files)
    for name in sorted(set(earlier) - kept, reverse=True):
        (folder / name).remove()


def _earlier_export(folder: Location, file_name: str) -> list[str]:
    """Returns the files of weights in the folder. It raises unless they may be replaced."""
    if folder.is_file():
        raise CheckpointError(f"{folder} is a file. save_pretrained writes a folder.")
    found = [name for name in folder.names() if name in HUB_FILES or _SHARD.fullmatch(name)]
    foreign = [
        name
        for name in found
        if name != _INDEX and not safetensors_file.has_metadata(folder / name, _METADATA)
    ]
    if foreign or found == [_INDEX]:
        raise CheckpointError(
            f"{folder} has weights that save_pretrained did not write: {some(foreign or found)}. "
            "Use another folder."
        )
    # transformers would apply an adapter on top of the merged weights beside it.
    if any((name == ADAPTER) != (file_name == ADAPTER) for name in found):
        kind = "a whole model" if file_name == ADAPTER else "an adapter"
        raise CheckpointError(
            f"{folder} holds {kind}, and a model and an adapter cannot share a folder. Use another."
        )
    return found


def _shards(nodes: Mapping[str, Array], max_bytes: float) -> list[dict[str, Array]]:
    """Fills each shard in turn. A tensor above the limit gets a shard of its own."""
    shards: list[dict[str, Array]] = [{}]
    size = 0
    for name, node in nodes.items():
        if shards[-1] and size + node.nbytes > max_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = node
        size += node.nbytes
    return shards


def _index(files: Mapping[str, Mapping[str, Array]]) -> bytes:
    total = sum(node.nbytes for shard in files.values() for node in shard.values())
    weight_map = {name: file for file, shard in files.items() for name in shard}
    return json_file({"metadata": {"total_size": total}, "weight_map": weight_map})


def json_file(value: object) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True).encode() + b"\n"
