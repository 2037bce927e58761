"""Lends clients to the threads that serve the page."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fogorch.client import Client, UnreachableError

_PATIENCE_S = 60


class ClientPool:
    """A client serves one thread at a time. The last one returned is lent first: it knows a live node."""

    def __init__(self, connect: Callable[[], Client], most: int = 6) -> None:
        self._connect = connect
        self._turns = threading.Semaphore(most)
        self._idle = [connect()]  # Bad credentials show now, and not in the page.

    @contextmanager
    def lend(self) -> Iterator[Client]:
        if not self._turns.acquire(timeout=_PATIENCE_S):
            raise UnreachableError("the cluster has yet to answer the dashboard's earlier calls")
        try:
            client = self._take() or self._connect()
            try:
                yield client
            finally:
                self._idle.append(client)
        finally:
            self._turns.release()

    def close(self) -> None:
        while client := self._take():
            client.close()

    def _take(self) -> Client | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None
