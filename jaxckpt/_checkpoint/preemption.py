"""Catches preemption signals, and holds them until the training loop can make a last save."""

import contextlib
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


def jax_reports_preemption() -> bool:
    """Whether JAX's preemption sync point tells every process to save now.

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
    is_several = isinstance(signals, Iterable) and not isinstance(signals, str)
    for one in signals if is_several else [signals]:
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


class SignalHandler:
    """Catches the signals from `start` to `stop`.

    If no save was made for a caught signal, `stop` sends it on to the earlier handler.

    Attributes:
        caught: The signal that has arrived, and for which no save has been made yet.
    """

    def __init__(self, numbers: tuple[int, ...]) -> None:
        self._numbers = numbers
        self._installation = contextlib.ExitStack()
        self._depth, self._pid = 0, os.getpid()
        self._must_forward = False
        self.caught: int | None = None

    @property
    def is_on(self) -> bool:
        return self._depth > 0

    def start(self) -> None:
        self._depth += 1
        # Python lets only its main thread set handlers.
        if self._depth == 1 and threading.current_thread() is threading.main_thread():
            self._pid, self.caught, self._must_forward = os.getpid(), None, False
            self._install()

    def stop(self) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._installation.close()
            number, self.caught = self.caught, None
            if number is not None and self._must_forward:
                signal.raise_signal(number)

    def mark_handled(self) -> None:
        """Records that a save was made for the signal. Enclosing handlers then drop it too."""
        self.caught = None
        for handler in _active:
            handler._must_forward = False

    def forward(self) -> None:
        """Lets the earlier handler have the signal now, which may end the process."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        if self in _active and self._must_forward and is_main_thread:
            assert self.caught is not None
            self._must_forward = False
            self._installation.close()
            try:
                signal.raise_signal(self.caught)
            finally:
                self._install()

    def _install(self) -> None:
        """Sets the handlers. Closing `_installation` puts the earlier ones back."""
        on_close = self._installation.callback
        _active.append(self)
        on_close(_active.remove, self)
        for number in self._numbers:
            # JAX and absl set their handlers in C, where Python cannot see them.
            on_close(processes.set_c_signal_handler, number, processes.c_signal_handler(number))
            earlier = signal.getsignal(number)
            on_close(signal.signal, number, signal.SIG_DFL if earlier is None else earlier)
            signal.signal(number, self._catch)

    def _catch(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            # A forked worker has no training loop, and its parent expects the signal to end it.
            self._installation.close()
            signal.raise_signal(number)
            return
        for handler in _active:
            if number in handler._numbers:
                handler.caught, handler._must_forward = number, True
