"""Finds the predictions of a given name and step in a run's folder."""

import dataclasses
import unicodedata
from collections.abc import Iterator
from typing import Any, TypeAlias

from jaxckpt._compat import paths
from jaxckpt._errors import CheckpointError, CorruptError, NotFoundError, choices, some, warn
from jaxckpt._plain_data import from_record, whole_number
from jaxckpt._run.opening import existing
from jaxckpt._run.run import missing_path
from jaxckpt._storage import commit, drafts, manifest
from jaxckpt._storage.checksums import digest
from jaxckpt._storage.commit import PREDICTIONS, Commit
from jaxckpt._storage.locating import locate
from jaxckpt._storage.location import Location, PathLike

# Opening a table must not cost a read of all of a large pickle beside it.
_SIGNATURE_BYTES = 256 << 10

WriterTag: TypeAlias = list[Any]
"""Identifies a draft in a job of several processes. Its manifest stores the tag as `share`.

A process's own draft has `[process index, process count, attempt]`, where the attempt is a
timestamp that all processes of one launch agree on. The draft that merges them has `["all"]`.
"""


@dataclasses.dataclass(frozen=True)
class PredictionStore:
    """The location of the predictions of one name and step.

    `<run>/<name>.predictions` has a folder for each result, which is a committed table, and for
    each draft, which is an unfinished one. `<run>/<name>.pkl` is where `PickleWriter` writes.
    """

    run: Location
    name: str
    step: int | None

    @staticmethod
    def of(path: PathLike, name: str, step: int | None = None) -> "PredictionStore":
        """Validates a user's arguments. It does not touch the file system."""
        run = locate(path)
        cause = isinstance(name, str) and run.is_local and paths.why_reserved(f"{name}.pkl")
        if cause:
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
        """Refuses a name that this file system cannot tell apart from one already stored.

        macOS and Windows ignore case, so writing `"Test"` would replace the results of `"test"`.
        """
        for suffix in (PREDICTIONS, ".pkl") if self.run.is_local else ():
            if not (self.run / f"{self.name}{suffix}").exists():
                continue
            folder = self.run
            for part in paths.with_slashes(f"{self.name}{suffix}").split("/"):
                other = _other_spelling(part, folder.names())
                if other:
                    raise CheckpointError(
                        f"Writing {self.name!r} would replace the predictions in {folder / other}, "
                        "because this file system ignores case. Use that spelling to replace "
                        "them, or choose another name."
                    )
                folder /= part

    def results(self) -> list[Commit]:
        """Returns the results of this step, oldest first."""
        return [found for found in commit.commits(self.root) if step_of(found) == self.step]

    def drafts(self) -> list[Commit]:
        """Returns the drafts of this step, oldest first."""
        return [found for found in drafts.unfinished(self.root) if step_of(found) == self.step]

    def resumable(self) -> Iterator[tuple[Commit, WriterTag | None]]:
        """Yields the flushed drafts that are newer than the last result, newest first."""
        done = max((result.order for result in self.results()), default=0)
        for found in reversed(self.drafts()):
            if found.order > done and (found.folder / drafts.PROGRESS).exists():
                yield found, manifest.Manifest(found.folder, drafts.PROGRESS).summary.get("share")

    def chosen(self) -> Commit | None:
        """Returns the result that a reader opens, or None if the reader should open the pickle.

        With no step, that is the result that has no step, or else the one of the highest step.
        File times play no part, since copying a run changes them.
        """
        found = self.results()
        if self.step is None:
            found = found or sorted(commit.commits(self.root), key=lambda result: result.number)
            if self.pickle.is_file() and (not found or self._pickle_supersedes(found[-1])):
                return None
        if not found:
            raise self._not_found()
        return found[-1]

    def _pickle_supersedes(self, result: Commit) -> bool:
        if result.flag_file("superseded").exists():
            return True
        try:
            superseded = manifest.Manifest(result.folder).summary.get("supersedes")
        except CorruptError:
            return False  # Opening the table reports the damage.
        if superseded != self.pickle_signature():
            warn(
                f"Both {self.pickle} and {result.folder} hold predictions named {self.name!r}, and "
                "nothing records which replaced the other. The table is read, and the pickle is "
                "ignored. Delete or rename the one that is out of date."
            )
        return False

    def pickle_signature(self) -> list[Any] | None:
        """Returns the pickle's size and a checksum of its two ends, or None if there is none."""
        if not self.pickle.is_regular():
            return None
        file = self.pickle.open()
        starts = (0, max(0, file.size - _SIGNATURE_BYTES))
        return [file.size, digest(b"".join(file.read(at, _SIGNATURE_BYTES) for at in starts))]

    def mark_superseded(self) -> None:
        """Records that the pickle has been written in place of the tables that exist now."""
        for result in commit.commits(self.root):
            result.set_flag("superseded", True)

    def _not_found(self) -> NotFoundError:
        sought = f"{self.name}{PREDICTIONS} or {self.name}.pkl"
        if not self.run.exists():
            return NotFoundError(f"There is no {sought}: {missing_path(self.run)}")
        if self.drafts():
            return NotFoundError(f"{self} was never closed. Finish it with resume=True.")
        steps = [str(step_of(found)) for found in commit.commits(self.root)]
        if steps:
            return NotFoundError(f"{self} does not exist. Its steps are {some(steps, 20)}.")
        pickles = [name.removesuffix(".pkl") for name in self.run.names() if name.endswith(".pkl")]
        names = [*_stored_names(self.run), *pickles]
        advice = f" {choices(self.name, names)}" if names else ""
        return NotFoundError(f"{self.run} has no {sought}.{advice}")


def _other_spelling(name: str, listed: list[str]) -> str | None:
    """Returns the listed name that differs from `name` only in case, if `name` is not listed."""
    # Some macOS file systems list an accented letter as two code points.
    name, *others = (unicodedata.normalize("NFC", text) for text in (name, *listed))
    if name in others:
        return None
    return next((other for other in others if other.casefold() == name.casefold()), None)


def step_of(found: Commit) -> int | None:
    return found.number if found.unit == "step" else None


def _stored_names(run: Location) -> list[str]:
    below = [root.path.removeprefix(run.path) for root in commit.prediction_roots(run)]
    return [paths.with_slashes(path).lstrip("/").removesuffix(PREDICTIONS) for path in below]


@dataclasses.dataclass(frozen=True)
class PredictionInfo:
    """One finished table of predictions, as `list_predictions` describes it.

    Attributes:
        name: The name that was given to `PredictionWriter`.
        step: The step that was given to the writer, or None.
        rows: The number of rows.
        metadata: The metadata that was given to the writer.
        path: The folder that holds the Arrow files.
        time: When the table was committed, in seconds since the Unix epoch.
        fingerprint: The fingerprint of the weights, if the writer was given a `Checkpoint`.

    Example:
        >>> with jaxckpt.PredictionWriter("runs/a", "eval", metadata={"seed": 1}) as writer:
        ...     writer.append({"labels": [0, 1, 1]})
        >>> (info,) = jaxckpt.list_predictions("runs/a")
        >>> info.rows, info.metadata
        (3, {'seed': 1})
    """

    name: str
    step: int | None
    rows: int
    metadata: dict[str, Any]
    path: str
    time: float
    fingerprint: str | None = None


def list_predictions(path: PathLike, name: str | None = None) -> list[PredictionInfo]:
    """Lists the tables that `PredictionWriter` has finished in a run, without reading any rows.

    Pickles are not listed. A table whose manifest is damaged is left out, with a warning.

    Args:
        path: The run's folder, or its URL.
        name: Lists only the tables of this name.

    Returns:
        A `PredictionInfo` for each table. Those of one name are together, in order of step.

    Example:
        >>> for step in (100, 200):
        ...     with jaxckpt.PredictionWriter("runs/a", "eval_val", step=step) as writer:
        ...         writer.append({"labels": [0, 1]})
        >>> [(info.name, info.step) for info in jaxckpt.list_predictions("runs/a")]
        [('eval_val', 100), ('eval_val', 200)]
    """
    run = existing(path)
    names = _stored_names(run) if name is None else [name]
    return [info for each in names for info in _infos(path, each)]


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
            # A result that a writer has just replaced is gone, and not damaged.
            if newest[step] in commit.commits(root):
                warn(f"Leaving out predictions that are damaged: {error}")
            continue
        fingerprint = record.summary.get("fingerprint")
        yield PredictionInfo(
            name, step, rows, from_record(metadata), folder.path, time, fingerprint
        )
