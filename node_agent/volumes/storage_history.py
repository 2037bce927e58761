"""Records which volumes and paths each service has had on this node.

Bindings cover only what a request names, and no global services. This history keeps other lost data from
being silently made anew, and lets `rm --volumes` find the volumes that have no label.
"""

from collections.abc import Callable
from dataclasses import replace

from node_agent.runtime.interface import ContainerKey
from node_agent.store.tables import Table
from node_agent.store.write_buffer import WriteBuffer
from node_agent.volumes.storage import Lifetime, Storage

STORAGE = Table("storage", Storage)


class StorageHistory:
    def __init__(self, buffer: WriteBuffer, purge_of: Callable[[str], int]) -> None:
        self._buffer = buffer
        self._purge_of = purge_of
        self._known: dict[str, dict[tuple[ContainerKey, str], Storage]] = {}
        for row, storage in buffer.load(STORAGE).items():
            stack, service, replica, _ = row.split("/", 3)
            key = ContainerKey(stack, service, int(replica))
            self._known.setdefault(stack, {})[key, storage.source] = storage

    def of(self, stack: str) -> list[tuple[ContainerKey, Storage]]:
        known = self._known.get(stack, {}).items()
        return [(key, storage) for (key, _), storage in known if not self._is_void(stack, storage)]

    def add(self, key: ContainerKey, storage: Storage) -> bool:
        """Returns whether it is new. Storage that was once meant to outlive its task keeps that lifetime."""
        known = self._known.setdefault(key.stack, {})
        old = known.get((key, storage.source))
        old = None if old and self._is_void(key.stack, old) else old
        if old and storage.lifetime is Lifetime.TASK:
            storage = replace(storage, lifetime=old.lifetime)
        if storage != old:
            known[key, storage.source] = storage
            self._buffer.put(STORAGE, f"{key}/{storage.source}", storage)
        return not old

    def forget(self, key: ContainerKey, storage: Storage) -> None:
        self._known.get(key.stack, {}).pop((key, storage.source), None)
        if not self._known.get(key.stack):
            self._known.pop(key.stack, None)
        self._buffer.put(STORAGE, f"{key}/{storage.source}", None)

    def _is_void(self, stack: str, storage: Storage) -> bool:
        return 0 < storage.purge <= self._purge_of(stack)
