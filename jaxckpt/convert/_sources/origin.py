"""Where a conversion's tensors came from, and the config and tokenizer files that go with them."""

import contextlib
import dataclasses
import fnmatch
import itertools
import json
import os
import weakref
from typing import Any

from jaxckpt._formats import hub
from jaxckpt._formats.folders import HUB_FILES
from jaxckpt._formats.parsing import MAX_HEADER, check_header_size
from jaxckpt._models.pytorch import is_torch
from jaxckpt._storage.locating import locate
from jaxckpt._storage.location import Location

CONFIG = "config.json"
DTYPE_KEYS = frozenset({"dtype", "torch_dtype"})

_MODEL_FILES = (
    *(CONFIG, "generation_config.json", "*processor_config.json", "normalizer.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.spm", "*.tiktoken", "chat_template.*"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece*.model"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py"),
)


@dataclasses.dataclass(frozen=True)
class SourceOrigin:
    """The `source` and `key` of a conversion. It keeps no tensor in memory.

    Attributes:
        path: The absolute path or the Hub id, if the source is one.
        module: The torch module, if the source is one, for as long as the user holds it.
        configs: That module's config files, by name.
        model_name: What `from_pretrained` takes to load the source, if that is known.
    """

    key: str | None = None
    path: str | None = None
    module: "weakref.ref[Any] | None" = None
    configs: dict[str, bytes] = dataclasses.field(default_factory=dict)
    model_name: str | None = None

    @staticmethod
    def of(source: Any, key: str | None) -> "SourceOrigin":
        if hub.is_hub_id(source):
            return SourceOrigin(key, source, model_name=hub.repository_of(source))
        if isinstance(source, str | os.PathLike):
            place = locate(source)
            folder = _model_folder(place)
            name = folder.path if folder.is_local and folder.is_folder() else None
            return SourceOrigin(key, place.path, model_name=name)
        if not is_torch(source, "nn.Module"):
            return SourceOrigin()
        part = _unwrapped(source if key is None else source.get_submodule(key))
        name = getattr(part, "name_or_path", None) or None
        return SourceOrigin(key, None, weakref.ref(source), _config_files(part), name)

    def source(self) -> Any:
        """Returns what `open_tensors` takes to read the source again, or None if it is gone."""
        if self.path is None:
            return self.module and self.module()
        return self.path if hub.is_hub_id(self.path) or locate(self.path).exists() else None

    def model_files(self) -> dict[str, bytes]:
        """Returns the config and tokenizer files, by name."""
        # A folder's config describes the whole model, and not the part that `key` picks.
        if self.path is None or self.key is not None:
            return dict(self.configs)
        if hub.is_hub_id(self.path):
            folder = hub.download_beside(self.path, _MODEL_FILES)
        else:
            folder = _model_folder(locate(self.path))
        files = {}
        for name in folder.names():
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in _MODEL_FILES):
                check_header_size(folder / name, (folder / name).size())
                files[name] = (folder / name).read_bytes(MAX_HEADER)
        return files


def _model_folder(place: Location) -> Location:
    """Returns the folder of a file that has a Hugging Face name, and any other place as it is."""
    return place.parent if place.name in HUB_FILES else place


def _config_files(module: Any) -> dict[str, bytes]:
    """Returns the files that a module of `transformers` would save beside its weights."""
    configs = {}
    for name in ("config", "generation_config"):
        config: Any = getattr(module, name, None)
        # A config that holds objects has no file, which must not stop the conversion.
        with contextlib.suppress(TypeError, ValueError):
            if hasattr(config, "to_json_string"):
                configs[f"{name}.json"] = json.loads(config.to_json_string())
    if (fields := configs.get(CONFIG)) is not None:
        fields["architectures"] = [type(module).__name__]
        # The config keeps the dtype that the module was loaded in, even after a cast.
        for parameter in itertools.islice(module.parameters(), 1):
            dtype = str(parameter.dtype).removeprefix("torch.")
            fields |= dict.fromkeys(fields.keys() & DTYPE_KEYS, dtype)
    return {name: json.dumps(each, indent=2).encode() + b"\n" for name, each in configs.items()}


def _unwrapped(module: Any) -> Any:
    """Returns the model inside the wrappers of `torch.compile` and `DataParallel`."""
    while (names := [name for name, _ in module.named_children()]) in (["module"], ["_orig_mod"]):
        module = getattr(module, names[0])
    return module
