"""`jaxckpt pin`, `unpin`, `rm` and `rollback`, which each act on one save of a run."""

from absl import flags

from jaxckpt._cli.output import busy_bar, print_json, print_line
from jaxckpt._cli.reading import parse_step
from jaxckpt._errors import count
from jaxckpt._run import user_actions
from jaxckpt._run.opening import existing
from jaxckpt._run.run import Run
from jaxckpt._run.saves import Save


def pin(values: flags.FlagValues, path: str, step: str) -> int:
    save = user_actions.pin(*_run_and_step(values, path, step))
    return _report(values, save, f"Pinned {save.folder}")


def unpin(values: flags.FlagValues, path: str, step: str) -> int:
    save = user_actions.unpin(*_run_and_step(values, path, step))
    message = f"Unpinned {save.folder}" if save.pinned else f"{save.folder} was not pinned."
    return _report(values, save, message)


def remove(values: flags.FlagValues, path: str, step: str) -> int:
    save = user_actions.delete(*_run_and_step(values, path, step))
    return _report(values, save, f"Deleted {save.folder}")


def roll_back(values: flags.FlagValues, path: str, step: str) -> int:
    run, which = _run_and_step(values, path, step)
    save = run.chosen(which)
    # Intact saves must not be abandoned in favour of a damaged one.
    with busy_bar("Verifying"):
        save.verify()
    abandoned = user_actions.roll_back(run, save.folder.path)
    message = f"The latest save is now {save.folder}. Abandoned {count(len(abandoned), 'save')}."
    return _report(values, save, message)


def _run_and_step(values: flags.FlagValues, path: str, step: str) -> tuple[Run, str | int]:
    which = parse_step(step, "STEP")
    run = Run(existing(path), trusted=values.trusted)
    run.checked_saves()  # Raises if the path holds a file or a single tree.
    return run, which


def _report(values: flags.FlagValues, save: Save, message: str) -> int:
    if values.json:
        print_json({"step": save.number(), "path": save.folder.path, "done": message})
    else:
        print_line(message)
    return 0
