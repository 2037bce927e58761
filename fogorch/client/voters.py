"""Chooses the nodes that grant a stack's leases."""

from collections.abc import Sequence

from fogorch.client.connection import Connection
from fogorch.errors import InputError, NotFoundError, UnreachableError
from fogorch.records.requests import Request
from fogorch.rpc import calls
from fogorch.rpc.messages import Nothing
from fogorch.spec.names import suggestion
from fogorch.spec.ranking import rank
from fogorch.spec.stack import Stack

_MOST = 5


def choose(connection: Connection, last: Request, stack: Stack, named: Sequence[str]) -> tuple[str, ...]:
    """Two sets of voters could each grant a lease, so they never change while a service is fenced.

    The choice ignores who is alive, so that users on both sides of a partition make the same one.
    """
    named = tuple(sorted(set(named)))
    if not named and (last.voters or not any(group.is_fenced for group in stack.groups)):
        return last.voters
    if named != last.voters and any(group.is_fenced for group in (*last.stack.groups, *last.earlier)):
        raise InputError(
            f"the voters of {stack.name} cannot change while it is fenced; remove it first, with --wait"
        )
    nodes = [
        node.name for node in connection.call(calls.LIST_NODES, Nothing()).nodes if node.zone == last.home
    ]
    if not nodes:
        raise UnreachableError(f"zone {last.home} does not answer, so no voters can be chosen from its nodes")
    for name in (name for name in named if name not in nodes):
        raise NotFoundError(f"zone {last.home} has no node {name[:80]!r} to vote{suggestion(name, nodes)}")
    return named or tuple(sorted(rank(stack.name, nodes)[: min(_MOST, len(nodes) - 1 + len(nodes) % 2)]))
