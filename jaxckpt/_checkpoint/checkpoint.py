"""`Checkpoint`: a training state, and the folder that keeps its saves."""

import os
from collections.abc import Collection, Mapping
from typing import Any, Self

from jaxckpt._backends import backend_for_saving, backend_named
from jaxckpt._checkpoint import background
from jaxckpt._checkpoint import state as states
from jaxckpt._checkpoint.history_table import history_html
from jaxckpt._checkpoint.info import SaveInfo, from_record, is_mapping, to_record
from jaxckpt._checkpoint.keep import Keep
from jaxckpt._checkpoint.run import Run
from jaxckpt._checkpoint.saves import Save
from jaxckpt._checkpoint.slips import Slips
from jaxckpt._checkpoint.writing import PendingSave
from jaxckpt._errors import CheckpointError, columns, count
from jaxckpt._storage.location import Location, PathLike
from jaxckpt._tree import host
from jaxckpt._tree.fit import Dtypes, check_dtypes
from jaxckpt._tree.flatten import flatten_for_saving
from jaxckpt._tree.nodes import Branch


class Checkpoint:
    """A training state that can be saved to a folder, and restored from it.

    Set the fields of `.state`, call `restore_or_save()`, and then `save()` as training goes on.
    Used as a context manager, it waits for the save in flight on leaving.

    Args:
        path: The run's folder. No file is touched until it is used.
        backend: `"pickle"` (the default) or `"orbax"`, for saving. Reading detects it.
        keep: Which saves stay. By default, the policy stored with the run, else `Keep()`.
        config: A ConfigDict or dict, stored as JSON with each save.
        check_finite: Whether `save` refuses a state that holds NaN or infinity.
        trusted: Whether pickles that jaxckpt did not write may run code when they are read.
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
    ) -> None:
        self._run = Run(Location.of(path), trusted=trusted)
        if backend is not None:
            backend_named(backend)
        if not isinstance(keep, Keep | None):
            raise CheckpointError(f"keep must be a Keep, such as Keep(last=3), not {keep!r}.")
        if config is not None and not is_mapping(config):
            raise CheckpointError(f"config must be a ConfigDict or a dict, not {config!r}.")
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
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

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
        self.wait()
        backend = backend_for_saving(self._backend)
        wait = not backend_named(backend).prepare() or wait or not background.can_start()
        pending = self._capture(backend, metrics, copy_numpy=not wait)

        def write() -> None:
            pending.commit()
            self._slips.committed()
            self._run.prune(pending.keep or Keep(), pending.protected)

        if wait:
            write()
        else:
            self._job = background.Job(self._run.root, write)

    def _capture(
        self, backend: str, metrics: Mapping[str, Any] | None, *, copy_numpy: bool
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
        self._saves()
        earlier = self._run.summaries()
        keep = self._keep or self._run.stored_keep() or Keep()
        record = _metrics_record(metrics, keep)
        data = host.snapshot(live, copy_numpy=copy_numpy)
        if self._check_finite and (bad := host.non_finite(tree, data)):
            raise CheckpointError(
                f"Not saving {unit} {number} to {root}: NaN or infinity in "
                f"{count(len(bad), 'place')}:\n{columns(bad)}\nThe earlier saves are unchanged."
            )
        self._slips.check_repeat(number, live.values())
        self._slips.check_metric(keep, record, earlier)
        protected = self._slips.check_earlier_run(number, earlier)
        self._unread = set()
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
            protected=protected,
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

        Raises:
            NotFoundError: If there is no such save.
            CorruptError: If it is damaged.
            MismatchError: If it does not fit the fields that are set.
        """
        check_dtypes(dtypes)
        fields = states.fields_to_read(only)
        self.wait()
        self._saves()

        def read(save: Save) -> tuple[dict[str, Any], SaveInfo, set[str]]:
            unread = set() if only is None else save.filled_fields() - set(fields)
            values = states.restore_fields(save.source(fields), self._state, dtypes)
            return values, save.summary().info, unread

        if isinstance(which, str) and which == "latest":
            values, self._restored, self._unread = self._run.read_latest(read)
        else:
            values, self._restored, self._unread = read(self._choose(which))
        for name, value in values.items():
            setattr(self._state, name, value)
        self._slips.restored()
        return self._state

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
        if self._saves():
            return self.restore()
        if found := self._run.foreign_content():
            raise CheckpointError(f"{found} To start afresh beside them, call save() too.")
        self.save()
        self._restored = None
        return self._state

    def history(self) -> list[SaveInfo]:
        """Returns the kept saves, oldest first, without reading any array."""
        self._saves()
        return [summary.info for summary in self._run.summaries(fresh=True).values()]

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


def _metrics_record(metrics: Mapping[str, Any] | None, keep: Keep) -> dict[str, Any]:
    if metrics is not None and not is_mapping(metrics):
        raise CheckpointError(f'metrics must be a dict, such as {{"loss": 0.1}}, not {metrics!r}.')
    record: dict[str, Any] = to_record({} if metrics is None else metrics)
    ranked_by = from_record(record.get(keep.metric or ""))
    if not isinstance(ranked_by, int | float | None):
        raise CheckpointError(
            f"Saves are ranked by the metric {keep.metric!r}, so it must be one number, "
            f"not {ranked_by!r:.80}."
        )
    return record
