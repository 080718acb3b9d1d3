"""The commands that take a run and one of its saves: `pin`, `unpin`, `rm` and `rollback`."""

from collections.abc import Callable
from typing import Any

from absl import flags

from jaxckpt._checkpoint.saver import saves_of_run
from jaxckpt._cli.output import print_json, say, working
from jaxckpt._cli.reading import which_save
from jaxckpt._errors import count
from jaxckpt._run import user_actions
from jaxckpt._run.opening import existing
from jaxckpt._run.run import Run
from jaxckpt._run.saves import Save


class _Command:
    """Has what the module of any other command has."""

    def __init__(self, name: str, text: str, act: Callable[[Run, Any], tuple[Save, str]]) -> None:
        self.USAGE = f"{name} RUN STEP"
        self.__doc__ = f'{text}\n\nSTEP is a number, "best" or "latest".'
        self._act = act

    def define_flags(self, values: flags.FlagValues) -> None:
        pass

    def run(self, values: flags.FlagValues, path: str, step: str) -> int:
        which, found = which_save(step, "STEP"), Run(existing(path), trusted=values.trusted)
        saves_of_run(found)
        save, message = self._act(found, which)
        if values.json:
            print_json({"step": save.number(), "path": save.folder.path, "done": message})
        else:
            say(message)
        return 0


def _pin(run: Run, which: Any) -> tuple[Save, str]:
    save = user_actions.pin(run, which)
    return save, f"Pinned {save.folder}"


def _unpin(run: Run, which: Any) -> tuple[Save, str]:
    save = user_actions.unpin(run, which)
    return save, f"Unpinned {save.folder}" if save.pinned else f"{save.folder} was not pinned."


def _rm(run: Run, which: Any) -> tuple[Save, str]:
    save = user_actions.delete(run, which)
    return save, f"Deleted {save.folder}"


def _rollback(run: Run, which: Any) -> tuple[Save, str]:
    save = run.chosen(which)
    # Sound saves must not be abandoned in favour of a damaged one.
    with working("Verifying"):
        save.verify()
    abandoned = user_actions.roll_back(run, save.folder.path)
    return save, f"The latest save is now {save.folder}. Abandoned {count(len(abandoned), 'save')}."


COMMANDS = (
    _Command("pin", "Protects a save from retention, prune and rm.", _pin),
    _Command("unpin", "Leaves a pinned save to retention again.", _unpin),
    _Command("rm", "Deletes one save, unless it is pinned.", _rm),
    _Command("rollback", "Makes a save the latest, and abandons those after it.", _rollback),
)
