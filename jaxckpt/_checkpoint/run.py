"""A folder of saves: listing them, choosing one to read, and deleting the expired."""

import difflib
import logging
from collections.abc import Callable, Collection
from typing import TypeVar

from jaxckpt._checkpoint.keep import Keep, expired, ranked
from jaxckpt._checkpoint.saves import FourFiles, ManagerStep, OwnSave, Save, Summary
from jaxckpt._checkpoint.team import ALONE, Team
from jaxckpt._errors import CheckpointError, CorruptError, NotFoundError, choices, warn
from jaxckpt._formats.folders import foreign_checkpoints
from jaxckpt._formats.steps import steps_in
from jaxckpt._storage import commit, manifest
from jaxckpt._storage.location import Location

_T = TypeVar("_T")
_LOG = logging.getLogger("jaxckpt")


class Run:
    """The saves in one folder. Anything else in it is left alone."""

    def __init__(self, root: Location, *, trusted: bool = False) -> None:
        self.root = root
        self._trusted = trusted
        # Committed folders never change, so a long run need not read them again at each save.
        self._commits: dict[str, commit.Commit] = {}
        self._own: dict[str, Save] = {}
        self._summaries: dict[Save, Summary] = {}
        self._fits: dict[ManagerStep, bool] = {}
        self._damaged: set[str] = set()

    def saves(self) -> list[Save]:
        """Returns the saves, damaged ones too, oldest first."""
        if any(place.name.endswith(commit.PREDICTIONS) for place in (self.root, self.root.parent)):
            raise CheckpointError(
                f"{self.root} holds predictions. Read them with PredictionReader."
            )
        names = self.root.names()
        commits = commit.commits_among(self.root, names, self._commits)
        # A live run may have replaced every listed save before its manifest was looked for.
        while not commits and any(map(commit.is_ours, names)):
            before, names = names, self.root.names()
            if names == before:
                break
            commits = commit.commits_among(self.root, names, self._commits)
        own = {name: self._own.get(name) or OwnSave(c.folder, c) for name, c in commits.items()}
        self._commits, self._own = commits, own
        saves, others = list(own.values()), [name for name in names if name not in own]
        if commit.Commit.at(self.root) or manifest.is_in(self.root):
            return [OwnSave(self.root), *saves] if self.root.is_folder() else []
        if FourFiles.are_in(others):
            return [FourFiles(self.root, trusted=self._trusted), *saves]
        return [*self._manager_steps(others), *saves]

    def _manager_steps(self, names: list[str]) -> list[ManagerStep]:
        """Returns the steps of an Orbax manager in this folder, if they hold states."""
        try:
            found = [step for step in steps_in(self.root, names) if step.place.is_folder()]
        except PermissionError:
            return []
        if len({step.prefix for step in found}) != 1:
            return []
        saves = [ManagerStep(step.place, step=step) for step in found]
        if saves[-1] not in self._fits:
            self._fits[saves[-1]] = saves[-1].fits_a_state()
        return saves if self._fits[saves[-1]] else []

    def summaries(
        self, saves: list[Save] | None = None, *, fresh: bool = False
    ) -> dict[Save, Summary]:
        """Returns the saves whose manifests are sound, oldest first.

        Args:
            saves: The result of `saves()`, if it is at hand.
            fresh: Whether to read every manifest again, and warn of those that are damaged.
        """
        found = {}
        for save in self.saves() if saves is None else saves:
            try:
                cached = None if fresh else self._summaries.get(save)
                found[save] = cached or save.summary()
            except CorruptError as error:
                if fresh and save in self.saves():
                    warn(f"Leaving out {save.label()}, which is damaged: {error}")
        self._summaries = dict(found) if not fresh else {}
        return found

    def agreed(self, team: Team, choose: Callable[[], Save | None]) -> Save | None:
        """Returns, in every process, the save that the first one chooses."""
        if team.size == 1:
            return choose()
        # Each process may have the run under a path of its own.
        name = team.lead(
            "choosing a save", lambda: (s := choose()) and s.folder.path[len(self.root.path) + 1 :]
        )
        if name is None:
            return None
        folder = self.root / name if name else self.root
        if name and (found := commit.Commit.at(folder)):
            return OwnSave(folder, found)
        saves = team.together("listing saves", self.saves)
        return next((save for save in saves if save.folder == folder), OwnSave(folder))

    def read_if_kept(self, save: Save, read: Callable[[Save], _T], team: Team) -> list[_T]:
        """Returns `[read(save)]`, or `[]` if retention in another process took the save first."""
        try:
            return [team.together("reading a save", lambda: read(save))]
        except (CorruptError, FileNotFoundError) as error:
            if not team.lead("listing saves", lambda: save in self.saves()):
                return []
            if isinstance(error, CorruptError):
                self._damaged.add(save.folder.path)
            raise

    def read_chosen(self, choose: Callable[[], Save], read: Callable[[Save], _T], team: Team) -> _T:
        """Returns `read` of the chosen save, and chooses again if that is replaced meanwhile."""
        while save := self.agreed(team, choose):
            for result in self.read_if_kept(save, read, team):
                return result
        raise self.not_found()

    def read_latest(self, read: Callable[[Save], _T], team: Team = ALONE) -> _T:
        """Returns `read` of the newest save that is not damaged, and warns of those that are."""
        damage: dict[Save, CorruptError] = {}

        def newest() -> Save | None:
            return next((save for save in reversed(self.saves()) if save not in damage), None)

        while save := self.agreed(team, newest):
            try:
                results = self.read_if_kept(save, read, team)
            except CorruptError as error:
                damage[save] = error
                continue
            for result in results:
                for other, cause in damage.items():
                    warn(f"{other.label()} is damaged, so {save.label()} is used instead: {cause}")
                return result
        if len(damage) == 1:
            raise next(iter(damage.values()))
        if damage:
            causes = "\n".join(f"  {cause}" for cause in damage.values())
            raise CorruptError(f"Every save in {self.root} is damaged:\n{causes}")
        raise self.not_found()

    def numbered(self, number: int) -> Save:
        """Returns the newest commit of that number."""
        saves = self.saves()
        for save in reversed(saves):
            if save.number() == number:
                return save
        if not saves:
            raise self.not_found()
        numbers = [str(n) for n in sorted({save.number() for save in saves})]
        shown = numbers if len(numbers) <= 20 else [*numbers[:5], "...", *numbers[-15:]]
        raise NotFoundError(f"{self.root} has no save {number}. It has {', '.join(shown)}.")

    def best(self, keep: Keep | None) -> Save:
        """Returns the best save by `keep`, or by the stored policy if that names no metric."""
        summaries = self.summaries(fresh=True)
        if not self.saves():
            raise self.not_found()
        policies = [keep, *(summary.keep for summary in reversed(summaries.values()))]
        if (keep := next((k for k in policies if k and k.metric), None)) is None:
            raise NotFoundError(
                f"{self.root} has no best save, because it has no metric to go by. "
                'Pass keep=Keep(best=1, metric="...").'
            )
        infos = [summary.info for summary in summaries.values()]
        if not (order := ranked(infos, keep)):
            others = {name for info in infos for name in info.metrics} - {keep.metric}
            advice = f" {choices(keep.metric, sorted(map(str, others)))}" if others else ""
            raise NotFoundError(f"No save in {self.root} has a value for {keep.metric!r}.{advice}")
        return next(save for save, summary in summaries.items() if summary.info is order[0])

    def not_found(self) -> NotFoundError:
        if not self.root.exists():
            return missing_path(self.root)
        return NotFoundError(self.foreign_content() or f"There is no checkpoint in {self.root}.")

    def foreign_content(self) -> str | None:
        """Says what other programs' checkpoints lie here, and how to load them, if any do."""
        found = foreign_checkpoints(self.root)
        return found and (
            f"{self.root} holds {found}, and no State to resume from. Read them with "
            "jaxckpt.load(path, like=...), set the state's fields from the result, and call save()."
        )

    def expired(self, keep: Keep, protected: Collection[str] = ()) -> list[Save]:
        """Returns the committed saves that neither `keep` nor `protected` spares."""
        summaries, spared = self.summaries(), {(self.root / name).path for name in protected}
        saves = {s.folder.path: s for s in summaries if s.commit and s.folder.path not in spared}
        infos = [s.info for s in summaries.values() if s.info.path in saves]
        found = expired(infos, keep)
        if self._damaged:
            # A save that failed a checksum must not take the place of a sound one.
            sound = [info for info in infos if info.path not in self._damaged]
            found = [info for info in found if info.path in self._damaged] + expired(sound, keep)
        return [saves[info.path] for info in found]

    def prune(self, keep: Keep, protected: Collection[str] = ()) -> None:
        """Deletes the expired saves. The new save is durable, so a failure is only logged."""
        try:
            found = self.expired(keep, protected)
            # Another job's save is in flight until its marker goes, even with a manifest.
            busy = commit.in_use(self.root) if found else ()
            for save in found:
                if save.folder not in busy:
                    delete_if_sound(save)
        except (OSError, CheckpointError) as error:
            _LOG.warning("Could not delete the old saves of %s: %s", self.root, error)


def stored_keep(summaries: dict[Save, Summary]) -> Keep | None:
    """Returns the policy of the newest save that has one."""
    return next((summary.keep for summary in reversed(summaries.values()) if summary.keep), None)


def delete_if_sound(save: Save) -> None:
    """Deletes a committed save, unless its manifest has been damaged since it was listed."""
    assert save.commit is not None
    try:
        save.summary()
    except CorruptError:
        return
    commit.delete(save.commit)


def missing_path(path: Location) -> NotFoundError:
    """Returns the error for a path that does not exist, with the likeliest one that does."""
    absent = path
    while absent.parent != absent and not absent.parent.exists():
        absent = absent.parent
    try:
        close = difflib.get_close_matches(absent.name, absent.parent.names(), n=1)
    except PermissionError:
        close = []
    advice = f" Did you mean {absent.parent / close[0]}?" if close else ""
    return NotFoundError(f"{path} does not exist.{advice}")
