"""Loads a file into a torch module through jaxckpt's reader, which runs no code from the file."""

from typing import Any

from jaxckpt._errors import CheckpointError, ConversionError
from jaxckpt._models.pytorch import is_torch, to_tensor
from jaxckpt.convert._sources.constants import recognise_constant
from jaxckpt.convert._sources.tensors import open_tensors


def fill_module(module: Any, source: Any, key: str | None) -> Any:
    """Loads the tensors of `source`, or those under its `key`, into `module`, and returns it."""
    if not is_torch(module, "nn.Module"):
        raise CheckpointError(f"Expected a torch.nn.Module, not a {type(module).__name__}.")
    own, given = open_tensors(module, None), open_tensors(source, key)
    present = {own.identity(name): name for name in own.nodes if name in given.nodes}
    given.tie({n: present[own.identity(n)] for n in own.nodes if own.identity(n) in present})
    # An old file may hold masks that the current version of the model does not store.
    names = [
        name for name in given.nodes if name in own.nodes or not recognise_constant(given, name)
    ]
    try:
        module.load_state_dict({own.torch_names.get(n, n): to_tensor(given.read(n)) for n in names})
    except RuntimeError as error:
        raise ConversionError(f"{given.label} does not fit the PyTorch module. {error}") from error
    return module
