"""`Checkpoint`: a training state, and the folder that keeps its saves."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Self

from jaxckpt._backends import backend_for_saving, backend_named
from jaxckpt._checkpoint import background
from jaxckpt._checkpoint import state as states
from jaxckpt._checkpoint.history_table import history_html
from jaxckpt._checkpoint.info import SaveInfo, is_mapping, to_record
from jaxckpt._checkpoint.keep import Keep, metrics_record
from jaxckpt._checkpoint.preemption import Watch, signal_numbers
from jaxckpt._checkpoint.restoring import Request, follow
from jaxckpt._checkpoint.run import Run, stored_keep
from jaxckpt._checkpoint.saves import Save
from jaxckpt._checkpoint.schedule import Schedule
from jaxckpt._checkpoint.slips import Slips
from jaxckpt._checkpoint.team import TIMEOUT, Team, check_timeout
from jaxckpt._checkpoint.writing import PendingSave
from jaxckpt._errors import CheckpointError, columns, count
from jaxckpt._storage.location import Location, PathLike
from jaxckpt._tree import host
from jaxckpt._tree.fit import Dtypes
from jaxckpt._tree.flatten import flatten_for_saving
from jaxckpt._tree.nodes import Branch
from jaxckpt._tree.placing import Device


class Checkpoint:
    """A training state that can be saved to a folder, and restored from it.

    Set the fields of `.state`, call `restore_or_save()`, and then `save()` as training goes on.
    Within a `with` block it catches preemption signals for `maybe_save`, and on leaving it waits
    for the save in flight. In a job of several processes, each must make the same calls.

    Args:
        path: The run's folder, or its URL. No file is touched until it is used.
        backend: For saving: `"pickle"`, the default in one process, or `"orbax"`, the default in
            several. Reading detects it.
        keep: Which saves stay. By default, the policy stored with the run, else `Keep()`.
        config: A ConfigDict or dict, stored as JSON with each save.
        check_finite: Whether `save` refuses a state that holds NaN or infinity.
        trusted: Whether pickles that jaxckpt did not write may run code when they are read.
        every_steps: Makes `maybe_save` save at each multiple of this number.
        every_seconds: Makes `maybe_save` save this long after the last save.
        signals: Signals that announce preemption besides SIGTERM, such as `"SIGUSR1"`.
        timeout: How many seconds a process waits for the others, at any one point.
    """

    State = states.State

    def __init__(
        self,
        path: PathLike = "./",
        *,
        backend: str | None = None,
        keep: Keep | None = None,
        config: Any = None,
        check_finite: bool = False,
        trusted: bool = False,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        signals: int | str | Iterable[int | str] = (),
        timeout: float = TIMEOUT,
    ) -> None:
        self._run = Run(Location.of(path), trusted=trusted)
        if backend is not None:
            backend_named(backend)
        if not isinstance(keep, Keep | None):
            raise CheckpointError(f"keep must be a Keep, such as Keep(last=3), not {keep!r}.")
        if config is not None and not is_mapping(config):
            raise CheckpointError(f"config must be a ConfigDict or a dict, not {config!r}.")
        check_timeout(timeout)
        self._timeout = timeout
        self._schedule = Schedule(every_steps, every_seconds)
        self._watch = Watch(signal_numbers(signals))
        self._is_paced = every_steps is not None or every_seconds is not None
        self._preempted = False
        self._path = os.path.expanduser(os.fspath(path))
        self._backend = backend
        self._keep = keep
        self._config = config
        self._check_finite = check_finite
        self._state = states.State()
        self._restored: SaveInfo | None = None
        self._unread: set[str] = set()
        self._job: background.Job | None = None
        self._slips = Slips(self._run.root)

    def __repr__(self) -> str:
        return f"Checkpoint({self._path!r})"

    def _repr_html_(self) -> str:
        return history_html(self._run, self._keep, repr(self))

    def __enter__(self) -> Self:
        if not self._watch.is_on:
            self._preempted = False
        self._watch.start()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.wait()
        finally:
            self._watch.stop()

    @property
    def state(self) -> states.State:
        """What `save` writes and `restore` fills."""
        return self._state

    @state.setter
    def state(self, state: states.State) -> None:
        if not isinstance(state, states.State):
            raise CheckpointError(
                f"A Checkpoint holds a jaxckpt.State, not a {type(state).__name__}. Put it in one: "
                "State(params=..., step=...). For a tree with no history, use jaxckpt.save."
            )
        self._state = state

    @property
    def restored(self) -> SaveInfo | None:
        """The save that was last restored, or None after a fresh start."""
        return self._restored

    def save(
        self,
        state: states.State | None = None,
        *,
        metrics: Mapping[str, Any] | None = None,
        wait: bool = True,
    ) -> None:
        """Saves the state, all or nothing, numbered by its `step`, else its `epoch`, else 0.

        Args:
            state: Becomes `.state` first, for loops that rebind it.
            metrics: Numbers to store with the save, and to rank it by.
            wait: If false, return once the values are captured, and write in the background. The
                arrays may be changed or donated at once. The next `save`, `restore` or `wait`
                raises a failure, and the interpreter finishes the save before it exits.
        """
        if state is not None:
            self.state = state
        self._save(metrics, wait=wait)
        if self._watch.caught is not None and not self._is_paced:
            # This loop will never answer the signal, so it must not be kept alive any longer.
            self.wait()
            self._watch.pass_on()

    def maybe_save(
        self,
        state: states.State | None = None,
        *,
        metrics: Mapping[str, Any] | None = None,
        wait: bool = True,
    ) -> bool:
        """Saves if `every_steps` or `every_seconds` says so, or a signal came. Returns if it did.

        After a signal it waits whatever `wait` is, and sets `.preempted`. The arguments are as for
        `save`.
        """
        if state is not None:
            self.state = state
        self._is_paced = True
        votes = [[self._watch.caught is not None, self._schedule.is_due_by_time()]]
        if self._watch.is_on or self._schedule.seconds is not None:
            votes = self._team("maybe_save").poll(votes[0])
        is_preempted, is_due = map(any, zip(*votes, strict=True))
        if is_preempted:
            try:
                self.wait()
            finally:
                # An earlier save's failure must not cost the last chance to make one.
                self._slips.forget_last()
                self._save(metrics, wait=True)
                self._watch.answer()
                self._preempted = True
        elif is_due := self._schedule.is_due_by_step(self._state) or is_due:
            self._save(metrics, wait=wait)
        return is_preempted or is_due

    @property
    def preempted(self) -> bool:
        """Whether `maybe_save` has answered a signal. The state is safe: the loop should end."""
        return self._preempted

    def _team(self, task: str) -> Team:
        return Team.of_job(f"{task} in {self._run.root}", self._timeout)

    def _save(self, metrics: Mapping[str, Any] | None, *, wait: bool) -> None:
        self.wait()
        team = self._team("a save")
        backend = backend_for_saving(self._backend, self._run.root, team.size)
        wait = not backend_named(backend).prepare() or wait or not background.can_start()
        pending = team.together("saving", lambda: self._capture(team, backend, metrics, not wait))
        write = pending.begin(
            team, lambda: self._run.prune(pending.keep or Keep(), pending.protected)
        )
        self._unread = set()

        def finish() -> None:
            self._slips.committed(write())

        if wait:
            finish()
        else:
            self._job = background.Job(self._run.root, finish)
        self._schedule.restart(pending.number)

    def _capture(
        self, team: Team, backend: str, metrics: Mapping[str, Any] | None, copy_numpy: bool
    ) -> PendingSave:
        """Does all the refusing and warning, before anything is written."""
        root, state = self._run.root, self._state
        tree, live = flatten_for_saving(states.fields_of(state), str(root))
        assert isinstance(tree, Branch)
        if unread := sorted(name for name in self._unread if not states.is_set(state, name)):
            raise CheckpointError(
                f"Saving to {root} would drop {', '.join(unread)}, which restore(only=...) did not "
                "read. Restore or set them first."
            )
        unit, number = states.number_of(state)
        # Only the first process commits and prunes, so the others need not know the run.
        earlier = self._run.summaries(self._saves()) if team.leads else {}
        keep = self._keep or stored_keep(earlier) or Keep()
        record = metrics_record(metrics, keep)
        data = host.snapshot(live, copy_numpy=copy_numpy)
        if self._check_finite and (bad := host.non_finite(tree, data)):
            raise CheckpointError(
                f"Not saving {unit} {number} to {root}: NaN or infinity in "
                f"{count(len(bad), 'place')}:\n{columns(bad)}\nThe earlier saves are unchanged."
            )
        if team.leads:
            self._slips.check_repeat(number, live.values())
            self._slips.check_metric(keep, record, earlier)
        return PendingSave(
            root,
            backend,
            {str(name): node for name, node in tree.children.items()},
            data,
            unit,
            number,
            epoch=to_record(state.epoch),
            metrics=record,
            config=to_record(self._config),
            keep=keep,
            protected=self._slips.check_earlier_run(number, earlier),
        )

    def wait(self) -> None:
        """Blocks until the save in flight is durable, and raises its failure if it failed."""
        if self._job is not None:
            self._job.finish()

    def restore(
        self,
        which: str | int = "latest",
        *,
        only: Collection[str] | None = None,
        dtypes: Dtypes = "match",
        device: Device = None,
    ) -> states.State:
        """Fills `.state` in place, all or nothing, and returns it.

        A field that is already set is the template for its stored value, which takes its containers
        and shardings and must have its keys, shapes and dtypes.

        Args:
            which: `"latest"` (the last committed), `"best"` or a number. If the latest save is
                damaged, the one before is used, with a warning.
            only: The fields to read, besides `epoch` and `step`.
            dtypes: `"match"` insists on the template's, `"saved"` keeps the stored ones, and
                `"cast"` converts to the template's.
            device: A device or a sharding for all the arrays, or `"host"` for NumPy.

        Raises:
            NotFoundError: If there is no such save.
            CorruptError: If it is damaged.
            MismatchError: If it does not fit the fields that are set.
        """
        request = Request.of(self._state, only, dtypes, device)
        self.wait()
        team = self._team("a restore")
        team.lead("restoring", lambda: bool(self._saves()))
        if isinstance(which, str) and which == "latest":
            result = self._run.read_latest(request.read, team)
        else:
            result = self._run.read_chosen(lambda: self._choose(which), request.read, team)
        for name, value in result.values().items():
            setattr(self._state, name, value)
        self._restored, self._unread = result.info, result.unread
        self._slips.restored()
        self._schedule.restart(result.info.step)
        return self._state

    def follow(
        self,
        *,
        only: Collection[str] | None = None,
        dtypes: Dtypes = "match",
        device: Device = None,
        timeout: float | None = None,
        poll: float = 1.0,
    ) -> Iterator[tuple[SaveInfo, states.State]]:
        """Yields the latest save of a live run, and then each new one as it is committed.

        `.state` is the template, and stays as it is. A save that retention deletes before it has
        been read is passed over, and so is a damaged one, with a warning.

        Args:
            only, dtypes, device: As for `restore`.
            timeout: Ends after so many seconds of waiting for a new save. By default, never.
            poll: The seconds between two looks at the folder.
        """
        request = Request.of(self._state, only, dtypes, device)
        return follow(self._run, self._saves, request, self._team("following"), timeout, poll)

    def _choose(self, which: str | int) -> Save:
        if isinstance(which, str) and which == "best":
            return self._run.best(self._keep)
        if (number := states.whole_number(which)) is None:
            raise CheckpointError(f'restore takes "latest", "best" or a number, not {which!r}.')
        return self._run.numbered(number)

    def restore_or_save(self) -> states.State:
        """Restores the latest save if the folder has any, else saves. Returns `.state`.

        It never starts afresh over something damaged, half copied or another program's, but raises.
        """
        self.wait()
        team = self._team("restore_or_save")
        # Better now than after the first hours of training.
        backend_for_saving(self._backend, self._run.root, team.size)
        if team.lead("looking for a save", self._can_resume):
            return self.restore()
        self._save(None, wait=True)
        self._restored = None
        return self._state

    def _can_resume(self) -> bool:
        if not (saves := self._saves()) and (found := self._run.foreign_content()):
            raise CheckpointError(f"{found} To start afresh beside them, call save() too.")
        return bool(saves)

    def history(self) -> list[SaveInfo]:
        """Returns the kept saves, oldest first, without reading any array."""
        return [s.info for s in self._run.summaries(self._saves(), fresh=True).values()]

    def _saves(self) -> list[Save]:
        """Lists the run once this process's saves into it are done, and checks that it is one."""
        background.join_saves_at(self._run.root)
        if self._run.root.is_file():
            raise CheckpointError(
                f"{self._run.root} is a file, and a Checkpoint needs a folder. "
                "To read one file, use jaxckpt.load."
            )
        saves = self._run.saves()
        if saves and saves[-1].is_single_tree():
            raise CheckpointError(
                f"{self._run.root} holds one tree from jaxckpt.save, not a run. "
                "Read it with jaxckpt.load, or use another folder."
            )
        return saves

    @property
    def path(self) -> str:
        """The run's folder, as it was given."""
        return self._path

    @property
    def params_file(self) -> str:
        """`params.pkl` of the latest pickle save, else at the run's root."""
        return self._file("params.pkl")

    @property
    def model_state_file(self) -> str:
        """`model_state.pkl` of the latest pickle save, else at the run's root."""
        return self._file("model_state.pkl")

    @property
    def optimizer_state_file(self) -> str:
        """`optimizer_state.pkl` of the latest pickle save, else at the run's root."""
        return self._file("optimizer_state.pkl")

    @property
    def epoch_file(self) -> str:
        """`epoch.pkl` of the latest pickle save, else at the run's root."""
        return self._file("epoch.pkl")

    def _file(self, name: str) -> str:
        background.join_saves_at(self._run.root)
        for save, summary in reversed(self._run.summaries().items()):
            if save.commit and summary.info.backend == "pickle":
                return os.path.join(self._path, save.folder.name, name)
        return os.path.join(self._path, name)
