"""Differences between versions of Python."""

import sys


def can_start_threads_at_exit() -> bool:
    """Whether a thread can be started once the main program has ended.

    Unnecessary from Python 3.12.3. This goes by the version, since only exiting would show it.
    """
    return not (3, 12, 0) <= sys.version_info[:3] < (3, 12, 3)
