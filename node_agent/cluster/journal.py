"""Lets the agent decide in memory, atomically, and wait for the disk afterwards.

Changes reach the disk in the order in which they were made, many to a transaction. So whatever the disk holds
is a state that the agent was once in. Nothing may be acknowledged or promised before `flush` has returned.
"""

import asyncio
import logging
from typing import Any, TypeVar

from fogorch.core.errors import StoreError
from node_agent.clock import Clock, Wakeup
from node_agent.cluster.store import Store, Table

_LAZY_FLUSH_S = 30.0
_RETRY_S = 2.0

R = TypeVar("R")
log = logging.getLogger(__name__)


class Journal:
    def __init__(self, store: Store, clock: Clock) -> None:
        self.load = store.load
        self.failure: StoreError | None = None
        self._store = store
        self._clock = clock
        self._pending: dict[tuple[Table[Any], str], object | None] = {}
        self._writing = asyncio.Lock()
        self._urgent = Wakeup()

    def put(self, table: Table[R], key: str, record: R | None, *, lazy: bool = False) -> None:
        """None deletes. A lazy change waits for company, which spares the disk."""
        self._pending[table, key] = record
        if not lazy:
            self._urgent.set()

    async def read(self, table: Table[R], key: str) -> R | None:
        """What is on the disk."""
        return await self._store.read(table, key)

    async def flush(self) -> None:
        async with self._writing:
            if not self._pending:
                return
            batch, self._pending = self._pending, {}
            try:
                await self._store.write(batch)
            except StoreError as error:
                if not self.failure:
                    log.error("%s; this node takes no new work until that is mended", error)
                self.failure = error
                raise
            else:
                batch, self.failure = {}, None
            finally:
                self._pending = batch | self._pending

    async def try_flush(self) -> bool:
        try:
            await self.flush()
        except StoreError:
            return False
        return True

    async def run(self) -> None:
        while True:
            await self._clock.wait(self._urgent, until=self._clock.now() + _LAZY_FLUSH_S)
            while not await self.try_flush():
                await self._clock.sleep(_RETRY_S)
