"""`move`: for a `replace` slot a new version of the request, for a `wait` slot a new step of its bindings."""

from dataclasses import dataclass, replace

from fogorch.client import drafts
from fogorch.client.author import Author, Basis
from fogorch.client.connection import Connection
from fogorch.client.nodes import find_node
from fogorch.client.receipts import Receipt
from fogorch.core import calls
from fogorch.core.bids import summarize_refusals
from fogorch.core.bindings import Binding, Stage
from fogorch.core.errors import FogorchError, InputError, NotFoundError
from fogorch.core.members import Liveness
from fogorch.core.messages import Nothing, Poll, Query, Tender
from fogorch.core.requests import Move, Request
from fogorch.core.stack import Group
from fogorch.core.tasks import Slot, State


@dataclass(frozen=True, slots=True)
class Order:
    service: str
    replica: int | None
    to: str
    allow_empty: bool
    force: bool


def move(connection: Connection, author: Author, stack: str, order: Order) -> Receipt:
    basis = author.look_up_current(stack)
    group = drafts.group_of(basis.request.stack, order.service)
    if group.everywhere:
        raise InputError(f"{order.service} is global: it runs once on each node, and cannot be moved")
    if order.replica is None and group.replicas > 1:
        raise InputError(f"{order.service} has {group.replicas} replicas; say which to move with --replica")
    slot = Slot(stack, group.name, order.replica or 0)
    bound = {b.claim: b for b in basis.bindings if b.replica == slot.replica and b.claim in group.claims}
    # Data can move while it is scaled down, which is when it can be copied safely.
    if not 0 <= slot.replica < group.replicas and not bound:
        raise NotFoundError(f"{order.service} has no replica {slot.replica}; they count from 0")
    if group.claims:
        bindings = _rebound(connection, slot, group, bound, order, basis.request)
        assert basis.signed
        return author.confirm(basis, [basis.signed, *map(author.sign, bindings)], changed=bool(bindings))
    return _reassign(connection, author, basis, slot, group, order)


def _reassign(
    connection: Connection, author: Author, basis: Basis, slot: Slot, group: Group, order: Order
) -> Receipt:
    rows = connection.call(calls.LIST_TASKS, Query(slot.stack)).tasks
    copies = [
        row
        for row in rows
        if (row.group, row.replica) == slot[1:] and row.node and row.state is not State.STOPPING
    ]
    if not copies:
        raise FogorchError(f"{slot} has no node to move from; `fogorch why {slot.stack}` says why")
    hosts, note = {row.node for row in copies}, f"move {order.service}/{slot.replica}"
    if hosts == {order.to}:
        if all(row.current for row in copies):
            return author.revise(basis, basis.request, note)
        step = None  # It is told to stay, which calls off a move that has not happened yet.
    else:
        zone = find_node(connection, order.to).zone if order.to else copies[0].zone
        if group.is_fenced and zone != basis.request.home:
            raise InputError(
                f"{order.service} is fenced, so it stays with its voters in zone {basis.request.home}"
            )
        _best_bidder(connection, Poll(Tender(slot.stack, group), order.to, zone), avoid=hosts)
        step = Move(
            group.name, slot.replica, 1 + max(row.attempt for row in copies), order.to, zone * bool(order.to)
        )
    return author.revise(basis, drafts.moved(basis.request, group.name, slot.replica, step), note)


def _rebound(
    connection: Connection,
    slot: Slot,
    group: Group,
    bound: dict[str, Binding],
    order: Order,
    request: Request,
) -> list[Binding]:
    homes = {binding.node for binding in bound.values() if binding.stage is not Stage.RELEASED}
    # At any other stage the slot may be changing hands this moment, so no one node can vouch for its stop.
    is_at_rest = sum(b.stage in (Stage.HELD, Stage.HANDED) for b in bound.values()) == len(group.claims)
    if is_at_rest and homes == {order.to} and not order.allow_empty:
        return []
    if not order.force:
        _check_handover(connection, slot, homes, is_at_rest)
    zone = (
        find_node(connection, order.to).zone
        if order.to
        else next((b.zone for b in bound.values() if b.stage is not Stage.RELEASED), request.home)
    )
    has_data = bool(homes) or any(binding.is_disputed(request.purge) for binding in bound.values())
    order = replace(order, allow_empty=order.allow_empty or not has_data)
    target = order.to if order.to in homes else _new_home(connection, slot, group, homes, order, zone)
    moves = 1 + max((binding.moves for binding in bound.values()), default=request.purge)
    return [
        Binding(
            slot.stack,
            claim,
            slot.replica,
            target,
            Stage.HANDED if order.force else Stage.MOVING,
            moves,
            previous=bound[claim].node if claim in bound else "",
            may_be_empty=order.allow_empty,
            zone=zone,
        )
        for claim in group.claims
    ]


def _check_handover(connection: Connection, slot: Slot, homes: set[str], is_at_rest: bool) -> None:
    advice = "use --force only if you are sure that it runs nowhere, or two copies will run"
    if not is_at_rest:
        raise FogorchError(f"{slot} is still being placed or moved; {advice}")
    alive = {
        node.name
        for node in connection.call(calls.LIST_NODES, Nothing()).nodes
        if node.state is Liveness.ALIVE
    }
    if silent := sorted(homes - alive):
        raise FogorchError(f"{silent[0]} does not answer, so it cannot stop {slot}; {advice}")


def _new_home(
    connection: Connection, slot: Slot, group: Group, homes: set[str], order: Order, zone: str
) -> str:
    if order.allow_empty:
        return _best_bidder(connection, Poll(Tender(slot.stack, group), order.to, zone), homes)
    volumes = tuple(volume.engine_name(slot.stack, slot.replica) for volume in group.volumes)
    if not order.to and not volumes:
        raise InputError(f"{slot} is tied to its node; name the one that has its files or devices with --to")
    advice = "; a move copies no data, so copy it first or start afresh with --allow-empty" * bool(volumes)
    return _best_bidder(
        connection, Poll(Tender(slot.stack, group, volumes=volumes), order.to, zone), homes, advice
    )


def _best_bidder(connection: Connection, poll: Poll, avoid: set[str], advice: str = "") -> str:
    answers, only = connection.call(calls.GATHER_BIDS, poll).bids, poll.node
    bids = [bid for bid in answers if bid.node not in avoid]
    if willing := [bid for bid in bids if bid.scores]:
        return max(willing, key=lambda bid: (bid.scores[0].rank, bid.node)).node
    if only in avoid:
        raise FogorchError(f"{only} has a copy already; wait for the move that is under way")
    cause = f"{only} is a node {bids[0].refusal}" if only else summarize_refusals(bids)
    raise FogorchError(f"it cannot move: {cause}{advice}")
