"""The winner is a pure function of the bids, so the steward, the host and `fogorch why` all find the same."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from fogorch.records.bids import Bid, Refusal
from fogorch.records.tasks import Slot
from fogorch.spec.ranking import weight
from fogorch.spec.stack import Group, MountKind
from node_agent.volumes.storage import Lifetime, Storage

STALE_BID_MARGIN = 0.1


def ranked(slot: Slot, bids: Sequence[Bid]) -> list[Bid]:
    """Puts the best first and refusals last. Ties differ by slot, so that equal nodes share a burst."""
    key = str(slot)
    scored = [bid for bid in bids if bid.scores]
    scored.sort(key=lambda bid: (bid.scores[0].rank, weight(key, bid.node)), reverse=True)
    return scored + sorted((bid for bid in bids if not bid.scores), key=lambda bid: bid.node)


def winner(slot: Slot, bids: Sequence[Bid]) -> str | None:
    return next((bid.node for bid in ranked(slot, bids) if bid.scores), None)


def decide(slots: Iterable[Slot], bids: Iterable[Bid]) -> Iterator[tuple[Slot, tuple[Bid, ...]]]:
    """Yields each slot with the bids that stood for it, the winner's first, until the scores run out."""
    left = {bid.node: bid for bid in bids}
    for slot in slots:
        standing = ranked(slot, [Bid(b.node, b.scores[:1]) if b.scores else b for b in left.values()])
        if not standing or not standing[0].scores:
            return
        yield slot, tuple(standing)
        won = left[standing[0].node]
        if not won.scores[1:] and not won.refusal:
            return  # It would take more than it was asked about, so the next slot needs new bids.
        left[won.node] = Bid(won.node, won.scores[1:], won.refusal)


def by_data(stack: str, group: Group, bids: Collection[Bid]) -> Callable[[Bid], Bid] | None:
    """Keeps a first replica to the nodes that already have the most of its volumes, and then of its paths.

    None if no node has any. If several have a volume that is the stack's alone, a user must choose.
    """
    shares = {b.node: (sum(not name.startswith("/") for name in b.present), len(b.present)) for b in bids}
    if not any(most := max(shares.values(), default=())):
        return None
    own = (v for v in group.volumes if not (v.name or v.external or v.options.keys() - {"labels"}))
    names = {str(Storage(MountKind.VOLUME, volume.engine_name(stack, 0), Lifetime.STACK)) for volume in own}
    copies = {bid.node for bid in bids if not names.isdisjoint(bid.present)}

    def judged(bid: Bid) -> Bid:
        if len(copies) > 1 and bid.node in copies:
            reason = "with one of several copies of its data (choose one by a constraint)"
        elif shares.get(bid.node) != most or len(copies) > 1:
            reason = "without its data"
        else:
            return bid
        return Bid(bid.node, refusal=Refusal(reason))

    return judged


def is_outbid(fresh: Bid, bids: Iterable[Bid]) -> bool:
    """Whether a winner has become clearly worse than the runner-up since it bid.

    In a burst, many stewards choose the same node. Without this it would fill up while the others stay idle.
    """
    purity, total = fresh.scores[0].rank
    floor = (purity, total + STALE_BID_MARGIN)
    return any(bid.scores and bid.node != fresh.node and bid.scores[0].rank > floor for bid in bids)
