"""Lets the agent decide in memory, atomically, and wait for the disk afterwards.

Changes reach the disk in the order in which they were made, many to a transaction. So whatever the disk holds
is a state that the agent was once in. Nothing may be acknowledged or promised before `flush` has returned.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, TypeVar

from fogorch.errors import StoreError
from fogorch.rpc.messages import Nothing
from node_agent.clock import Wakeup, sleep
from node_agent.signals import Signal
from node_agent.store.tables import LOSSES, Changes, Store, Table

_LAZY_FLUSH_S = 30.0
_RETRY_S = 2.0

R = TypeVar("R")
log = logging.getLogger(__name__)


class WriteBuffer:
    def __init__(self, store: Store) -> None:
        self.load = store.load
        self.failure: StoreError | None = None
        self.losses = list(store.load(LOSSES))
        self.has_gaps = bool(self.losses)
        """While that is so, the agent decides nothing by what it does not remember."""
        self.gaps_changed: Signal[[]] = Signal()
        """Told when `has_gaps` has changed."""
        self._store = store
        self._pending: dict[tuple[Table[Any], str], object | None] = {}
        self._writing = asyncio.Lock()
        self._urgent = Wakeup()

    def put(self, table: Table[R], key: str, record: R | None, *, lazy: bool = False) -> None:
        """A record of None deletes. A lazy change waits for a later write, which spares the disk."""
        self._pending[table, key] = record
        if not lazy:
            self._urgent.set()

    def note_loss(self, what: str) -> None:
        """For start-up only."""
        self.losses.append(what)
        self.put(LOSSES, what, Nothing())
        self.set_gaps(True)

    def set_gaps(self, has_gaps: bool) -> None:
        if has_gaps != self.has_gaps:
            self.has_gaps = has_gaps
            self.gaps_changed.emit()

    def forget_losses(self) -> None:
        while self.losses:
            self.put(LOSSES, self.losses.pop(), None)

    async def read(self, table: Table[R], key: str) -> R | None:
        """Returns what is on the disk, without the changes that are still buffered."""
        return await self._store.read(table, key)

    async def flush(self, tentative: Callable[[], Changes] = dict) -> None:
        """`tentative` is asked for more changes just before the write. If that fails, they are dropped."""
        async with self._writing:
            more = tentative()
            if not self._pending and not more and not self.failure:
                return
            batch, self._pending = self._pending, {}
            try:
                await self._store.write({**batch, **more})
            except StoreError as error:
                if not self.failure:
                    log.error("%s; this node takes no new work until that is mended", error)
                self.failure = error
                raise
            else:
                batch, self.failure = {}, None
            finally:
                self._pending = batch | self._pending
                if self.failure:
                    self._urgent.set()

    async def try_flush(self) -> bool:
        try:
            await self.flush()
        except StoreError:
            return False
        return True

    async def run(self) -> None:
        while True:
            await self._urgent.wait_for(_LAZY_FLUSH_S)
            while not await self.try_flush():
                await sleep(_RETRY_S)


class StoredDict(MutableMapping[str, R]):
    """A table that is held in memory. Each change to it also goes into the write buffer."""

    def __init__(self, buffer: WriteBuffer, table: Table[R]) -> None:
        self._buffer, self._table = buffer, table
        self._rows = buffer.load(table)

    def __getitem__(self, key: str) -> R:
        return self._rows[key]

    def __setitem__(self, key: str, record: R) -> None:
        self._rows[key] = record
        self._buffer.put(self._table, key, record)

    def __delitem__(self, key: str) -> None:
        del self._rows[key]
        self._buffer.put(self._table, key, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)
