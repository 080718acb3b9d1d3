"""The processes of a `jax.distributed` job, taking one step together.

JAX carries the messages, and its coordination service does the waiting. In a job of one process
each step is a plain call.
"""

import dataclasses
import itertools
import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxckpt import _errors
from jaxckpt._errors import CheckpointError, CorruptError

_T = TypeVar("_T")

DEFAULT_TIMEOUT = 600.0
# Each size of message is compiled once, so sizes are few: this, times a power of two.
_FRAME = 256
_meetings = itertools.count()


def check_timeout(timeout: object) -> None:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
        raise CheckpointError(f"timeout must be a positive number of seconds, not {timeout!r}.")


@dataclasses.dataclass(frozen=True)
class ProcessGroup:
    """This process among the others. By default it is alone.

    Attributes:
        task: What they are doing, for errors.
        timeout: How many seconds it waits for the others at any one step.
    """

    index: int = 0
    size: int = 1
    task: str = ""
    timeout: float = DEFAULT_TIMEOUT

    @staticmethod
    def of_all(task: str, timeout: float = DEFAULT_TIMEOUT) -> "ProcessGroup":
        if jax.process_count() > 1 and not jax.distributed.is_initialized():
            raise CheckpointError(
                f"This job has {jax.process_count()} processes, so {task} needs "
                "jax.distributed.initialize() at the start of the program."
            )
        return ProcessGroup(jax.process_index(), jax.process_count(), task, timeout)

    @property
    def is_primary(self) -> bool:
        return self.index == 0

    def barrier(self, name: str) -> None:
        """Waits for all to reach the step of that name. Only this is safe in the background."""
        if self.size == 1:
            return
        # This waits at JAX's coordination service, which JAX does not expose itself.
        from orbax.checkpoint import multihost

        milliseconds = max(1, int(self.timeout * 1000))
        try:
            multihost.get_barrier_sync_fn()(key=f"jaxckpt/{name}", timeout_ms=milliseconds)
        except jax.errors.JaxRuntimeError as error:
            raise self._lost(error) from error

    def all_gather(self, step: str, work: Callable[[], Any]) -> list[Any]:
        """Returns the JSON data that `work` gave in each process. If one raises, so do all."""
        if self.size == 1:
            return [work()]
        failure = None
        try:
            report = {"step": step, "value": work()}
        except Exception as error:
            failure, report = error, {"step": step, "error": _described(error)}
        self.barrier(str(next(_meetings)))
        reports = self._gathered(report)
        if len(steps := {report["step"] for report in reports}) > 1:
            raise self._out_of_step(steps)
        if failed := [(i, r["error"]) for i, r in enumerate(reports) if "error" in r]:
            # All must take the same way out, and damage must not hide a cause that is none.
            index, cause = min(failed, key=lambda pair: pair[1][0] == CorruptError.__name__)
            if failure is not None and _described(failure)[0] == cause[0]:
                raise failure
            raise _rebuilt(index, *cause) from failure
        return [report["value"] for report in reports]

    def run_on_all(self, step: str, work: Callable[[], _T]) -> _T:
        """Returns what `work` gave here, once it has succeeded in every process."""
        results: list[_T] = []
        self.all_gather(step, lambda: results.append(work()))
        return results[0]

    def broadcast(self, step: str, work: Callable[[], Any]) -> Any:
        """Returns, in every process, the JSON data that `work` gave in the first."""
        return self.all_gather(step, work if self.is_primary else lambda: None)[0]

    def all_gather_fast(self, value: Any) -> list[Any]:
        """Returns each process's JSON data. It has no time limit, and so costs one collective."""
        return [value] if self.size == 1 else self._gathered(value)

    def _gathered(self, message: Any) -> list[Any]:
        from jax.experimental import multihost_utils

        text, size = json.dumps(message).encode(), _FRAME
        while True:
            frame = (len(text).to_bytes(8) + text)[:size].ljust(size)
            try:
                with jax.transfer_guard("allow"):
                    rows = multihost_utils.process_allgather(np.frombuffer(frame, np.uint8))
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                raise self._lost(error) from error
            ends = [8 + int.from_bytes(row[:8].tobytes()) for row in rows]
            if max(ends) <= size:
                return [json.loads(r[8:end].tobytes()) for r, end in zip(rows, ends, strict=True)]
            size = 1 << (max(ends) - 1).bit_length()

    def _lost(self, error: Exception) -> CheckpointError:
        return CheckpointError(
            f"Process {self.index} gave up on {self.task}: another process has died, or did not "
            f"come within timeout={self.timeout:g} seconds. Every process must make this call. "
            f"JAX says: {str(error).splitlines()[0]}"
        )

    def _out_of_step(self, steps: set[str]) -> CheckpointError:
        return CheckpointError(
            f"The processes are out of step in {self.task}: {' against '.join(sorted(steps))}. "
            "Every process must make the same calls, in the same order."
        )


SINGLE_PROCESS = ProcessGroup()


def _described(error: Exception) -> tuple[str, str, int | None]:
    code = error.errno if isinstance(error, OSError) else None
    return "OSError" if isinstance(error, OSError) else type(error).__name__, str(error), code


def _rebuilt(index: int, kind: str, text: str, code: int | None) -> Exception:
    if kind == "OSError":
        return OSError(*([code] if code else []), f"In process {index}: {text}")
    if isinstance(ours := getattr(_errors, kind, None), type):
        return ours(f"In process {index}: {text}")  # type: ignore[no-any-return]
    return CheckpointError(f"In process {index}: {kind}: {text}")
