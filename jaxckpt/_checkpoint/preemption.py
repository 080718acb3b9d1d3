"""Signals that ask for a last save, held back until a loop is at a point where it can make one."""

import dataclasses
import itertools
import os
import signal
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any

import jax

from jaxckpt._compat import processes
from jaxckpt._errors import CheckpointError

_active: list["SignalHandler"] = []
_calls = itertools.count()


def jax_says_stop() -> bool:
    """Whether every process has reached JAX's own point for a save after a preemption notice.

    `jax.distributed` catches SIGTERM where no `SignalHandler` does, and tells the other processes.
    """
    if not jax.distributed.is_initialized():
        return False
    from jax.experimental import multihost_utils

    try:
        # It needs a number that rises by one with each call, which a state's step may not.
        return bool(multihost_utils.reached_preemption_sync_point(next(_calls)))
    except RuntimeError:  # The program has turned that service off.
        return False


def signal_numbers(signals: Any) -> tuple[int, ...]:
    """Returns SIGTERM and the given signal or signals, each a number or a name."""
    numbers = [signal.SIGTERM]
    for one in (
        signals if isinstance(signals, Iterable) and not isinstance(signals, str) else [signals]
    ):
        name = f"SIG{one.upper().removeprefix('SIG')}" if isinstance(one, str) else None
        if name and processes.is_signal_of_other_systems(name):
            continue
        try:
            number = signal.Signals[name] if name else signal.Signals(one)
        except (KeyError, ValueError):
            number = None
        if number is None or number.name in ("SIGKILL", "SIGSTOP"):
            raise CheckpointError(
                f'signals takes signals that can be caught, such as "SIGUSR1", not {one!r}.'
            )
        numbers.append(number)
    return tuple(dict.fromkeys(numbers))


@dataclasses.dataclass(frozen=True)
class _Handler:
    """What was handling a signal. JAX and absl set theirs in C, where Python does not see them."""

    number: int
    in_python: Any
    in_c: Any

    @staticmethod
    def of(number: int) -> "_Handler":
        return _Handler(number, signal.getsignal(number), processes.c_signal_handler(number))

    def put_back(self) -> None:
        signal.signal(self.number, signal.SIG_DFL if self.in_python is None else self.in_python)
        processes.set_c_signal_handler(self.number, self.in_c)


class SignalHandler:
    """Catches the signals from `start` to `stop`. One that nobody answers is then passed on.

    Attributes:
        caught: The signal that has come, and that this watch has not yet answered.
    """

    def __init__(self, numbers: tuple[int, ...]) -> None:
        self._numbers = numbers
        self._earlier: list[_Handler] = []
        self._depth, self._pid = 0, os.getpid()
        self._is_owed = False
        self.caught: int | None = None

    @property
    def is_on(self) -> bool:
        return self._depth > 0

    def start(self) -> None:
        self._depth += 1
        # Python lets only its main thread set handlers.
        if self._depth == 1 and threading.current_thread() is threading.main_thread():
            self._pid, self.caught, self._is_owed = os.getpid(), None, False
            self._install()

    def stop(self) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._uninstall()
            number, self.caught = self.caught, None
            if number is not None and self._is_owed:
                signal.raise_signal(number)

    def answer(self) -> None:
        """Records that the loop has been told. That holds for the watches around this one too."""
        self.caught = None
        for watch in _active:
            watch._is_owed = False

    def pass_on(self) -> None:
        """Lets the earlier handler have the signal now, which may end the process."""
        if (
            self._earlier
            and self._is_owed
            and threading.current_thread() is threading.main_thread()
        ):
            assert self.caught is not None
            self._is_owed = False
            self._uninstall()
            try:
                signal.raise_signal(self.caught)
            finally:
                self._install()

    def _install(self) -> None:
        _active.append(self)
        for number in self._numbers:
            self._earlier.append(_Handler.of(number))
            signal.signal(number, self._catch)

    def _uninstall(self) -> None:
        while self._earlier:
            self._earlier.pop().put_back()
        if self in _active:
            _active.remove(self)

    def _catch(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            # A forked worker has no loop to answer, and its parent expects it to end.
            self._uninstall()
            signal.raise_signal(number)
            return
        for watch in _active:
            if number in watch._numbers:
                watch.caught, watch._is_owed = number, True
