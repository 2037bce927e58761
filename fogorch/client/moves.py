"""Moves a slot to another node.

A `replace` slot moves by a new version of the request, and a `wait` slot by a new step of its bindings.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from fogorch.client import request_edits
from fogorch.client.nodes import find_node, list_nodes
from fogorch.client.record_client import Receipt, RecordClient, StackState
from fogorch.errors import FogorchError, InputError, NotFoundError
from fogorch.records.bids import Bid, BidRequest, Refusal, summarize_refusals
from fogorch.records.bindings import Binding, Stage
from fogorch.records.members import Liveness
from fogorch.records.requests import Move
from fogorch.records.tasks import SOUND, Slot, State
from fogorch.rpc import calls
from fogorch.rpc.messages import BidQuery, Query
from fogorch.rpc.reports import TaskInfo
from fogorch.spec.stack import ClaimKind, Group, OnLoss


@dataclass
class SlotMove:
    """One call of `Client.move`, with its arguments. `submit` fills in `to` if the user left that open."""

    records: RecordClient
    state: StackState
    service: str
    replica: int | None
    to: str
    allow_empty: bool
    force: bool
    use_existing: bool

    def __post_init__(self) -> None:
        self._connection, self._request = self.records.connection, self.state.request
        self._group = request_edits.group_of(self._request.stack, self.service)
        self._slot = Slot(self._request.stack.name, self._group.name, self.replica or 0)

    def submit(self) -> Receipt:
        group, slot, state = self._group, self._slot, self.state
        if group.everywhere and self.to and self.allow_empty:
            return self._start_afresh()
        if group.everywhere:
            raise InputError(f"{self.service} is global: it runs once on each node, and cannot be moved")
        if self.replica is None and group.replicas > 1:
            raise InputError(
                f"{self.service} has {group.replicas} replicas; say which to move with --replica"
            )
        bound = self._bindings(group)
        # Data can move while it is scaled down, which is when it can be copied safely.
        if not 0 <= slot.replica < group.replicas and not bound:
            raise NotFoundError(f"{self.service} has no replica {slot.replica}; they count from 0")
        rows = self._connection.call(calls.LIST_TASKS, Query(slot.stack)).tasks
        placed = (row for row in rows if row.node and row.state is not State.STOPPING)
        copies = [row for row in placed if (row.group, row.replica) == (slot.group, slot.replica)]
        if not self.allow_empty and any(row.found_volumes and row.node != self.to for row in copies):
            raise InputError(
                f"{slot} has data in a volume that its image declares, and a move copies no data; deploy the "
                "stack again, so that it can be moved with its data, or start afresh with --allow-empty"
            )
        stale = self._bindings(replace(group, on_loss=OnLoss.WAIT))
        if group.claims:
            steps = self._rebind(bound, copies)
        elif stale and self.force and self.to:  # They are from when it last waited for its node.
            self.allow_empty = True
            steps = self._steps(stale, stale, find_node(self._connection, self.to).zone)
        else:
            return self._reassign(copies)
        assert state.signed
        return self.records.confirm(
            state, [state.signed, *map(self.records.sign, steps)], changed=bool(steps)
        )

    def _bindings(self, group: Group) -> dict[str, Binding]:
        own = (binding for binding in self.state.bindings if binding.replica == self._slot.replica)
        return {binding.claim: binding for binding in own if binding.claim in group.claims}

    def _gather_bids(self, bid_request: BidRequest, node: str, zone: str) -> tuple[Bid, ...]:
        return self._connection.call(calls.GATHER_BIDS, BidQuery(bid_request, node, zone)).bids

    def _start_afresh(self) -> Receipt:
        """Accepts the loss of data that has no bindings."""
        find_node(self._connection, self.to)
        draft = request_edits.started_afresh(self._request, self._group.name, self.to)
        return self.records.revise(self.state, draft, f"start {self.service} afresh on {self.to}")

    def _reassign(self, copies: Sequence[TaskInfo]) -> Receipt:
        slot, to, home = self._slot, self.to, self._request.home
        if not copies:
            raise FogorchError(f"{slot} has no node to move from; `fogorch why {slot.stack}` says why")
        hosts, command = {row.node for row in copies}, f"move {self.service}/{slot.replica}"
        if hosts == {to} and self.allow_empty and any(row.found_volumes for row in copies):
            return self._start_afresh()
        if hosts == {to}:
            if all(row.current for row in copies):
                return self.records.revise(self.state, self._request, command)
            step = None  # It is told to stay, which calls off a move that has not happened yet.
        else:
            zone = find_node(self._connection, to).zone if to else copies[0].zone
            if self._group.is_fenced and zone != home:
                raise InputError(f"{self.service} is fenced, so it stays with its voters in zone {home}")
            _best_bidder(self._gather_bids(BidRequest(slot.stack, self._group), to, zone), to, avoid=hosts)
            step = Move(
                slot.group, slot.replica, 1 + max(row.attempt for row in copies), to, zone if to else ""
            )
        draft = request_edits.moved(self._request, slot.group, slot.replica, step)
        return self.records.revise(self.state, draft, command)

    def _rebind(self, bound: dict[str, Binding], copies: Sequence[TaskInfo]) -> list[Binding]:
        held = [binding for binding in bound.values() if binding.stage is not Stage.RELEASED]
        homes = {binding.node for binding in held}
        # At any other stage the slot may be changing hands right now, so no node can vouch for its stop.
        settled = [binding for binding in held if binding.stage in (Stage.HELD, Stage.HANDED)]
        needed = {claim for claim in self._group.claims if not ClaimKind.PATH.name_in(claim)}
        is_at_rest = needed <= {binding.claim for binding in settled}
        if is_at_rest and homes == {self.to} and not self.allow_empty:
            return []
        if not self.force:
            self._check_handover(homes, is_at_rest)
        zone = held[0].zone if held else self._request.home
        if self.to:
            zone = find_node(self._connection, self.to).zone
        if not homes and not any(binding.is_disputed(self._request.purge) for binding in bound.values()):
            self.allow_empty = True  # There is no data to lose.
        if self.to not in homes:
            is_live = not self.allow_empty and any(row.state in SOUND for row in copies)
            bids = self._gather_bids(self._bid_request(), self.to, zone)
            # Whatever was copied while it runs lacks what it has written since.
            outdated = {bid.node for bid in bids if is_live} | _former(bound)
            self.to = self._new_home(bids, homes, outdated, settled)
        return self._steps(self._group.claims, bound, zone)

    def _steps(self, claims: Iterable[str], bound: dict[str, Binding], zone: str) -> list[Binding]:
        moves = 1 + max((binding.moves for binding in bound.values()), default=self._request.purge)
        home = next((binding.node for binding in bound.values()), "")
        return [
            Binding(
                self._slot.stack,
                claim,
                self._slot.replica,
                self.to,
                Stage.HANDED if self.force else Stage.MOVING,
                moves,
                previous=bound[claim].node if claim in bound else home,
                may_be_empty=self.allow_empty,
                zone=zone,
                former=tuple(sorted(_former(bound) - {self.to})),
            )
            for claim in claims
        ]

    def _check_handover(self, homes: set[str], is_at_rest: bool) -> None:
        advice = "use --force only if you are sure that it runs nowhere, or two copies will run"
        if not is_at_rest:
            raise FogorchError(f"{self._slot} is still being placed or moved; {advice}")
        alive = {node.name for node in list_nodes(self._connection) if node.state is Liveness.ALIVE}
        if silent := sorted(homes - alive):
            raise FogorchError(f"{silent[0]} does not answer, so it cannot stop {self._slot}; {advice}")

    def _bid_request(self) -> BidRequest:
        slot, group = self._slot, self._group
        names = tuple(volume.engine_name(slot.stack, slot.replica) for volume in group.volumes)
        if not (self.to or self.allow_empty or group.has_data or names):
            raise InputError(f"{slot} is tied to its node; name the one that has its devices with --to")
        return BidRequest(slot.stack, group, volumes=() if self.allow_empty else names, replica=slot.replica)

    def _new_home(
        self, bids: Sequence[Bid], homes: set[str], outdated: set[str], settled: list[Binding]
    ) -> str:
        others = [bid for bid in bids if bid.node not in homes]
        lacking = {bid.node for bid in others if bid.missing and not self.allow_empty}
        stale = {bid.node for bid in others if bid.present and bid.node in outdated and not self.use_existing}

        def judged(bid: Bid) -> Bid:
            if bid.node in lacking:
                return Bid(bid.node, refusal=Refusal(f"without {', '.join(bid.missing)}"))
            if bid.scores and bid.node in stale:
                return Bid(
                    bid.node, refusal=Refusal(f"that may have an older copy of {', '.join(bid.present)}")
                )
            return bid

        def advice() -> str:
            if stale - lacking:
                return "; stop the service and refresh that copy, or take it as it is, and say --use-existing"
            if not lacking:
                return ""
            copy = f"scale it to 0 and copy that first{self._describe_image_volumes(settled)}"
            return f"; a move copies no data, so {copy}, or start afresh with --allow-empty"

        return _best_bidder(list(map(judged, bids)), self.to, homes, advice)

    def _describe_image_volumes(self, settled: Sequence[Binding]) -> str:
        """Each node has a name of its own for the volume of an image, so the old node is asked for it."""
        if not settled or not any(service.image_volumes for service in self._group.services):
            return ""
        bids = self._gather_bids(self._bid_request(), settled[0].node, settled[0].zone)
        return "".join(f" ({settled[0].node} has {', '.join(bid.present)})" for bid in bids if bid.present)


def _former(bound: dict[str, Binding]) -> set[str]:
    """The nodes that may have an older copy of the data."""
    return {node for binding in bound.values() for node in binding.older_copies}


def _best_bidder(answers: Sequence[Bid], only: str, avoid: set[str], advice: Callable[[], str] = str) -> str:
    bids = [bid for bid in answers if bid.node not in avoid]
    if willing := [bid for bid in bids if bid.scores]:
        return max(willing, key=lambda bid: (bid.scores[0].rank, bid.node)).node
    if only in avoid:
        raise FogorchError(f"{only} has a copy already; wait for the move that is under way")
    cause = f"{only} is a node {bids[0].refusal}" if only else summarize_refusals(bids)
    raise FogorchError(f"it cannot move: {cause}{advice()}")
