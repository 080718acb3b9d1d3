"""The `jaxckpt` command. Each subcommand is a module with `USAGE`, `define_flags` and `run`."""

import io
import itertools
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from absl import flags

from jaxckpt._cli import (
    check_resume,
    convert,
    diff,
    evaluate,
    export,
    ls,
    one_save,
    prune,
    show,
    verify,
)
from jaxckpt._cli.output import UsageError, complain
from jaxckpt._errors import CheckpointError, choices

_COMMANDS: dict[str, Any] = {
    module.USAGE.split()[0]: module
    for module in (
        *(ls, show, verify, diff, export, prune),
        *one_save.COMMANDS,
        *(check_resume, convert, evaluate),
    )
}
_FAILURE, _MISUSE, _INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe's encoding, such as cp1252 on Windows, may lack characters that a save's names use.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_: complain(f"warning: {message}")
        try:
            return _run(list(sys.argv[1:] if argv is None else argv))
        except (UsageError, flags.Error) as error:
            complain(f"{error}\nSee jaxckpt --help.")
            return _MISUSE
        except BrokenPipeError:
            # The reader, such as `head`, has had enough. Python would complain again on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _FAILURE
        except (CheckpointError, OSError, MemoryError) as error:
            complain(str(error).replace("trusted=True", "--trusted") or "out of memory")
            return _FAILURE
        except KeyboardInterrupt:
            return _INTERRUPTED


def _run(arguments: list[str]) -> int:
    # What follows `--` is no flag of ours, and may be another program's command line.
    own = list(itertools.takewhile(lambda word: word != "--", arguments))
    words = [word for word in own if not word.startswith("-")]
    wants_help = bool({"-h", "--help"} & set(own))
    if not words or words == ["help"]:
        print(_overview())
        return 0 if wants_help or words else _MISUSE
    if words[0] not in _COMMANDS:
        raise UsageError(f"There is no command {words[0]!r}. {choices(words[0], _COMMANDS)}")
    command = _COMMANDS[words[0]]
    # Its own set of flags, so that none is added to a program that imports this.
    values = flags.FlagValues()
    flags.DEFINE_bool("json", False, "Print JSON, for scripts.", flag_values=values)
    flags.DEFINE_bool("trusted", False, "Let a pickle run its code.", flag_values=values)
    command.define_flags(values)
    if wants_help:
        lines = [f"  --{name:<12} {values[name].help}" for name in values if "-" not in name]
        print(f"usage: jaxckpt {command.USAGE}\n\n{command.__doc__.strip()}\n", *lines, sep="\n")
        return 0
    paths = values(["jaxckpt", *arguments])[2:]
    wanted = command.USAGE.split()[1:]
    if len(paths) < len(wanted) or (len(paths) > len(wanted) and "..." not in command.USAGE):
        raise UsageError(f"usage: jaxckpt {command.USAGE}")
    return int(command.run(values, *paths))


def _overview() -> str:
    lines = [f"  {c.USAGE:<24} {c.__doc__.splitlines()[0]}" for c in _COMMANDS.values()]
    return "\n".join(["usage: jaxckpt COMMAND [flags]\n", *lines, "\nEach has its own --help."])
