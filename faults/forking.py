"""Starts child processes quickly, by forking them from a server that has imported the libraries."""

import multiprocessing

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["jaxckpt._checkpoint.checkpoint", "orbax.checkpoint", "pyarrow"])
