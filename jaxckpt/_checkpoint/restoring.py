"""Reading a state from a save: once, or from each new save of a live run."""

import dataclasses
import logging
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

from jaxckpt._checkpoint import state as states
from jaxckpt._checkpoint.info import SaveInfo
from jaxckpt._checkpoint.run import Run
from jaxckpt._checkpoint.saves import Save
from jaxckpt._checkpoint.team import Team
from jaxckpt._errors import CheckpointError, CorruptError, warn
from jaxckpt._tree.fit import Dtypes, check_dtypes
from jaxckpt._tree.placing import Device, check_device

_LOG = logging.getLogger("jaxckpt")


@dataclasses.dataclass(frozen=True)
class Restored:
    """The fields that were read from a save, and the names of the others that it has."""

    info: SaveInfo
    values: Callable[[], dict[str, Any]]
    unread: set[str]


@dataclasses.dataclass(frozen=True)
class Request:
    """What a caller wants of a save."""

    template: states.State
    fields: tuple[str, ...]
    dtypes: Dtypes
    device: Device

    @staticmethod
    def of(
        template: states.State, only: Collection[str] | None, dtypes: Dtypes, device: Device
    ) -> "Request":
        check_dtypes(dtypes)
        check_device(device)
        return Request(template, states.fields_to_read(only), dtypes, device)

    def read(self, save: Save) -> Restored:
        info, source = save.summary().info, save.source(self.fields)
        unread = set() if self.fields == states.FIELDS else save.filled_fields() - set(self.fields)
        values = states.fetch_fields(source, self.template, self.dtypes, self.device)
        return Restored(info, values, unread)


def follow(
    run: Run,
    saves: Callable[[], list[Save]],
    request: Request,
    team: Team,
    timeout: float | None,
    poll: float,
) -> Iterator[tuple[SaveInfo, states.State]]:
    for name, seconds in {"timeout": timeout or 0, "poll": poll}.items():
        if not isinstance(seconds, int | float) or not seconds >= 0:
            raise CheckpointError(f"{name} must be a number of seconds, not {seconds!r}.")
    # The saves that come between this call and the first `next` are new ones.
    seen = set(team.together("following", lambda: saves()[:-1] if team.leads else []))

    def unseen() -> Save | None:
        found = saves()
        seen.intersection_update(found)
        return next((save for save in found if save not in seen), None)

    def states_as_they_come() -> Iterator[tuple[SaveInfo, states.State]]:
        since = time.monotonic()
        while True:
            if (save := run.agreed(team, unseen)) is None:
                is_over = timeout is not None and time.monotonic() - since >= timeout
                if any(team.poll(is_over)):
                    return
                time.sleep(poll if timeout is None else min(poll, timeout))
                continue
            seen.add(save)
            try:
                results = run.read_if_kept(save, request.read, team)
            except CorruptError as error:
                warn(f"Passing over {save.label()}, which is damaged: {error}")
                continue
            if not results:
                _LOG.warning("%s was deleted before it could be read", save.label())
            while results:
                yield results[0].info, states.State(**results.pop().values())
            since = time.monotonic()

    return states_as_they_come()
