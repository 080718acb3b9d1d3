"""Child processes that start at once, forked from one that has imported the libraries."""

import multiprocessing

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["jaxckpt", "orbax.checkpoint", "pyarrow"])
