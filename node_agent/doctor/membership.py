"""Checks of the node's identity, and of its way to the other nodes."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress

from fogorch.codec import wire
from fogorch.errors import FogorchError
from fogorch.records.members import NodeRecord
from fogorch.records.revocations import Revocation
from fogorch.rpc import calls
from fogorch.rpc.messages import UsageQuery, Wanted
from fogorch.rpc.reports import UsageReport
from fogorch.security.identity import Credentials, Identity
from fogorch.security.signing import Signed, Trust
from fogorch.spec.addresses import Address
from fogorch.spec.durations import format_duration
from fogorch.spec.versions import PROTOCOL
from node_agent.clock import Clock
from node_agent.doctor.findings import Finding, Level
from node_agent.doctor.measuring import judge_usage
from node_agent.folder import DataFolder
from node_agent.store.records import RECORDS
from node_agent.store.tables import peek
from node_agent.transport.grpc_transport import GrpcTransport
from node_agent.transport.interface import Peer

_PATIENCE_S = 5.0
_NAMED = 5
_ANEW = "to make it a node again, empty its data folder and join with a token"
_REJOIN = "free its name with `fogorch node rm`, then empty the folder and join again"


def check_membership(folder: DataFolder) -> Iterator[Finding]:
    try:
        if not folder.is_enrolled:
            text = f"{folder.path} belongs to no cluster"
            yield Finding(
                "certificates", Level.WARNING, text, "run `fogorch agent install` with --init or --join"
            )
            return
        enrolment = folder.read()
        credentials, trust = enrolment.credentials, Trust.of(enrolment.credentials)
        identity = credentials.identity
    except PermissionError:
        yield Finding(
            "certificates", Level.FAULT, f"{folder.path} cannot be read", "run this as the agent's user"
        )
        return
    except FogorchError as error:
        yield Finding("certificates", Level.FAULT, str(error), _REJOIN)
        return
    yield _judge(identity, trust.cluster)
    if folder.admin_config.exists():
        text = f"{folder.admin_config} gives whoever steals this box every node"
        yield Finding("certificates", Level.WARNING, text, "move it to your own machine")
    records = list(enrolment.first_contacts)
    try:
        records += _stored(folder)
    except FogorchError as error:
        yield Finding("state", Level.FAULT, str(error), _REJOIN)
    trust.learn_from(records)
    if not trust.is_current(identity.certificate):
        text = f"the authority's key has been replaced, and {identity.name} has not renewed"
        yield Finding("certificates", Level.WARNING, text, "a running agent renews once it reaches a signer")
    records = [signed for signed in records if trust.admits(signed.certificate)]
    records = [signed for signed in records if not (header := signed.header) or header.protocol <= PROTOCOL]
    revoked = {trust.verify(Revocation, s).record.holder for s in records if s.is_a(Revocation)}
    if identity.key in revoked:
        yield Finding("certificates", Level.FAULT, f"{identity.name} has been removed", _ANEW)
        return
    nodes = (trust.verify(NodeRecord, signed) for signed in records if signed.is_a(NodeRecord))
    peers = (n.record for n in nodes if n.author.key not in revoked and n.author.zone == identity.zone)
    addresses = {peer.node: peer.address for peer in peers}
    yield from _reach(credentials, addresses)


def runtime_of(folder: DataFolder) -> str:
    """Returns the runtime that the folder's agent last ran with, or "" if it never ran."""
    with suppress(FogorchError, OSError):
        credentials = folder.read().credentials
        nodes = (wire.decode(NodeRecord, s.payload) for s in _stored(folder) if s.is_a(NodeRecord))
        return next((each.runtime for each in nodes if each.node == credentials.identity.name), "")
    return ""


def _judge(identity: Identity, cluster: str) -> Finding:
    left_s, who = identity.expires_at - time.time(), f"{identity.name} of zone {identity.zone}"
    remedy = (
        "check the clock; a running agent renews it once it reaches a signer, on the signer's second port"
    )
    if left_s <= 0:
        return Finding(
            "certificates", Level.FAULT, f"that of {who} expired {format_duration(-left_s)} ago", remedy
        )
    text = f"{who}, in cluster {cluster}, for another {format_duration(left_s)}"
    if left_s < identity.life_s / 3:
        return Finding("certificates", Level.WARNING, text, remedy)
    return Finding("certificates", Level.OK, text)


def _stored(folder: DataFolder) -> list[Signed]:
    if not folder.state.exists():
        return []
    return list(peek(folder.state, RECORDS).values())


def _reach(credentials: Credentials, addresses: dict[str, str]) -> Iterator[Finding]:
    me = credentials.identity.name
    failures, usage = asyncio.run(_call_all(credentials, addresses))
    if me not in addresses or me in failures:
        text = failures.pop(me, "it has never run")
        remedy = "see `journalctl -u fogorch-agent`; if the address has changed, set `listen` anew"
        yield Finding("agent", Level.FAULT, text, remedy)
    else:
        yield Finding("agent", Level.OK, f"it answers at {addresses[me]}")
        yield from judge_usage(usage)
    others = len(addresses.keys() - {me})
    text = f"{others - len(failures)} of the zone's {others} other nodes answer"
    if failures:
        causes = "; ".join(f"{node}: {failure}" for node, failure in sorted(failures.items())[:_NAMED])
        remedy = "if those are on, open their ports in the firewalls between, in both directions"
        yield Finding(
            "peers", Level.FAULT if len(failures) == others else Level.WARNING, f"{text} ({causes})", remedy
        )
    else:
        yield Finding("peers", Level.OK, text if others else "it is alone in its zone")


async def _call_all(
    credentials: Credentials, addresses: dict[str, str]
) -> tuple[dict[str, str], UsageReport]:
    """Returns why nodes did not answer, and what this node's agent measures."""
    transport, failures = GrpcTransport(credentials, Address("127.0.0.1", 0), Clock(), _PATIENCE_S), {}
    usage = UsageReport((), ())

    async def call(peer: Peer) -> None:
        nonlocal usage
        try:
            if peer.name == credentials.identity.name:
                usage = await transport.call(peer, calls.READ_USAGE, UsageQuery(), _PATIENCE_S)
            else:
                await transport.call(peer, calls.FETCH, Wanted(()), _PATIENCE_S)
        except FogorchError as error:
            failures[peer.name] = str(error)

    await asyncio.gather(*(call(Peer(*pair)) for pair in addresses.items()))
    await transport.close()
    return failures, usage
