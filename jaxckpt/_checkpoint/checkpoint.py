"""`Checkpoint`: a training state, and the folder that keeps its saves."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Self

from jaxckpt._backends import backend_named
from jaxckpt._checkpoint import state as states
from jaxckpt._checkpoint.history_table import history_html
from jaxckpt._checkpoint.last_step import LastStepSnapshot
from jaxckpt._checkpoint.preemption import SignalHandler, jax_says_stop, signal_numbers
from jaxckpt._checkpoint.restoring import RestoreRequest, follow, template_from
from jaxckpt._checkpoint.saver import Saver, saves_of_run
from jaxckpt._checkpoint.schedule import Schedule
from jaxckpt._errors import CheckpointError
from jaxckpt._plain_data import is_mapping
from jaxckpt._processes.group import DEFAULT_TIMEOUT, ProcessGroup, check_timeout
from jaxckpt._run import background, resume_probe, user_actions
from jaxckpt._run.info import SaveInfo
from jaxckpt._run.keep import Keep
from jaxckpt._run.run import Run, not_abandoned
from jaxckpt._run.saves import Save
from jaxckpt._storage.locating import locate
from jaxckpt._storage.location import PathLike
from jaxckpt._tree.fit import Dtypes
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
        check_finite: Whether `save` refuses a state that shows a divergence.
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
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self._run = Run(locate(path), trusted=trusted)
        if backend is not None:
            backend_named(backend)
        if not isinstance(keep, Keep | None):
            raise CheckpointError(f"keep must be a Keep, such as Keep(last=3), not {keep!r}.")
        if config is not None and not is_mapping(config):
            raise CheckpointError(f"config must be a ConfigDict or a dict, not {config!r}.")
        check_timeout(timeout)
        self._timeout = timeout
        self._schedule = Schedule(every_steps, every_seconds)
        self._signals = SignalHandler(signal_numbers(signals))
        self._is_paced = every_steps is not None or every_seconds is not None
        self._preempted = False
        self._path = os.path.expanduser(os.fspath(path))
        self._keep = keep
        self._saver = Saver(self._run, backend, keep, config, check_finite)
        self._state = states.State()
        self._restored: SaveInfo | None = None
        self._last_step = LastStepSnapshot()

    def __repr__(self) -> str:
        return f"Checkpoint({self._path!r})"

    def _repr_html_(self) -> str:
        return history_html(self._run, self._keep, repr(self))

    def __enter__(self) -> Self:
        if not self._signals.is_on:
            self._preempted = False
        self._signals.start()
        return self

    def __exit__(self, kind: type[BaseException] | None = None, *exception: object) -> None:
        try:
            try:
                self.wait()
            finally:
                if self._signals.caught is not None and self._last_step.has_unsaved_step:
                    self._save_last_step(has_failed=kind is not None)
        finally:
            self._last_step = LastStepSnapshot()
            self._signals.stop()

    def _save_last_step(self, *, has_failed: bool) -> None:
        """Saves for a loop that ended after a signal, and before `maybe_save` could answer it."""
        group = self._group("a save")
        # If the loop simply ended, the other processes may have had no signal, and go on.
        if has_failed or group.size == 1:
            self._preempted = self._last_step.save(self._saver, group, self._run.root)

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
        if self._signals.caught is not None and not self._is_paced:
            # This loop will never answer the signal, so it must not be kept alive any longer.
            self.wait()
            self._signals.pass_on()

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
        votes = [[self._signals.caught is not None, self._schedule.is_due_by_time()]]
        if self._signals.is_on or self._schedule.seconds is not None:
            votes = self._group("maybe_save").all_gather_fast(votes[0])
        is_preempted, is_due = map(any, zip(*votes, strict=True))
        is_preempted = jax_says_stop() or is_preempted
        if is_preempted:
            try:
                self.wait()
            finally:
                # An earlier save's failure must not cost the last chance to make one.
                self._save(metrics, wait=True, cause="preempted")
                self._signals.answer()
                self._preempted = True
        elif is_due := self._schedule.is_due_by_step(self._state) or is_due:
            self._save(metrics, wait=wait)
        elif self._signals.is_on:
            self._last_step.note(self._state)
        return is_preempted or is_due

    @property
    def preempted(self) -> bool:
        """Whether `maybe_save` has answered a signal. The state is safe: the loop should end."""
        return self._preempted

    def _group(self, task: str) -> ProcessGroup:
        return ProcessGroup.of_all(f"{task} in {self._run.root}", self._timeout)

    def _save(
        self, metrics: Mapping[str, Any] | None, *, wait: bool, cause: resume_probe.Cause = "asked"
    ) -> None:
        number = self._saver.save(
            self._group("a save"), self._state, metrics, wait=wait, cause=cause
        )
        self._last_step.forget()
        self._schedule.restart(number)

    def wait(self) -> None:
        """Blocks until the save in flight is durable, and raises its failure if it failed."""
        self._saver.wait()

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
        and shardings and must have its keys, shapes and dtypes. NNX objects, `jax.Ref`s, iterators
        and random generators in it are updated in place, so the loop's own names stay right.

        Args:
            which: `"latest"` (the last committed), `"best"` or a number. If the latest save is
                damaged, the one before is used, with a warning.
            only: The fields, or paths such as `"params/encoder"`, to read besides `epoch` and
                `step`. The other leaves keep their values.
            dtypes: `"match"` insists on the template's, `"saved"` keeps the stored ones, and
                `"cast"` converts to the template's.
            device: A device or a sharding for all the arrays, or `"host"` for NumPy.

        Raises:
            NotFoundError: If there is no such save.
            CorruptError: If it is damaged.
            MismatchError: If it does not fit the fields that are set.
        """
        return self._restore(
            which, RestoreRequest.of(self._state, only, dtypes, device, in_place=True)
        )

    def _restore(
        self, which: str | int, request: RestoreRequest, *, abandon_later: bool = False
    ) -> states.State:
        self.wait()
        group, run = self._group("a restore"), self._run
        group.broadcast("restoring", lambda: bool(self._saves()))
        if isinstance(which, str) and which == "latest":
            result = run.read_latest(request.read, group)
        else:
            result = run.read_chosen(lambda: run.chosen(which, self._keep), request.read, group)

        def roll_back() -> None:
            if abandon_later:
                group.broadcast(
                    "rolling back", lambda: len(user_actions.roll_back(run, result.info.path))
                )

        result.fill(self._state, group, roll_back)
        self._restored = result.info
        self._last_step.forget()
        self._saver.note_restore(result)
        self._schedule.restart(result.info.step)
        return self._state

    def rollback(
        self, which: str | int, *, dtypes: Dtypes = "match", device: Device = None
    ) -> states.State:
        """Restores a save, abandons those that were committed after it, and returns `.state`.

        From then on, and for every reader of the run, an abandoned save is never the latest or the
        best. The next save deletes it, unless it is pinned. The arguments are as for `restore`.
        """
        request = RestoreRequest.of(self._state, None, dtypes, device, in_place=True)
        return self._restore(which, request, abandon_later=True)

    def pin(self, which: str | int) -> None:
        """Protects a save from every policy, `prune` and `delete`. `which` is as for `restore`."""
        self._curate(user_actions.pin, which)

    def unpin(self, which: str | int) -> None:
        """Leaves a pinned save to retention again. `which` is as for `restore`."""
        self._curate(user_actions.unpin, which)

    def delete(self, which: str | int) -> None:
        """Deletes a save, unless it is pinned. `which` is as for `restore`."""
        self._curate(user_actions.delete, which)

    def _curate(self, action: Callable[[Run, object, Keep | None], Save], which: object) -> None:
        def act() -> None:
            self._saves()
            action(self._run, which, self._keep)

        self.wait()
        self._group(action.__name__).broadcast(action.__name__, act)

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
        request = RestoreRequest.of(self._state, only, dtypes, device, in_place=False)
        return follow(self._run, self._saves, request, self._group("following"), timeout, poll)

    def restore_or_save(self, init: Callable[[], states.State] | None = None) -> states.State:
        """Restores the latest save if the folder has any, else saves. Returns `.state`.

        It never starts afresh over something damaged, half copied or another program's, but raises.

        Args:
            init: Returns the first state. On a resume it is only traced, for the shapes, dtypes and
                shardings, so memory never holds two states. The fields and extras that it leaves
                unset come from `.state`.
        """
        if init is not None and not callable(init):
            raise CheckpointError(
                f"init must be a function that returns a State, not {init!r:.60}."
            )
        self.wait()
        group = self._group("restore_or_save")
        # Better now than after the first hours of training.
        self._saver.backend_for(group)
        if group.broadcast("looking for a save", self._can_resume):
            template = self._state
            if init is not None:
                template = group.run_on_all(
                    "tracing init", lambda: template_from(init, self._state)
                )
            return self._restore(
                "latest", RestoreRequest.of(template, None, "match", None, in_place=True)
            )
        if init is not None:
            for name, value in states.fields_of(states.completed(init(), self._state)).items():
                setattr(self._state, name, value)
        self._save(None, wait=True, cause="first")
        self._restored = None
        return self._state

    def _can_resume(self) -> bool:
        if not (saves := self._saves()) and (found := self._run.foreign_content()):
            raise CheckpointError(f"{found} To start afresh beside them, call save() too.")
        return bool(saves)

    def history(self) -> list[SaveInfo]:
        """Returns the kept saves, oldest first, without reading any array."""
        _, summaries = self._run.listing(self._saves(), fresh=True)
        return [summary.info for summary in summaries.values()]

    def _saves(self) -> list[Save]:
        return saves_of_run(self._run)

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
        for save, summary in reversed(not_abandoned(self._run.summaries()).items()):
            if save.commit and summary.info.backend == "pickle":
                return os.path.join(self._path, save.folder.name, name)
        return os.path.join(self._path, name)
