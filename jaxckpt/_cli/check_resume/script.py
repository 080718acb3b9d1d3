"""Runs the script under test, and collects what `resume_probe` reports from inside it."""

import dataclasses
import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxckpt._compat import processes
from jaxckpt._run import resume_probe

_POLL_SECONDS = 0.02
_LINES_OF_OUTPUT = 20


@dataclasses.dataclass(frozen=True)
class SaveEvent:
    """A save that the script committed.

    Attributes:
        variables: For each of the script's variables at that moment: its kind, a digest of its
            value, and whether the save holds it.
        stops: Whether the script is waiting to be killed after this save.
    """

    run: str
    number: int
    cause: resume_probe.Cause
    variables: dict[str, Any]
    stops: bool


@dataclasses.dataclass(frozen=True)
class KillPoint:
    """The save to kill the script after. The fields are those of `resume_probe.ProbeSettings`."""

    stop_run: str
    stop_number: int
    stop_after: int


@dataclasses.dataclass(frozen=True)
class Execution:
    """The record of one execution of the script.

    Attributes:
        events: In order, a `SaveEvent` for each save and the run's path for each read.
        output: The last lines that the script printed.
    """

    status: int
    events: list[SaveEvent | str]
    output: str

    def saves(self, run: str | None = None) -> list[SaveEvent]:
        return [e for e in self.events if isinstance(e, SaveEvent) and run in (None, e.run)]

    def read_before_saving(self, run: str) -> bool:
        return isinstance(next((e for e in self.events if _is_about(e, run)), None), str)

    @property
    def killed_after(self) -> SaveEvent | None:
        return next((save for save in self.saves() if save.stops), None)


def _is_about(event: SaveEvent | str, run: str) -> bool:
    return Path(event).is_relative_to(run) if isinstance(event, str) else event.run == run


@dataclasses.dataclass(frozen=True)
class Script:
    """The command under test.

    Every execution gets the same folder as `{run}`, because a script may store that path in a save.
    """

    command: Sequence[str]
    scratch: Path
    report: Callable[[str], None]

    @property
    def folder(self) -> Path:
        return self.scratch / "run"

    def reset(self, copy_of: Path | None = None) -> None:
        """Empties the script's folder, or replaces it with a copy of the folder `copy_of`."""
        shutil.rmtree(self.folder, ignore_errors=True)
        if copy_of is None:
            self.folder.mkdir()
        else:
            shutil.copytree(copy_of, self.folder, symlinks=True)

    def execute(self, description: str, stop: KillPoint | None = None) -> Execution:
        """Runs the command until it ends, or until it has made the save `stop`."""
        self.report(f"{description} ...")
        events, output = self.scratch / "events", self.scratch / "output"
        events.write_bytes(b"")
        settings = {"events": str(events), **(dataclasses.asdict(stop) if stop else {})}
        with output.open("wb") as file:
            process = subprocess.Popen(
                [word.replace("{run}", str(self.folder)) for word in self.command],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                env={**os.environ, resume_probe.VARIABLE: json.dumps(settings)},
                start_new_session=True,
            )
        try:
            found = _collect_events(process, events)
        finally:
            # The session includes the script's data workers, and any shell that started it.
            processes.kill_session(process.pid)
            process.wait()
        lines = output.read_text(errors="replace").splitlines()[-_LINES_OF_OUTPUT:]
        return Execution(process.returncode, found, "\n".join(f"  {line:.300}" for line in lines))


def _collect_events(process: subprocess.Popen[bytes], events: Path) -> list[SaveEvent | str]:
    """Reads events until the script has ended or is waiting to be killed."""
    found: list[SaveEvent | str] = []
    with events.open("rb") as file:
        unfinished = b""
        while True:
            has_ended = process.poll() is not None
            *lines, unfinished = (unfinished + file.read()).split(b"\n")
            for event in map(json.loads, lines):
                found.append(event["run"] if event.pop("kind") == "read" else SaveEvent(**event))
                if event.get("stops"):
                    return found
            if has_ended:
                return found
            time.sleep(_POLL_SECONDS)
