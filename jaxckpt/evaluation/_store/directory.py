"""Where a run's predictions lie, and which of them a name and a step mean."""

import dataclasses
import unicodedata
from collections.abc import Iterator
from typing import Any

from jaxckpt._compat import paths
from jaxckpt._errors import CheckpointError, CorruptError, NotFoundError, choices, some, warn
from jaxckpt._plain_data import from_record, whole_number
from jaxckpt._run.opening import existing
from jaxckpt._run.run import missing_path
from jaxckpt._storage import commit, drafts, manifest
from jaxckpt._storage.commit import PREDICTIONS, Commit
from jaxckpt._storage.locating import locate
from jaxckpt._storage.location import Location, PathLike


@dataclasses.dataclass(frozen=True)
class PredictionStore:
    """The predictions of one name: `<run>/<name>.predictions`, and `<run>/<name>.pkl`."""

    run: Location
    name: str
    step: int | None

    @staticmethod
    def of(path: PathLike, name: str, step: Any = None) -> "PredictionStore":
        run = locate(path)
        if isinstance(name, str) and run.is_local and (cause := paths.why_reserved(f"{name}.pkl")):
            raise CheckpointError(f"{name!r} cannot name predictions in {path}: {cause}.")
        if not isinstance(name, str) or not paths.stays_inside(name) or "\0" in name:
            raise CheckpointError(f"{name!r} is not the name of a file within {path}.")
        if step is not None and whole_number(step) is None:
            raise CheckpointError(f"step must be an integer, not {step!r}.")
        return PredictionStore(run, name, None if step is None else whole_number(step))

    def __str__(self) -> str:
        return f"{self.run / self.name}{'' if self.step is None else f' (step {self.step})'}"

    @property
    def root(self) -> Location:
        return self.run / f"{self.name}{PREDICTIONS}"

    @property
    def pickle(self) -> Location:
        return self.run / f"{self.name}.pkl"

    def check_writable(self) -> None:
        """Refuses a name that this file system takes for another that is stored already.

        macOS and Windows ignore case, so writing `"Test"` would replace the results of `"test"`.
        """
        for suffix in (PREDICTIONS, ".pkl") if self.run.is_local else ():
            if not (self.run / f"{self.name}{suffix}").exists():
                continue
            folder = self.run
            for part in paths.with_slashes(f"{self.name}{suffix}").split("/"):
                if other := _other_spelling(part, folder.names()):
                    raise CheckpointError(
                        f"Writing {self.name!r} would replace the predictions in {folder / other}, "
                        "because this file system ignores case. Use that spelling to replace "
                        "them, or choose another name."
                    )
                folder /= part

    def results(self) -> list[Commit]:
        """Returns those of this step, oldest first."""
        return [found for found in commit.commits(self.root) if step_of(found) == self.step]

    def drafts(self) -> list[Commit]:
        return [found for found in drafts.unfinished(self.root) if step_of(found) == self.step]

    def resumable(self) -> Iterator[tuple[Commit, Any]]:
        """Yields the flushed drafts since the last result, newest first, each with its `share`."""
        done = max((result.order for result in self.results()), default=0)
        for found in reversed(self.drafts()):
            if found.order > done and (found.folder / drafts.PROGRESS).exists():
                yield found, manifest.Manifest(found.folder, drafts.PROGRESS).summary.get("share")

    def newest(self) -> Commit | None:
        """Returns the result to read, or None if that is the pickle."""
        found = self.results() or (commit.commits(self.root) if self.step is None else [])
        if self.step is None and self.pickle.is_file():
            if not found:
                return None
            record = found[-1].folder / manifest.NAME
            if record.exists() and self.pickle.modified() > record.modified():
                return None
        if not found:
            raise self._not_found()
        return found[-1]

    def _not_found(self) -> NotFoundError:
        sought = f"{self.name}{PREDICTIONS} or {self.name}.pkl"
        if not self.run.exists():
            return NotFoundError(f"There is no {sought}: {missing_path(self.run)}")
        if self.drafts():
            return NotFoundError(f"{self} was never closed. Finish it with resume=True.")
        if steps := [str(step_of(found)) for found in commit.commits(self.root)]:
            return NotFoundError(f"{self} does not exist. Its steps are {some(steps, 20)}.")
        pickles = [name.removesuffix(".pkl") for name in self.run.names() if name.endswith(".pkl")]
        names = [*_names(self.run), *pickles]
        advice = f" {choices(self.name, names)}" if names else ""
        return NotFoundError(f"{self.run} has no {sought}.{advice}")


def _other_spelling(name: str, listed: list[str]) -> str | None:
    """Returns the listed name that differs from `name` only in case, if `name` is not listed."""
    # Some of Apple's file systems list an accent apart from its letter.
    name, *others = (unicodedata.normalize("NFC", text) for text in (name, *listed))
    if name in others:
        return None
    return next((other for other in others if other.casefold() == name.casefold()), None)


def step_of(found: Commit) -> int | None:
    return found.number if found.unit == "step" else None


def _names(run: Location) -> list[str]:
    below = [root.path.removeprefix(run.path) for root in commit.prediction_roots(run)]
    return [paths.with_slashes(path).lstrip("/").removesuffix(PREDICTIONS) for path in below]


@dataclasses.dataclass(frozen=True)
class PredictionInfo:
    """One stored result. `path` is the folder of its Arrow files; `time` is seconds since 1970."""

    name: str
    step: int | None
    rows: int
    metadata: dict[str, Any]
    path: str
    time: float


def list_predictions(path: PathLike, name: str | None = None) -> list[PredictionInfo]:
    """Returns what `PredictionWriter` has finished in a run, by name and step. Reads no rows."""
    run = existing(path)
    return [info for n in (_names(run) if name is None else [name]) for info in _infos(path, n)]


def _infos(path: PathLike, name: str) -> Iterator[PredictionInfo]:
    root = PredictionStore.of(path, name).root
    newest = {step_of(found): found for found in commit.commits(root)}
    for step in sorted(newest, key=lambda step: (step is None, step)):
        folder = newest[step].folder
        try:
            record = manifest.Manifest(folder)
            with record.parsing():
                rows, metadata, time = (record.summary[key] for key in ("rows", "metadata", "time"))
        except CorruptError as error:
            if newest[step] in commit.commits(root):
                warn(f"Leaving out predictions that are damaged: {error}")
            continue
        yield PredictionInfo(name, step, rows, from_record(metadata), folder.path, time)
