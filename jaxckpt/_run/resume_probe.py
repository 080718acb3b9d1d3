"""The part of `jaxckpt check-resume` that runs inside the script under test.

It does nothing unless that command has set the environment variable `VARIABLE`. Then it reports
each save and each read of a run, and pauses the script after the chosen save so that the command
can kill it there. Watching the folder from outside would miss that moment in a fast script.
"""

import dataclasses
import functools
import json
import os
import time
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax

from jaxckpt._compat import processes
from jaxckpt._storage.location import Location

VARIABLE = "JAXCKPT_CHECK_RESUME"
Cause: TypeAlias = Literal["first", "asked", "preempted"]
"""Why a save is made. `first` is the save that `restore_or_save` makes on a fresh start."""

# If the command cannot reach the script, as through a launcher, the script then kills itself.
_SECONDS_UNTIL_KILLED = 5


@dataclasses.dataclass
class ProbeSettings:
    """What the command asks of the script, as JSON in `VARIABLE`.

    Attributes:
        events: The file to which a line of JSON is added for each event.
        stop_run, stop_number: Stop after the first save into that run with this number or more.
        stop_after: How many such saves to let pass first.
    """

    events: str
    stop_run: str | None = None
    stop_number: int = 0
    stop_after: int = 0

    def report(self, **event: Any) -> None:
        with open(self.events, "a") as file:
            file.write(json.dumps(event) + "\n")


@functools.cache
def _settings() -> ProbeSettings | None:
    text = os.environ.get(VARIABLE)
    return ProbeSettings(**json.loads(text)) if text and jax.process_index() == 0 else None


def note_read(run: Location) -> None:
    if (settings := _settings()) is not None:
        settings.report(kind="read", run=run.resolved().path)


def watch_save(
    run: Location, number: int, cause: Cause, find_variables: Callable[[], object]
) -> Callable[[], None]:
    """Records the script's variables now. Returns a function to call when the save is durable."""
    settings = _settings()
    if settings is None:
        return lambda: None
    path, variables = run.resolved().path, find_variables()

    def committed() -> None:
        is_due = path == settings.stop_run and number >= settings.stop_number and cause != "first"
        settings.stop_after -= is_due
        stops = is_due and settings.stop_after < 0
        event = {"number": number, "cause": cause, "variables": variables}
        settings.report(kind="save", run=path, stops=stops, **event)
        if stops:
            time.sleep(_SECONDS_UNTIL_KILLED)
            processes.kill_this_process()

    return committed
