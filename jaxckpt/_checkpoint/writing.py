"""A save between the call that asks for it and its commit."""

import dataclasses
import logging
import time
from collections.abc import Mapping
from typing import Any

from jaxckpt._backends import backend_named
from jaxckpt._checkpoint.keep import Keep
from jaxckpt._storage import commit
from jaxckpt._storage.location import Location
from jaxckpt._storage.manifest import Contents
from jaxckpt._tree.nodes import Data, Node

_LOG = logging.getLogger("jaxckpt")


@dataclasses.dataclass(frozen=True)
class PendingSave:
    """All that goes into a save. It refers to nothing that the caller can still change."""

    root: Location
    backend: str
    items: Mapping[str, Node]
    data: Data
    unit: str = "tree"
    number: int = 0
    epoch: Any = None
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    config: Any = None
    keep: Keep | None = None
    protected: tuple[str, ...] = ()

    def commit(self) -> commit.Commit:
        started, nbytes = time.monotonic(), sum(node.nbytes for node in self.data)

        def write(folder: Location) -> tuple[dict[str, object], Contents]:
            contents = backend_named(self.backend).write(folder, self.items, self.data)
            summary = {
                "backend": self.backend,
                "unit": self.unit,
                "number": self.number,
                "epoch": self.epoch,
                "time": time.time(),
                "nbytes": nbytes,
                "metrics": self.metrics,
                "config": self.config,
                "keep": self.keep and dataclasses.asdict(self.keep),
                "protected": self.protected,
            }
            return summary, contents

        done = commit.publish(self.root, self.unit, self.number, write)
        seconds = time.monotonic() - started
        _LOG.info("Saved %.1f MiB to %s in %.2f s", nbytes / 2**20, done.folder, seconds)
        return done
