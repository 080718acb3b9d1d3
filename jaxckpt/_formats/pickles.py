"""The entry point for reading pickles that other programs wrote.

`pickle_parser` turns the bytes into records without running anything. `pickle_resolver` turns the
records into values, using the rules in `pickle_arrays` and `pickle_containers`.
"""

import pickle
from typing import Any

import jax

from jaxckpt._errors import CheckpointError, UnsafePickleError
from jaxckpt._formats import pickle_arrays, pickle_containers
from jaxckpt._formats.pickle_parser import ParsedPickle, PickleGlobal, parse
from jaxckpt._formats.pickle_resolver import Resolver, Rule
from jaxckpt._formats.source import Source
from jaxckpt._storage.location import Reader

_RULES = pickle_arrays.RULES | pickle_containers.RULES


def find_rule(name: PickleGlobal) -> Rule | None:
    """Returns the rule that replaces a call to `name`, or None if `name` is not allowed."""
    return _RULES.get(name) or pickle_containers.library_rule(name)


def read_pickle(reader: Reader, *, trusted: bool, parsed: ParsedPickle | None = None) -> Any:
    """Returns a pickle's value, in which arrays may be lazy.

    Args:
        reader: The file.
        trusted: Whether to fall back to Python's unpickler if the file names a global with no rule.
        parsed: The result of `parse(reader)`, if the caller already has it.
    """
    try:
        return Resolver(reader, find_rule).run(parsed or parse(reader))
    except UnsafePickleError:
        if not trusted:
            raise
    reader.stream.seek(0)
    try:
        return _TrustingUnpickler(reader.stream, encoding="latin1").load()
    except OSError:
        raise
    except Exception as error:
        # The file parsed, so it is not corrupt. Usually a class that it needs is not installed.
        raise CheckpointError(f"{reader.location} could not be unpickled: {error!r}.") from error


def pickle_source(reader: Reader, *, trusted: bool) -> Source:
    return Source.of(read_pickle(reader, trusted=trusted), str(reader.location))


class _TrustingUnpickler(pickle.Unpickler):
    """Python's unpickler, extended to find the names that JAX, Haiku and optax have since moved."""

    def find_class(self, module: str, name: str) -> Any:
        wanted = PickleGlobal(module, name)
        if wanted in pickle_arrays.JAX_ARRAY_BUILDERS:
            return _jax_array
        if wanted in pickle_arrays.SCALAR_TYPES:
            return pickle_arrays.SCALAR_TYPES[wanted].type
        if wanted in pickle_containers.HAIKU_MAPPINGS:
            return dict
        return pickle_containers.optax_state_class(wanted) or super().find_class(module, name)


def _jax_array(function: Any, args: Any, state: Any, aval: Any) -> Any:
    """Rebuilds a pickled JAX array. It stays a NumPy array if JAX would narrow its dtype."""
    array = function(*args)
    array.__setstate__(state)
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array
    return jax.device_put(array.item() if aval.get("weak_type") and not array.ndim else array)
