"""This node's end of handshakes with the nodes of other zones."""

from dataclasses import dataclass

from fogorch.errors import DeniedError, RevokedError
from fogorch.security.handshake import Handshake, Hello, Keys
from fogorch.security.identity import Identity, Role
from node_agent.store.keyring import Keyring
from node_agent.store.records import RecordStore


@dataclass(eq=False, repr=False)
class Handshakes:
    _keyring: Keyring
    _records: RecordStore

    def begin(self) -> Handshake:
        return Handshake(self._keyring.credentials)

    def answer(self, hello: Hello, purpose: bytes) -> tuple[Identity, Hello, Keys]:
        """Returns the caller, and what to send it."""
        caller, handshake = self._node_of(hello), self.begin()
        return caller, handshake.hello, handshake.finish(hello, purpose, is_caller=False)

    def finish(self, begun: Handshake, answer: Hello, purpose: bytes, zone: str) -> tuple[Identity, Keys]:
        """Only a node of `zone` may have answered."""
        node = self._node_of(answer)
        if node.zone != zone:
            raise DeniedError(f"{node.name} has answered in the place of zone {zone}")
        return node, begun.finish(answer, purpose, is_caller=True)

    def check(self, node: Identity) -> None:
        """A session may outlast its key, or the authority's."""
        self._keyring.trust.check_caller(node)
        if node.key in self._records.revoked:
            raise RevokedError.of(node.role, node.name)

    def _node_of(self, hello: Hello) -> Identity:
        node = self._keyring.trust.holder_of(hello.certificate)
        if node.role is not Role.NODE:
            raise DeniedError(f"the {node.role} {node.name} is no node")
        self.check(node)
        return node
