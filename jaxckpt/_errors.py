"""The errors that jaxckpt raises, and the way it words and warns."""

import difflib
import inspect
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep

MOST_ROWS = 20
"""How many places an error lists, however many there are."""

BAD_DATA = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
"""What Python raises when code takes a file's data for something that it is not."""


class CheckpointError(ValueError):
    """The base of every jaxckpt error. Failures of the disk stay `OSError`."""


class NotFoundError(CheckpointError):
    """There is no such run, save or file."""


class CorruptError(CheckpointError):
    """Stored data is damaged, cut short or incomplete."""


class MismatchError(CheckpointError):
    """Stored data does not fit the template."""


class UnsafePickleError(CheckpointError):
    """Reading a pickle would run code, and the caller did not pass `trusted=True`."""


class ConversionError(CheckpointError):
    """Weights could not be converted from one framework to another.

    Attributes:
        conversion: The attempted `Conversion`, with its weights and report, if it got that far.
    """

    def __init__(self, message: str, conversion: Any = None) -> None:
        super().__init__(message)
        self.conversion = conversion

    def __reduce__(self) -> tuple[Any, ...]:
        # The attempt stays behind when the error goes to another process.
        return type(self), self.args


def warn(message: str) -> None:
    """Warns at the line of the user's code that called into jaxckpt."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


def choices(given: object, known: Iterable[str]) -> str:
    """Returns a sentence that points from a wrong name to the right ones."""
    names = list(known)
    if close := difflib.get_close_matches(str(given), names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from {some([repr(name) for name in names], 50)}."


def columns(rows: Sequence[tuple[str, str]], most: int | None = MOST_ROWS) -> str:
    """Returns indented lines of a name and a remark, with the remarks aligned.

    Args:
        most: How many rows to show. By default few enough for an error, and with None all.
    """
    if most is not None and len(rows) > most:
        rows = [*rows[:most], ("...", f"and {len(rows) - most:,} more")]
    width = max((len(name) for name, _ in rows), default=0)
    return "\n".join(f"  {name:<{width}}  {remark}" for name, remark in rows)


def lines(texts: Sequence[str]) -> str:
    """Returns one line for each text, up to `MOST_ROWS`, and then says how many are left."""
    more = [f"... and {len(texts) - MOST_ROWS:,} more"] if len(texts) > MOST_ROWS else []
    return "\n".join([*texts[:MOST_ROWS], *more])


def some(names: Sequence[str], most: int = 8) -> str:
    """Returns 'a, b, c and 5 more'."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def count(number: int, noun: str, plural: str = "") -> str:
    """Returns '1 place' or '2 places'."""
    return f"{number:,} {noun if number == 1 else plural or f'{noun}s'}"
