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
    """A committed save. `variables` is as `script_variables` gives them."""

    run: str
    number: int
    cause: resume_probe.Cause
    variables: dict[str, Any]
    stops: bool


@dataclasses.dataclass(frozen=True)
class Stop:
    """The save to kill the script after. The fields are those of `resume_probe.ProbeSettings`."""

    stop_run: str
    stop_number: int
    stop_after: int


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One start of the script.

    Attributes:
        events: Its saves and, as bare paths, its reads of runs, in order.
        output: The end of what it printed.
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
    """A command. Every attempt gets the same folder, since a script may store its own path."""

    command: Sequence[str]
    scratch: Path
    say: Callable[[str], None]

    @property
    def folder(self) -> Path:
        return self.scratch / "run"

    def reset(self, copy_of: Path | None = None) -> None:
        """Empties the folder, or makes it a copy of another."""
        shutil.rmtree(self.folder, ignore_errors=True)
        if copy_of is None:
            self.folder.mkdir()
        else:
            shutil.copytree(copy_of, self.folder, symlinks=True)

    def attempt(self, doing: str, stop: Stop | None = None) -> Attempt:
        self.say(f"{doing} ...")
        events, output = self.scratch / "events", self.scratch / "output"
        events.write_bytes(b"")
        orders = {"events": str(events), **(dataclasses.asdict(stop) if stop else {})}
        with output.open("wb") as file:
            process = subprocess.Popen(
                [word.replace("{run}", str(self.folder)) for word in self.command],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                env={**os.environ, resume_probe.VARIABLE: json.dumps(orders)},
                start_new_session=True,
            )
        found: list[SaveEvent | str] = []
        try:
            _watch(process, events, found)
        finally:
            # With its data workers, and with the shell that may have started it.
            processes.kill_session(process.pid)
            process.wait()
        lines = output.read_text(errors="replace").splitlines()[-_LINES_OF_OUTPUT:]
        return Attempt(process.returncode, found, "\n".join(f"  {line:.300}" for line in lines))


def _watch(process: subprocess.Popen[bytes], events: Path, found: list[SaveEvent | str]) -> None:
    """Collects events until the script has ended, or waits to be killed."""
    with events.open("rb") as file:
        unfinished = b""
        while True:
            has_ended = process.poll() is not None
            *lines, unfinished = (unfinished + file.read()).split(b"\n")
            for event in map(json.loads, lines):
                found.append(event["run"] if event.pop("kind") == "read" else SaveEvent(**event))
                if event.get("stops"):
                    return
            if has_ended:
                return
            time.sleep(_POLL_SECONDS)
