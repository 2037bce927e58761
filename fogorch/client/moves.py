"""`move`: for a `replace` slot a new version of the request, for a `wait` slot a new step of its bindings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from fogorch.client import request_edits
from fogorch.client.connection import Connection
from fogorch.client.nodes import find_node
from fogorch.client.receipts import Receipt
from fogorch.client.record_client import RecordClient, StackState
from fogorch.errors import FogorchError, InputError, NotFoundError
from fogorch.records.bids import Bid, BidRequest, Refusal, summarize_refusals
from fogorch.records.bindings import Binding, Stage
from fogorch.records.members import Liveness
from fogorch.records.requests import Move, Request
from fogorch.records.tasks import SOUND, Slot, State
from fogorch.rpc import calls
from fogorch.rpc.messages import Nothing, Poll, Query
from fogorch.rpc.reports import TaskInfo
from fogorch.spec.stack import Group, OnLoss


@dataclass(frozen=True, slots=True)
class Order:
    service: str
    replica: int | None
    to: str
    allow_empty: bool
    force: bool
    use_existing: bool


def move(connection: Connection, author: RecordClient, stack: str, order: Order) -> Receipt:
    state = author.look_up_current(stack)
    group = request_edits.group_of(state.request.stack, order.service)
    if group.everywhere and order.to and order.allow_empty:
        return _start_afresh(connection, author, state, group, order)
    if group.everywhere:
        raise InputError(f"{order.service} is global: it runs once on each node, and cannot be moved")
    if order.replica is None and group.replicas > 1:
        raise InputError(f"{order.service} has {group.replicas} replicas; say which to move with --replica")
    slot = Slot(stack, group.name, order.replica or 0)
    bound = {b.claim: b for b in state.bindings if b.replica == slot.replica and b.claim in group.claims}
    # Data can move while it is scaled down, which is when it can be copied safely.
    if not 0 <= slot.replica < group.replicas and not bound:
        raise NotFoundError(f"{order.service} has no replica {slot.replica}; they count from 0")
    rows = connection.call(calls.LIST_TASKS, Query(slot.stack)).tasks
    copies = [
        row
        for row in rows
        if (row.group, row.replica) == slot[1:] and row.node and row.state is not State.STOPPING
    ]
    if not order.allow_empty and any(row.found_volumes and row.node != order.to for row in copies):
        raise InputError(
            f"{slot} has data in a volume that its image declares, and a move copies no data; deploy the "
            "stack again, so that it can be moved with its data, or start afresh with --allow-empty"
        )
    once = replace(group, on_loss=OnLoss.WAIT).claims
    stale = [b for b in state.bindings if b.replica == slot.replica and b.claim in once]
    if group.claims:
        bindings = _rebound(connection, slot, group, bound, order, state.request, copies)
    elif stale and order.force and order.to:  # They are from when it last waited for its node.
        zone, known = find_node(connection, order.to).zone, {binding.claim: binding for binding in stale}
        bindings = _steps(slot, list(known), known, replace(order, allow_empty=True), zone, state.request)
    else:
        return _reassign(connection, author, state, slot, group, order, copies)
    assert state.signed
    return author.confirm(state, [state.signed, *map(author.sign, bindings)], changed=bool(bindings))


def _start_afresh(
    connection: Connection, author: RecordClient, state: StackState, group: Group, order: Order
) -> Receipt:
    """Accepts the loss of data that has no bindings."""
    find_node(connection, order.to)
    draft = request_edits.started_afresh(state.request, group.name, order.to)
    return author.revise(state, draft, f"start {order.service} afresh on {order.to}")


def _reassign(
    connection: Connection,
    author: RecordClient,
    state: StackState,
    slot: Slot,
    group: Group,
    order: Order,
    copies: list[TaskInfo],
) -> Receipt:
    if not copies:
        raise FogorchError(f"{slot} has no node to move from; `fogorch why {slot.stack}` says why")
    hosts, note = {row.node for row in copies}, f"move {order.service}/{slot.replica}"
    if hosts == {order.to} and order.allow_empty and any(row.found_volumes for row in copies):
        return _start_afresh(connection, author, state, group, order)
    if hosts == {order.to}:
        if all(row.current for row in copies):
            return author.revise(state, state.request, note)
        step = None  # It is told to stay, which calls off a move that has not happened yet.
    else:
        zone = find_node(connection, order.to).zone if order.to else copies[0].zone
        if group.is_fenced and zone != state.request.home:
            raise InputError(
                f"{order.service} is fenced, so it stays with its voters in zone {state.request.home}"
            )
        poll = Poll(BidRequest(slot.stack, group), order.to, zone)
        _best_bidder(connection.call(calls.GATHER_BIDS, poll).bids, order.to, avoid=hosts)
        step = Move(
            group.name, slot.replica, 1 + max(row.attempt for row in copies), order.to, zone * bool(order.to)
        )
    return author.revise(state, request_edits.moved(state.request, group.name, slot.replica, step), note)


def _rebound(
    connection: Connection,
    slot: Slot,
    group: Group,
    bound: dict[str, Binding],
    order: Order,
    request: Request,
    copies: Sequence[TaskInfo],
) -> list[Binding]:
    homes = {binding.node for binding in bound.values() if binding.stage is not Stage.RELEASED}
    # At any other stage the slot may be changing hands this moment, so no one node can vouch for its stop.
    settled = [binding for binding in bound.values() if binding.stage in (Stage.HELD, Stage.HANDED)]
    is_at_rest = {claim for claim in group.claims if not claim.startswith("path:")} <= {
        b.claim for b in settled
    }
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
    if order.to not in homes:
        is_live = not order.allow_empty and any(row.state in SOUND for row in copies)
        bid_request = _bid_request(slot, group, order)
        bids = connection.call(calls.GATHER_BIDS, Poll(bid_request, order.to, zone)).bids
        # Whatever was copied while it runs lacks what it has written since.
        outdated = {bid.node for bid in bids if is_live} | _former(bound)
        sources = partial(_image_volumes_at, connection, bid_request, settled)
        order = replace(order, to=_new_home(bids, homes, outdated, order, sources))
    return _steps(slot, group.claims, bound, order, zone, request)


def _steps(
    slot: Slot, claims: Sequence[str], bound: dict[str, Binding], order: Order, zone: str, request: Request
) -> list[Binding]:
    moves = 1 + max((binding.moves for binding in bound.values()), default=request.purge)
    home = next((binding.node for binding in bound.values()), "")
    return [
        Binding(
            slot.stack,
            claim,
            slot.replica,
            order.to,
            Stage.HANDED if order.force else Stage.MOVING,
            moves,
            previous=bound[claim].node if claim in bound else home,
            may_be_empty=order.allow_empty,
            zone=zone,
            former=tuple(sorted(_former(bound) - {order.to})),
        )
        for claim in claims
    ]


def _former(bound: dict[str, Binding]) -> set[str]:
    """The nodes that may have an older copy of the data."""
    return {node for binding in bound.values() for node in binding.older_copies}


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


def _bid_request(slot: Slot, group: Group, order: Order) -> BidRequest:
    names = tuple(volume.engine_name(slot.stack, slot.replica) for volume in group.volumes)
    if not (order.to or order.allow_empty or group.has_data or names):
        raise InputError(f"{slot} is tied to its node; name the one that has its devices with --to")
    return BidRequest(slot.stack, group, volumes=() if order.allow_empty else names, replica=slot.replica)


def _image_volumes_at(connection: Connection, bid_request: BidRequest, bindings: Sequence[Binding]) -> str:
    """In words. Each node has a name of its own for the volume of an image."""
    if not bindings or not any(service.image_volumes for service in bid_request.group.services):
        return ""
    home = bindings[0]
    bids = connection.call(calls.GATHER_BIDS, Poll(bid_request, home.node, home.zone)).bids
    return "".join(f" ({home.node} has {', '.join(bid.present)})" for bid in bids if bid.present)


def _new_home(
    bids: Sequence[Bid], homes: set[str], outdated: set[str], order: Order, sources: Callable[[], str]
) -> str:
    others = [bid for bid in bids if bid.node not in homes]
    lacking = {bid.node for bid in others if bid.missing and not order.allow_empty}
    stale = {bid.node for bid in others if bid.present and bid.node in outdated and not order.use_existing}

    def judged(bid: Bid) -> Bid:
        if bid.node in lacking:
            return Bid(bid.node, refusal=Refusal(f"without {', '.join(bid.missing)}"))
        if bid.scores and bid.node in stale:
            return Bid(bid.node, refusal=Refusal(f"that may have an older copy of {', '.join(bid.present)}"))
        return bid

    def advice() -> str:
        if stale - lacking:
            return "; stop the service and refresh that copy, or take it as it is, and say --use-existing"
        return (
            f"; a move copies no data, so scale it to 0 and copy that first{sources()}, or start afresh with "
            "--allow-empty"
            if lacking
            else ""
        )

    return _best_bidder(list(map(judged, bids)), order.to, homes, advice)


def _best_bidder(answers: Sequence[Bid], only: str, avoid: set[str], advice: Callable[[], str] = str) -> str:
    bids = [bid for bid in answers if bid.node not in avoid]
    if willing := [bid for bid in bids if bid.scores]:
        return max(willing, key=lambda bid: (bid.scores[0].rank, bid.node)).node
    if only in avoid:
        raise FogorchError(f"{only} has a copy already; wait for the move that is under way")
    cause = f"{only} is a node {bids[0].refusal}" if only else summarize_refusals(bids)
    raise FogorchError(f"it cannot move: {cause}{advice()}")
