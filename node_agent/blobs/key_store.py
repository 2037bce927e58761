"""The keys of the blobs and environments that this node may read. They rest sealed for its own key."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from fogorch.blobs.keys import fits, open_box, unsealed, unwrap
from fogorch.errors import NotFoundError, ProtocolError
from fogorch.records.blobs import Audience
from fogorch.records.requests import Request
from fogorch.security.encryption import seal, unseal
from fogorch.security.signing import Verified
from fogorch.spec.stack import Group, Service
from node_agent.signals import Signal
from node_agent.store.keyring import Keyring
from node_agent.store.tables import Table
from node_agent.store.write_buffer import StoredDict, WriteBuffer

_PURPOSE = "parcel"
"""It goes into the key that seals a blob's key, so it is part of the format."""


@dataclass(frozen=True, slots=True)
class BlobInfo:
    audience: Audience
    key: bytes
    size_bytes: int = 0


BLOB_KEYS = Table("blob_keys", BlobInfo)
"""By `STACK/NAME`."""


@dataclass(eq=False, repr=False)
class KeyStore:
    _keyring: Keyring
    _buffer: WriteBuffer

    def __post_init__(self) -> None:
        self.index = StoredDict(self._buffer, BLOB_KEYS)
        self.added: Signal[[str, str]] = Signal()
        """Emitted with the stack and the name of each new key."""

    def has(self, stack: str, name: str) -> bool:
        return f"{stack}/{name}" in self.index

    def of(self, stack: str) -> dict[str, BlobInfo]:
        prefix = f"{stack}/"
        return {key.removeprefix(prefix): self.index[key] for key in self.index if key.startswith(prefix)}

    def get(self, stack: str, name: str) -> bytes:
        """Empty if this node lacks it."""
        if info := self.index.get(f"{stack}/{name}"):
            with suppress(ProtocolError):
                return unseal(info.key, self._keyring.credentials.key, f"{_PURPOSE} {name}")
            self.drop(stack, name)
        return b""

    def unsealed(self, stack: str, service: Service) -> Service:
        if not service.sealed:
            return service
        if not (key := self.get(stack, service.sealed.name)):
            raise NotFoundError(f"this node lacks the key to the environment of {service.name}")
        return unsealed(service, key)

    def as_run(self, stack: str, group: Group) -> Group:
        """The spec to work containers' revisions out from. It is the group itself, unless that `was_plain`.

        A container that is older than the sealing of its values has a revision that was made from them.
        """
        if not any(service.was_plain for service in group.services):
            return group
        has_key = {each.name for each in group.services if each.sealed and self.has(stack, each.sealed.name)}
        services = (
            self.unsealed(stack, s) if s.was_plain and s.name in has_key else s for s in group.services
        )
        return replace(group, services=tuple(services))

    def add(self, audience: Audience, keys: Mapping[str, bytes]) -> None:
        own = self._keyring.credentials.key.public_key()
        for name, key in keys.items():
            with suppress(ProtocolError):
                if not self.has(audience.stack, name) and fits(name, key):
                    sealed = seal(key, own, f"{_PURPOSE} {name}")
                    self.index[f"{audience.stack}/{name}"] = BlobInfo(audience, sealed)
                    self.added.emit(audience.stack, name)

    def drop(self, stack: str, name: str) -> None:
        self.index.pop(f"{stack}/{name}", None)

    def on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        """Takes the keys that the request brings for this node, since the next version may not."""
        stack = new.record.stack
        for box in stack.key_boxes:
            if not all(self.has(stack.name, name) for name in box.names):
                keys = open_box(box, unwrap(box.key, self._keyring.credentials.key))
                self.add(Audience(stack.name, new.record.home, box.constraints), keys)
