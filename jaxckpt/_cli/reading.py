"""What the commands that read a tree share."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from absl import flags

from jaxckpt._cli.output import UsageError, working
from jaxckpt._errors import CheckpointError
from jaxckpt._formats.files import ReadOptions
from jaxckpt._formats.source import Source, read_origins, refuse_unreadable
from jaxckpt._processes.group import SINGLE_PROCESS
from jaxckpt._run.opening import existing, with_source
from jaxckpt._run.run import Run
from jaxckpt._tree.dtypes import HostArray
from jaxckpt._tree.nodes import Array

_T = TypeVar("_T")
_CHUNK = 1 << 20


def define_step(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "step", None, 'Which save of a run: a number or "best".', flag_values=values
    )


def with_chosen_source(path: str, values: flags.FlagValues, read: Callable[[Source], _T]) -> _T:
    """Like `with_source`, for the save that `--step` picks."""
    if values.step in (None, "latest"):
        return with_source(path, read, ReadOptions(values.trusted))
    which = which_save(values.step, "--step")
    run = Run(existing(path), trusted=values.trusted)
    if not run.saves():
        raise CheckpointError(f"--step picks a save of a run, and {run.root} is not one.")
    return run.read_chosen(
        lambda: run.chosen(which), lambda save: read(save.source()), SINGLE_PROCESS
    )


def which_save(text: str, argument: str) -> str | int:
    if text in ("best", "latest"):
        return text
    if not text.removeprefix("-").isdecimal():
        raise UsageError(f'{argument} takes a number or "best", not {text!r}.')
    return int(text)


def array_reader(source: Source) -> Callable[[Array], HostArray]:
    """Returns a function from a leaf to its values. It reads one at a time where it can."""
    refuse_unreadable(source.root, source.label)
    if source.by_array:
        return lambda array: read_origins(array)[array]
    with working("Reading"):
        return source.read().__getitem__


def is_numeric(array: HostArray) -> bool:
    return array.dtype.kind not in "SUMm"


def wide_chunks(array: HostArray) -> Iterator[HostArray]:
    """Yields the values in pieces, as float64 or complex128."""
    wide: Any = np.complex128 if jnp.issubdtype(array.dtype, jnp.complexfloating) else np.float64
    for chunk in chunks(array):
        yield chunk.astype(wide)


def chunks(array: HostArray) -> Iterator[HostArray]:
    flat = array.reshape(-1)
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))
