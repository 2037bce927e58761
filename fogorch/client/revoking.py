"""Ends the key of a user, or of a node, a controller or a topology source."""

from dataclasses import replace

from fogorch.client import accounts, tainting
from fogorch.client.author import Author
from fogorch.core import calls
from fogorch.core.errors import FogorchError, InputError, NotFoundError
from fogorch.core.identity import Role
from fogorch.core.members import Liveness
from fogorch.core.messages import Nothing
from fogorch.core.names import suggestion
from fogorch.core.reports import NodeInfo
from fogorch.core.revocations import Revocation, revocation_key
from fogorch.core.taints import CORDON, Effect, Taint
from fogorch.core.users import UserQuery

_ZONE = "zone "


def revoke_user(author: Author, name: str) -> tuple[str, ...]:
    account = accounts.account_of(author, name)
    if account.fingerprint == author.credentials.identity.key:
        raise InputError("that is your own key; have another administrator revoke it")
    return _revoke(author, account.fingerprint, name, account.role)


def remove_node(author: Author, name: str, *, force: bool) -> tuple[str, ...]:
    connection = author.connection
    report = connection.call(calls.FIND_CERTIFICATES, UserQuery(name))
    holders = {
        holder.key: holder for holder in map(author.trust.holder_of, report.found) if holder.name == name
    }
    nodes = {info.name: info for info in connection.call(calls.LIST_NODES, Nothing()).nodes}
    if not holders:
        doubt = f", unless in {report.unreachable[0]}, which does not answer" if report.unreachable else ""
        raise NotFoundError(f"there is no node {name[:80]!r}{doubt or suggestion(name, nodes)}")
    warnings = []
    if info := nodes.get(name):
        if not force:
            _check_dispensable(info, list(nodes.values()))
        if info.signer:
            warnings.append(f"{name} still has the authority's key on its disk: wipe that")
        tainting.lift(author, info, CORDON)  # The name may be used again.
        connection.shun(info.address)
    for holder in holders.values():
        warnings += _revoke(author, holder.key, name, holder.role)
    return tuple(dict.fromkeys(warnings))


def _check_dispensable(info: NodeInfo, nodes: list[NodeInfo]) -> None:
    if info.signer and sum(node.signer for node in nodes) == 1:
        raise FogorchError(f"{info.name} is the only signer; promote another node first, or use --force")
    if info.state is not Liveness.LOST and info.tasks and Taint(CORDON, Effect.DRAIN) not in info.taints:
        raise FogorchError(f"{info.name} runs work; use `fogorch drain {info.name} --wait` first, or --force")


def _revoke(author: Author, key: str, name: str, role: Role) -> tuple[str, ...]:
    """Returns warnings. Doing it again takes in the zones that did not answer before."""
    by = author.credentials.identity.key
    revocation = author.find(Revocation, revocation_key(key, by), "")
    if not revocation:
        revocation = Revocation(key, by, name, role)
        author.submit([author.sign(revocation)])
    inventory = author.connection.call(calls.CUT_OFF, author.sign(revocation))
    silent = tuple(zone.removeprefix(_ZONE) for zone in inventory.unreachable)
    kept = tuple(sorted({*inventory.digests, *revocation.kept}))
    spared = tuple(zone for zone in silent if revocation.spares(zone))
    author.submit(
        [author.sign(replace(revocation, counter=revocation.counter + 1, kept=kept, spared=spared))]
    )
    return tuple(f"zone {zone} does not answer, and shuts {name} out once it is back" for zone in silent)
