"""`save`, `load`, `describe`, `verify` and `latest_run`: whole trees and folders, by path."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxckpt._backends import backend_for_saving
from jaxckpt._checkpoint import background
from jaxckpt._checkpoint.description import Description
from jaxckpt._checkpoint.keep import Keep
from jaxckpt._checkpoint.run import Run
from jaxckpt._checkpoint.sources import existing, with_source
from jaxckpt._checkpoint.state import FIELDS, State, fetch_fields
from jaxckpt._checkpoint.team import ALONE, Team
from jaxckpt._checkpoint.verifying import checks
from jaxckpt._checkpoint.writing import PendingSave
from jaxckpt._errors import CheckpointError, CorruptError, MismatchError, NotFoundError
from jaxckpt._formats import safetensors_file
from jaxckpt._formats.files import Options
from jaxckpt._formats.source import Source
from jaxckpt._storage import commit
from jaxckpt._storage.location import Location, PathLike
from jaxckpt._tree import host
from jaxckpt._tree.fit import Dtypes, Fitting, check_dtypes
from jaxckpt._tree.flatten import flatten, flatten_for_saving
from jaxckpt._tree.placing import Device, check_device, spans_processes


def save(path: PathLike, tree: Any, *, backend: str | None = None) -> None:
    """Saves one pytree in the folder `path`: all or nothing, durably, and under checksums.

    It replaces an earlier `save` there, and refuses a path that holds anything else. A path that
    ends in `.safetensors` becomes one file of that format. In a job of several processes, each
    must make the call for a folder.
    """
    root = Location.of(path)
    if root.name.endswith(".safetensors"):
        if backend is not None:
            raise CheckpointError(f"{root} is a safetensors file, so it takes no backend.")
        export_safetensors(root, tree)
        return
    team, run = Team.of_job(f"the save to {root}"), Run(root)
    chosen = backend_for_saving(backend, root, team.size)

    def capture() -> PendingSave:
        node, live = flatten_for_saving(tree, str(root))
        background.join_saves_at(root)
        if team.leads:
            _check_replaceable(run)
        return PendingSave(root, chosen, {"tree": node}, host.snapshot(live, copy_numpy=False))

    team.together("saving a tree", capture).begin(team, lambda: run.prune(Keep(last=1)))()


def export_safetensors(file: Location, tree: Any) -> None:
    node, live = flatten_for_saving(tree, str(file))
    if file.exists() and not safetensors_file.is_export(file):
        raise _not_replaceable(file, "exists")
    safetensors_file.export(file, node, host.whole_values(live, str(file)))


def _not_replaceable(place: Location, found: str) -> CheckpointError:
    return CheckpointError(
        f"{place} {found}, and jaxckpt.save replaces only its own saves. Use another path."
    )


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
    raise _not_replaceable(run.root, found)


def load(
    path: PathLike,
    like: Any = None,
    *,
    dtypes: Dtypes = "match",
    device: Device = None,
    trusted: bool = False,
) -> Any:
    """Returns the tree at `path`. A run gives its latest save, as a dict of the state's fields.

    Args:
        path: What jaxckpt saved; a pickle, Orbax, Flax, NumPy, safetensors or PyTorch file or
            folder; or `hf://org/name`. The content tells which, not the suffix.
        like: A template, whose containers and shardings the result takes. For a run, it is a
            `State` or a dict of fields, and the fields that it leaves out come back as saved.
        dtypes: `"match"` insists on the template's, `"saved"` keeps the stored ones, and `"cast"`
            converts to the template's.
        device: A device or a sharding for all the arrays, or `"host"` for NumPy. If this or the
            template spans several processes, each must make the call.
        trusted: Whether a pickle that jaxckpt did not write may run code.
    """
    check_dtypes(dtypes)
    check_device(device)
    template = flatten(like, f"The template for {path}")

    def read(source: Source) -> Callable[[], Any]:
        if like is None:
            return source.fetch(source.root, {}, device)
        if source.is_state:
            fields = fetch_fields(source, _as_state(like, source), dtypes, device)
            return (lambda: State(**fields())) if isinstance(like, State) else fields
        fitting = Fitting(dtypes, source.loose)
        root = fitting.fit(source.root, template)
        fitting.check(source.label, "the template", "Without like=, it loads as it was saved.")
        return source.fetch(root, fitting.targets, device)

    team = Team.of_job(f"loading {path}") if spans_processes(template, device) else ALONE
    return with_source(path, read, Options(trusted), team=team)()


def _as_state(like: Any, source: Source) -> State:
    if isinstance(like, State):
        return like
    if isinstance(like, Mapping) and set(like) <= set(FIELDS):
        return State(**like)
    raise MismatchError(
        f"{source.label} is a training state, so like= must be a State or a dict with some of the "
        f'keys {", ".join(FIELDS)}. For weights, pass like={{"params": ...}}.'
    )


def describe(path: PathLike, *, trusted: bool = False) -> Description:
    """Returns the shape, dtype and size of each leaf that `load` would give, reading no arrays."""
    return with_source(path, Description, Options(trusted))


def verify(path: PathLike, *, trusted: bool = False) -> None:
    """Reads all that is stored at `path`, a run's every save and prediction, and checks it.

    Files that jaxckpt did not write may have no checksums; those are checked for being whole.

    Raises:
        CorruptError: Naming each damaged save's file.
    """
    if damage := [found for check in checks(path, trusted=trusted) if (found := check.damage())]:
        raise CorruptError("\n".join(damage))


def latest_run(root: PathLike) -> str:
    """Returns the folder of the most recently saved run at or under `root`."""
    place = existing(root)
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
        if name[0] != "." and not commit.is_ours(name) and not name.endswith(commit.PREDICTIONS):
            # Such as lost+found, or a colleague's folder.
            with contextlib.suppress(PermissionError):
                yield from _runs(folder / name, seen)
