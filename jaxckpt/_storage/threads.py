"""Reading and hashing side by side. Both release the GIL."""

import collections
import concurrent.futures
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

_T = TypeVar("_T")

_THREADS = min(8, os.cpu_count() or 1)
_LEAST_SHARE = 2 << 20
WORTH_SHARING = 2 * _LEAST_SHARE


def in_threads(jobs: Sequence[Callable[[], _T]]) -> list[_T]:
    """Runs the jobs, and returns their results in order."""
    # A pool takes no work once the interpreter has begun to exit.
    if len(jobs) < 2 or not threading.main_thread().is_alive():
        return [job() for job in jobs]
    results: dict[int, _T] = {}
    pending = collections.deque(enumerate(jobs))

    def work() -> None:
        try:
            while True:
                try:
                    index, job = pending.popleft()
                except IndexError:
                    return
                results[index] = job()
        finally:
            pending.clear()

    # The calling thread works too: for a few short jobs, handing all of them over costs as much.
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        helpers = [pool.submit(work) for _ in range(min(_THREADS, len(jobs)) - 1)]
        work()
    for helper in helpers:
        helper.result()
    return [results[index] for index in range(len(jobs))]


def shares(start: int, stop: int) -> list[tuple[int, int]]:
    """Divides a range of bytes between the threads, if it is long enough to gain from that."""
    parts = max(1, min(_THREADS, (stop - start) // _LEAST_SHARE))
    cuts = [start + (stop - start) * part // parts for part in range(parts + 1)]
    return list(itertools.pairwise(cuts))
