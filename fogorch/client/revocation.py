"""Revokes the key of a user, a node, a controller or a topology source."""

from contextlib import suppress
from dataclasses import replace

from fogorch.client import accounts, backup
from fogorch.client.nodes import lift_cordon, list_nodes
from fogorch.client.record_client import RecordClient
from fogorch.errors import FogorchError, InputError, NotFoundError
from fogorch.records.bindings import Binding
from fogorch.records.members import Liveness
from fogorch.records.requests import Request
from fogorch.records.revocations import EVERY_ZONE, Revocation, revocation_key
from fogorch.records.taints import CORDON, Effect, Taint
from fogorch.records.users import UserQuery
from fogorch.rpc import calls
from fogorch.rpc.messages import Query
from fogorch.rpc.reports import NodeInfo
from fogorch.security.identity import USERS, Role, read_certificate
from fogorch.spec.names import suggestion


def revoke_user(records: RecordClient, name: str) -> tuple[str, ...]:
    account = accounts.account_of(records, name)
    if account.fingerprint == records.credentials.identity.key:
        raise InputError("that is your own key; have another administrator revoke it")
    begun = records.connection.call(calls.FIND_CERTIFICATES, UserQuery(name)).unfinished
    earlier = (records.verified(Revocation, signed).record for signed in begun)
    keys = [account.fingerprint, *(r.holder for r in earlier if r.name == name and r.role in USERS)]
    warnings = (
        warning for key in dict.fromkeys(keys) for warning in _revoke(records, key, name, account.role)
    )
    return tuple(dict.fromkeys(warnings))


def remove_node(records: RecordClient, name: str, *, force: bool) -> tuple[str, ...]:
    connection = records.connection
    report = connection.call(calls.FIND_CERTIFICATES, UserQuery(name))
    begun = (records.verified(Revocation, signed).record for signed in report.unfinished)
    holders = (read_certificate(each)[0] for each in filter(records.trust.generation_of, report.found))
    roles = {holder.key: holder.role for holder in holders if holder.name == name}
    roles |= {revocation.holder: revocation.role for revocation in begun if revocation.name == name}
    roles = {key: role for key, role in roles.items() if role not in USERS}
    nodes = {info.name: info for info in list_nodes(connection)}
    if not roles:
        doubt = f", unless in {report.unreachable[0]}, which does not answer" if report.unreachable else ""
        raise NotFoundError(f"there is no node {name[:80]!r}{doubt or suggestion(name, nodes)}")
    warnings: list[str] = []
    if info := nodes.get(name):
        objections, warnings = _consequences(records, info, list(nodes.values()))
        if objections and not force:
            raise FogorchError(f"{objections[0]}, or give --force")
        if [other.address for other in nodes.values()].count(info.address) == 1:  # Or its successor has it.
            connection.shun(info.address)
    for key, role in roles.items():
        warnings += _revoke(records, key, name, role)
    if info:
        with suppress(FogorchError):  # The name may be used again, if its zone is still there.
            lift_cordon(records, info)
    return tuple(dict.fromkeys(warnings))


def _consequences(
    records: RecordClient, info: NodeInfo, nodes: list[NodeInfo]
) -> tuple[list[str], list[str]]:
    """Returns the objections to removing the node, which --force overrides, and warnings."""
    name, objections, warnings = info.name, [], []
    stored = backup.contents(backup.pages(records, info.zone))
    live = {
        request.stack.name: request for request in records.of_kind(Request, stored) if not request.deleted
    }
    bindings = (b.after(live[b.stack].purge) for b in records.of_kind(Binding, stored) if b.stack in live)
    with_data = {binding.stack for binding in bindings if binding.usable_by(name)}
    tasks = records.connection.call(calls.LIST_TASKS, Query()).tasks
    with_data |= {task.stack for task in tasks if task.found_volumes and task.node == name}
    if info.signer and sum(node.signer for node in nodes) == 1:
        objections.append(f"{name} is the only signer; promote another node first")
    if info.state is not Liveness.LOST and info.tasks and Taint(CORDON, Effect.DRAIN) not in info.taints:
        objections.append(f"{name} runs work; use `fogorch drain {name} --wait` first")
    if with_data:
        objections.append(f"{name} holds data of {', '.join(sorted(with_data))}; use `fogorch move` first")
    if info.signer:
        warnings.append(f"{name} still has the authority's key on its disk: wipe that")
    if bound := [stack for stack, request in live.items() if request.binder == name]:
        warnings.append(
            f"new data of {', '.join(bound)} takes `fogorch move --force` until a node is named {name}"
        )
    if fenced := [stack for stack, request in live.items() if name in request.voters]:
        warnings.append(f"a voter of {', '.join(fenced)} is missing until a node is named {name}")
    return objections, warnings


def _revoke(records: RecordClient, key: str, name: str, role: Role) -> tuple[str, ...]:
    """Returns warnings. Doing it again takes in the zones that did not answer before."""
    by = records.credentials.identity.key
    revocation = records.find(Revocation, revocation_key(key, by), "")
    if not revocation:
        revocation = Revocation(key, by, name, role)
        records.submit([records.sign(revocation)])
    inventory = records.connection.call(calls.CUT_OFF, records.sign(revocation))
    kept = tuple(sorted({*inventory.digests, *revocation.kept}))
    hashes = tuple(sorted({*inventory.hashes, *revocation.hashes}))
    zones = tuple(sorted({*inventory.zones, *revocation.zones})) if inventory.unreachable else (EVERY_ZONE,)
    counted = replace(revocation, counter=revocation.counter + 1, kept=kept, hashes=hashes, zones=zones)
    records.submit([records.sign(counted)])
    return tuple(
        f"{part} does not answer; it shuts {name} out once it is back, and you should then run this again"
        for part in inventory.unreachable
    )
