"""The `jaxckpt` command: parses the command line, runs a subcommand and reports its errors."""

import io
import itertools
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence

from absl import flags

from jaxckpt import __version__
from jaxckpt._cli.commands import SUBCOMMANDS, Subcommand
from jaxckpt._cli.output import UsageError, print_error
from jaxckpt._errors import CheckpointError, choices

_FAILURE, _MISUSE, _INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe's encoding, such as cp1252 on Windows, may lack characters that a save's names use.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except (UsageError, flags.Error) as error:
        print_error(f"{error}\nSee jaxckpt --help.")
        return _MISUSE
    except BrokenPipeError:
        # The reader, such as `head`, has closed the pipe. Python's flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILURE
    except (CheckpointError, OSError, MemoryError) as error:
        print_error(str(error).replace("trusted=True", "--trusted") or "out of memory")
        return _FAILURE
    except KeyboardInterrupt:
        return _INTERRUPTED


def _run(arguments: list[str]) -> int:
    # The arguments after `--` may be another program's command line, with its own --help.
    own = list(itertools.takewhile(lambda word: word != "--", arguments))
    words = [word for word in own if not word.startswith("-")]
    wants_help = "-h" in own or "--help" in own
    if not words and "--version" in own:
        print(f"jaxckpt {__version__}")
        return 0
    if not words or words == ["help"]:
        print(_overview())
        return 0 if wants_help or words else _MISUSE
    if words[0] not in SUBCOMMANDS:
        raise UsageError(f"There is no command {words[0]!r}. {choices(words[0], SUBCOMMANDS)}")
    if wants_help:
        print(_help(SUBCOMMANDS[words[0]]))
        return 0
    return _run_subcommand(SUBCOMMANDS[words[0]], arguments)


def _run_subcommand(subcommand: Subcommand, arguments: list[str]) -> int:
    values = subcommand.define_flags()
    positional = values(["jaxckpt", *arguments])[2:]
    missing = len(subcommand.usage.split()[1:]) - len(positional)
    if missing > 0 or (missing < 0 and "..." not in subcommand.usage):
        raise UsageError(f"usage: jaxckpt {subcommand.usage}")
    function = pkgutil.resolve_name(f"{__name__}.{subcommand.function}")
    with warnings.catch_warnings(action="always", category=UserWarning):
        warnings.showwarning = lambda message, *_: print_error(f"warning: {message}")
        return int(function(values, *positional))


def _overview() -> str:
    rows = "\n".join(f"  {each.usage:<24} {each.summary}" for each in SUBCOMMANDS.values())
    return (
        f"usage: jaxckpt COMMAND [flags]\n\n{rows}\n\n"
        "jaxckpt COMMAND --help lists a command's flags. jaxckpt --version prints the version."
    )


def _help(subcommand: Subcommand) -> str:
    values = subcommand.define_flags()
    # A name with a hyphen is an alias. absl adds a second line to the help of a repeatable flag.
    texts = {name: str(values[name].help).partition(";\n")[0] for name in values if "-" not in name}
    rows = "\n".join(f"  --{name:<13} {text}" for name, text in texts.items())
    parts = [f"usage: jaxckpt {subcommand.usage}", subcommand.summary, subcommand.details, rows]
    return "\n\n".join(part for part in parts if part)
