"""Lets a simulated node play one of another release, from its next start: `machine.release = OlderRelease`.

The agent is the one that ships. What changes is what it signs, and whose records it takes. It goes on calling
and storing as this release does, so only real processes can show the rest of an upgrade.
"""

from dataclasses import replace
from itertools import count
from typing import Any, TypeVar

from fogorch.codec import wire
from fogorch.errors import DeniedError, ProtocolError
from fogorch.records.tasks import Destination, MoveReason, TaskList
from fogorch.security.identity import Credentials
from fogorch.security.signing import Header, Signed, Verified
from fogorch.spec.versions import PROTOCOL
from node_agent.agent import Agent
from node_agent.clock import sleep
from sim.keys import NodeTrust

R = TypeVar("R")

NOVELTY = "Novelty"
"""The tag of a kind of record that only the newer release knows."""
_NOVELTIES_EVERY_S = 60
_UNKNOWN_FIELD = b"\xf0\x7f\x01"  # Number 2046, with the value 1.


class Release(NodeTrust):
    """This one. Each agent that starts gets its own."""

    def watch(self, agent: Agent) -> None:
        """Is shown the agent before that starts."""


class OlderRelease(Release):
    """As 0.1.0: it states no protocol, and refuses the records that need one and those of unknown kinds."""

    def watch(self, agent: Agent) -> None:
        _announce(agent, "", 0)

    def sign_payload(self, kind: str, payload: bytes, header: Header | None, by: Credentials) -> Signed:
        return super().sign_payload(kind, payload, None, by)

    def verify(self, kind: type[R], signed: Signed) -> Verified[R]:
        if (entry := super().verify(kind, signed)).protocol:
            raise DeniedError(f"the signature on a {kind.__name__} by {entry.author.name} is wrong")
        return entry

    def verify_header(self, signed: Signed) -> Verified[Header]:
        raise ProtocolError(f"there is no kind of record called {signed.kind[:40]!r}")


class NewerRelease(Release):
    """All that it signs has an unknown field, and its tasks have an unknown value of an enum.

    Every minute it signs two records of an unknown kind: one for its zone, and one for the whole fleet.
    """

    def watch(self, agent: Agent) -> None:
        _announce(agent, "99.0.0", PROTOCOL + 1)
        agent.routines.keep(lambda: self._publish_novelties(agent))

    def sign_payload(self, kind: str, payload: bytes, header: Header | None, by: Credentials) -> Signed:
        return super().sign_payload(kind, payload + _UNKNOWN_FIELD, header, by)

    def issue(self, record: R, credentials: Credentials) -> Verified[R]:
        """Other nodes see the unknown value, while the agent believes that it has signed the `record`."""
        stated: Any = record
        if isinstance(record, TaskList):
            unused = Destination("", "", wire.unknown_member(MoveReason, 99))  # Only `shed` asks for one.
            tasks = (task if task.shed else replace(task, destination=unused) for task in record.tasks)
            stated = replace(record, tasks=tuple(tasks))
        return replace(super().issue(stated, credentials), record=record)

    async def _publish_novelties(self, agent: Agent) -> None:
        for number in count(1):
            await sleep(_NOVELTIES_EVERY_S)
            credentials, author = agent.keyring.credentials, agent.keyring.identity.key
            for scope in ("zone", "fleet"):
                key = f"novelty/{scope}/{agent.me}"
                header = Header(NOVELTY, key, (number,), author, PROTOCOL + 1, scope == "fleet")
                agent.records.receive([self.sign_payload(NOVELTY, b"", header, credentials)], "")


def _announce(agent: Agent, release: str, protocol: int) -> None:
    agent._announcer.amend(lambda record: replace(record, release=release, protocol=protocol))
