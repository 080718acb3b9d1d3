"""The type handlers that Orbax is given. Importing this imports Orbax.

Orbax's own take live JAX arrays, give no access to the bytes that they write, and lock files. These
write the same format from a snapshot on the host.
"""

import asyncio
import dataclasses
import json
import math
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
import tensorstore
from orbax.checkpoint import type_handlers

from jaxckpt._backends.orbax_chunks import Incoming, Outgoing
from jaxckpt._tree.shards import Shards

# A chunk that is cut into shards needs memory of its own on the way, so fewer go at once.
_CHUNKS_IN_FLIGHT, _CHUNKS_IN_FLIGHT_TO_SHARDS = 8, 4
# Orbax cuts a chunk again if it would not fit in a data file.
_LARGEST_PLAIN_CHUNK = 32 << 20


def _named(spec: dict[str, Any], info: Any) -> dict[str, Any]:
    """Points one array's spec at another. TensorStore leaks a little with each that Orbax makes."""
    return spec | {"kvstore": spec["kvstore"] | {"path": info.name}}


async def _all(pending: Iterable[Awaitable[Any]]) -> list[Any]:
    """Like `asyncio.gather`, but nothing is still under way when it raises."""
    outcomes = await asyncio.gather(*pending, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


@dataclasses.dataclass
class ReadInto(type_handlers.RestoreArgs):  # type: ignore[misc]
    array: Incoming | None = None


class Arrays(type_handlers.NumpyHandler):  # type: ignore[misc]
    """Stock Orbax takes these for NumPy arrays, and restores them to any sharding."""

    def __init__(self, context: Any, process: int, turn: asyncio.Lock) -> None:
        super().__init__()
        self._context, self._process, self._turn = context, process, turn

    def _spec(self, array: Outgoing, info: Any) -> Any:
        return type_handlers.get_json_tspec_write(
            info, True, array.value.shape, array.chunk, array.value.dtype, self._process
        )

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any) -> list[Any]:
        transaction = tensorstore.Transaction(atomic=True)
        # Each process has a store of its own. The first one's describes every array.
        mode: Any = {"create": True} if self._process == 0 else {"assume_metadata": True}

        model = self._spec(values[0], infos[0])

        async def write(array: Outgoing, info: Any) -> None:
            if math.prod(array.chunk) * array.value.dtype.itemsize > _LARGEST_PLAIN_CHUNK:
                spec = self._spec(array, info)
            else:
                metadata = model["metadata"] | {"shape": array.value.shape, "chunks": array.chunk}
                spec = _named(model, info) | {"metadata": metadata, "dtype": array.value.dtype.name}
            store = await tensorstore.open(
                spec, open=True, context=self._context, transaction=transaction, **mode
            )
            for pending in array.write(store):
                await pending

        # With no file locks, two handlers' commits must not overlap. After a failure the other
        # must not start at all, since Orbax closes the event loop at once.
        await self._turn.acquire()
        await _all(map(write, values, infos))
        await transaction.commit_async()
        self._turn.release()
        return []

    async def deserialize(self, infos: Sequence[Any], args: Sequence[ReadInto]) -> list[None]:
        # Orbax asks for the scalars too. They are not opened, so none is under way after a failure.
        wanted = [(info, arg.array) for info, arg in zip(infos, args, strict=True) if arg.array]
        if not wanted:
            return [None] * len(infos)
        model = type_handlers.get_json_tspec_read(infos[0], True)
        specs = [_named(model, info) for info, _ in wanted]
        stores = await _all(tensorstore.open(s, open=True, context=self._context) for s in specs)
        reads = (
            (array, store, cell)
            for (_, array), store in zip(wanted, stores, strict=True)
            for cell in array.cells()
        )

        async def work() -> None:
            try:
                for array, store, cell in reads:
                    await array.read(store, *cell)
            finally:
                reads.close()

        is_sharded = any(array.result.tile != array.result.shape for _, array in wanted)
        workers = _CHUNKS_IN_FLIGHT_TO_SHARDS if is_sharded else _CHUNKS_IN_FLIGHT
        await _all(work() for _ in range(workers))
        return [None] * len(infos)


class _Scalars(Arrays):
    def typestr(self) -> str:
        return "scalar"

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any) -> list[Any]:
        if self._process:
            return []
        arrays = [Outgoing.of(Shards.of(np.asarray(value)), divide=False) for value in values]
        return await super().serialize(arrays, infos, args)


class _Strings(type_handlers.StringHandler):  # type: ignore[misc]
    def __init__(self, process: int) -> None:
        super().__init__()
        self._process = process

    async def serialize(self, values: Sequence[str], infos: Sequence[Any], args: Any) -> list[Any]:
        if self._process == 0:
            strings = {info.name: value for info, value in zip(infos, values, strict=True)}
            (infos[0].parent_dir / "_strings.json").write_text(json.dumps(strings))
        return []

    async def deserialize(self, infos: Sequence[Any], args: Any) -> list[None]:
        """The manifest has them."""
        return [None] * len(infos)


def registry(context: Any, process: int) -> Any:
    turn = asyncio.Lock()
    scalars = _Scalars(context, process, turn)
    return type_handlers.create_type_handler_registry(
        (Outgoing, Arrays(context, process, turn)),
        (jax.Array, type_handlers.ArrayHandler()),  # Never used, but Orbax warns without one.
        (int, scalars),
        (float, scalars),
        (str, _Strings(process)),
    )
