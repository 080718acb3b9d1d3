"""`ProcessGroup`: collectives and barriers between the processes of a `jax.distributed` job.

In a group of one process, each operation is a plain function call.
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
# JAX compiles a collective for each message size, so sizes are padded to this times a power of 2.
_FRAME = 256
_barrier_numbers = itertools.count()


def check_timeout(timeout: object) -> None:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
        raise CheckpointError(f"timeout must be a positive number of seconds, not {timeout!r}.")


@dataclasses.dataclass(frozen=True)
class ProcessGroup:
    """This process's view of a group of processes. By default, the group is this process alone.

    Every process must call the same methods in the same order. The `step` argument names each call,
    so that processes which are out of step get an error instead of wrong data.

    Attributes:
        task: What the processes are doing, for error messages.
        timeout: How many seconds to wait for the other processes at any one call.
    """

    index: int = 0
    size: int = 1
    task: str = ""
    timeout: float = DEFAULT_TIMEOUT

    @staticmethod
    def of_all(task: str, timeout: float = DEFAULT_TIMEOUT) -> "ProcessGroup":
        """Returns the group of all the processes in the job."""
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
        """Waits until every process gets here. No other method is safe in a background thread."""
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
        """Returns the result of `work`, as JSON data, from each process. If one raises, all do."""
        if self.size == 1:
            return [work()]
        failure = None
        try:
            report = {"step": step, "value": work()}
        except Exception as error:
            failure, report = error, {"step": step, "error": _described(error)}
        self.barrier(str(next(_barrier_numbers)))
        reports = self._gathered(report)
        if len(steps := {report["step"] for report in reports}) > 1:
            raise CheckpointError(
                f"The processes are out of step in {self.task}: {' against '.join(sorted(steps))}. "
                "Every process must make the same calls, in the same order."
            )
        if failed := [(i, r["error"]) for i, r in enumerate(reports) if "error" in r]:
            # All must raise the same kind of error. Damage comes last, since a caller
            # would answer it by falling back to an older save.
            index, cause = min(failed, key=lambda pair: pair[1][0] == CorruptError.__name__)
            if failure is not None and _described(failure)[0] == cause[0]:
                raise failure
            raise _rebuilt(index, *cause) from failure
        return [report["value"] for report in reports]

    def run_on_all(self, step: str, work: Callable[[], _T]) -> _T:
        """Returns this process's result of `work`, once `work` has succeeded in every process."""
        results: list[_T] = []
        self.all_gather(step, lambda: results.append(work()))
        return results[0]

    def broadcast(self, step: str, work: Callable[[], Any]) -> Any:
        """Runs `work` in process 0, and returns its result, as JSON data, in every process."""
        return self.all_gather(step, work if self.is_primary else lambda: None)[0]

    def all_gather_fast(self, value: Any) -> list[Any]:
        """Returns each process's JSON data with one collective. It has no barrier or timeout."""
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
