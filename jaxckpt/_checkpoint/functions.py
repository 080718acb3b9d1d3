"""`save`, `load`, `describe`, `verify` and `latest_run`: whole trees and folders, by path."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from jaxckpt._backends import backend_for_saving, backend_named
from jaxckpt._checkpoint import background
from jaxckpt._checkpoint.description import Description
from jaxckpt._checkpoint.keep import Keep
from jaxckpt._checkpoint.run import Run, missing_path
from jaxckpt._checkpoint.state import FIELDS, State, restore_fields
from jaxckpt._checkpoint.writing import PendingSave
from jaxckpt._errors import CheckpointError, CorruptError, MismatchError, NotFoundError
from jaxckpt._formats.pickles import pickle_source
from jaxckpt._formats.source import Source
from jaxckpt._storage import commit
from jaxckpt._storage.location import Location, PathLike
from jaxckpt._tree import host
from jaxckpt._tree.assemble import assemble
from jaxckpt._tree.fit import Dtypes, Fitting, check_dtypes
from jaxckpt._tree.flatten import flatten, flatten_for_saving

_T = TypeVar("_T")


def save(path: PathLike, tree: Any, *, backend: str | None = None) -> None:
    """Saves one pytree in the folder `path`: all or nothing, durably, and under checksums.

    It replaces an earlier `save` there, and refuses a path that holds anything else.
    """
    root = Location.of(path)
    backend = backend_for_saving(backend)
    backend_named(backend)
    node, live = flatten_for_saving(tree, str(root))
    background.join_saves_at(root)
    run = Run(root)
    _check_replaceable(run)
    PendingSave(root, backend, {"tree": node}, host.snapshot(live, copy_numpy=False)).commit()
    run.prune(Keep(last=1))


def _check_replaceable(run: Run) -> None:
    saves = run.saves()
    others = [name for name in run.root.names() if name[0] != "." and not commit.is_ours(name)]
    if run.root.is_file():
        found = "is a file"
    elif any(not save.commit or not save.is_single_tree() for save in saves):
        found = "holds a checkpoint that jaxckpt.save did not put there"
    elif others and not saves:
        found = f"holds other files, such as {others[0]}"
    else:
        return
    raise CheckpointError(
        f"{run.root} {found}, and jaxckpt.save replaces only its own saves. Use another path."
    )


def load(
    path: PathLike, like: Any = None, *, dtypes: Dtypes = "match", trusted: bool = False
) -> Any:
    """Returns the tree at `path`. A run gives its latest save, as a dict of the state's fields.

    Args:
        path: A run, one of its saves, what `save` wrote, a four-file folder or a pickle.
        like: A template, whose containers and shardings the result takes. For a run, it is a
            `State` or a dict of fields, and the fields that it leaves out come back as saved.
        dtypes: `"match"` insists on the template's, `"saved"` keeps the stored ones, and `"cast"`
            converts to the template's.
        trusted: Whether a pickle that jaxckpt did not write may run code.
    """
    check_dtypes(dtypes)

    def read(source: Source, is_state: bool) -> Any:
        if like is None:
            return source.load()
        if is_state:
            fields = restore_fields(source, _as_state(like, source), dtypes)
            return State(**fields) if isinstance(like, State) else fields
        fitting = Fitting(dtypes, source.loose)
        root = fitting.fit(source.root, flatten(like, f"The template for {source.label}"))
        fitting.check(source.label, "the template", "Without like=, it loads as it was saved.")
        return assemble(root, source.read(), fitting.targets)

    return with_source(path, read, trusted=trusted)


def _as_state(like: Any, source: Source) -> State:
    if isinstance(like, State):
        return like
    if isinstance(like, Mapping) and set(like) <= set(FIELDS):
        return State(**like)
    raise MismatchError(
        f"{source.label} is a training state, so like= must be a State or a dict with some of the "
        f'keys {", ".join(FIELDS)}. For weights, pass like={{"params": ...}}.'
    )


def with_source(path: PathLike, read: Callable[[Source, bool], _T], *, trusted: bool) -> _T:
    """Returns `read(source, is_state)` of what `path` holds, falling back as a restore does."""
    place = _existing(path)
    if place.is_file():
        return read(pickle_source(place.open(), trusted=trusted), False)
    run = Run(place, trusted=trusted)
    return run.read_latest(lambda save: read(save.source(), not save.is_single_tree()))


def _existing(path: PathLike) -> Location:
    place = Location.of(path)
    background.join_saves_at(place)
    if not place.exists():
        raise missing_path(place)
    return place


def describe(path: PathLike, *, trusted: bool = False) -> Description:
    """Returns the shape, dtype and size of each leaf that `load` would give, reading no arrays."""
    return with_source(path, lambda source, _: Description(source), trusted=trusted)


def verify(path: PathLike, *, trusted: bool = False) -> None:
    """Reads all that is stored at `path`, every save of a run, and checks it.

    Files that jaxckpt did not write may have no checksums; those are checked for being whole.

    Raises:
        CorruptError: Naming each damaged save's file.
    """
    place = _existing(path)
    run = Run(place, trusted=trusted)
    if place.is_file() or not (saves := run.saves()):
        with_source(path, lambda source, _: source.read(), trusted=trusted)
        return
    damage = []
    for save in saves:
        try:
            save.verify()
        except CorruptError as error:
            if save in run.saves():
                damage.append(str(error))
    if damage:
        raise CorruptError("\n".join(damage))


def latest_run(root: PathLike) -> str:
    """Returns the folder of the most recently saved run at or under `root`."""
    place = _existing(root)
    times = {run.root.path: time for run, time in _runs(place, set())}
    if not times:
        raise NotFoundError(f"There is no run under {place}.")
    return max(times, key=times.__getitem__)


def _runs(folder: Location, seen: set[Location]) -> Iterator[tuple[Run, float]]:
    """Yields each run with the time of its latest save."""
    if not folder.is_folder() or folder.resolved() in seen:
        return
    seen.add(folder.resolved())
    run = Run(folder)
    for save in reversed(run.saves()):
        with contextlib.suppress(CorruptError):
            if not save.is_single_tree():
                yield run, save.summary().info.time
                break
    for name in folder.names():
        if not name.startswith(".") and not commit.is_ours(name):
            # Such as lost+found, or a colleague's folder.
            with contextlib.suppress(PermissionError):
                yield from _runs(folder / name, seen)
