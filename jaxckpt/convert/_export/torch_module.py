"""Loads a file into a torch module, with jaxckpt's reader, which runs none of its code."""

from typing import Any

from jaxckpt._errors import CheckpointError, ConversionError
from jaxckpt._models.pytorch import is_torch, to_tensor
from jaxckpt.convert._sources.constants import recognise_constant
from jaxckpt.convert._sources.tensors import open_tensors


def fill_module(module: Any, source: Any, key: str | None) -> Any:
    """Loads all of a source's tensors into a torch module, and returns that."""
    if not is_torch(module, "nn.Module"):
        raise CheckpointError(f"Expected a torch.nn.Module, not a {type(module).__name__}.")
    own, given = open_tensors(module, None), open_tensors(source, key)
    present = {own.identity(name): name for name in own.nodes if name in given.nodes}
    given.tie({n: present[own.identity(n)] for n in own.nodes if own.identity(n) in present})
    # Files keep masks that later versions of a model no longer store.
    names = [
        name for name in given.nodes if name in own.nodes or not recognise_constant(given, name)
    ]
    try:
        module.load_state_dict({own.torch_names.get(n, n): to_tensor(given.read(n)) for n in names})
    except RuntimeError as error:
        raise ConversionError(f"{given.label} does not fit the PyTorch module. {error}") from error
    return module
