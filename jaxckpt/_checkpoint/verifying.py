"""A full check of a path, in parts, so that the command can show progress."""

import dataclasses
import functools
from collections.abc import Callable

from jaxckpt._checkpoint.run import Run
from jaxckpt._checkpoint.sources import existing, own_saves, with_source
from jaxckpt._errors import CorruptError
from jaxckpt._formats.files import Options
from jaxckpt._formats.source import Source, read_origins
from jaxckpt._formats.steps import Step, steps_in
from jaxckpt._storage.location import Location, PathLike
from jaxckpt._tree.nodes import arrays


@dataclasses.dataclass(frozen=True)
class Check:
    """The check of one save or one file."""

    place: Location
    run: Callable[[], None]
    still_there: Callable[[], bool] = lambda: True

    def damage(self) -> str | None:
        try:
            self.run()
        except CorruptError as error:
            # Retention in another process may have taken it meanwhile.
            return str(error) if self.still_there() else None
        return None


def checks(path: PathLike, *, trusted: bool) -> list[Check]:
    place = existing(path)
    run = Run(place, trusted=trusted)
    if saves := own_saves(run):
        return [
            Check(save.folder, save.verify, functools.partial(lambda s: s in run.saves(), save))
            for save in saves
        ]
    if steps := steps_in(place):
        return [Check(step.place, functools.partial(_read_step, step)) for step in steps]
    return [Check(place, lambda: with_source(place.path, _read_each, Options(trusted)))]


def _read_step(step: Step) -> None:
    _read_each(Source.of(step.read(), str(step.place)))


def _read_each(source: Source) -> None:
    """Reads one array at a time, so that a file need not fit in memory."""
    if not source.by_array:
        source.read()
        return
    for array in arrays(source.root):
        read_origins(array)
