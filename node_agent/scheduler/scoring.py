"""How a node scores itself. Each term looks at the node as it would be with the work on it."""

import math
from collections.abc import Callable, Iterable
from itertools import islice

from fogorch.learning.plugins import Plugin
from fogorch.records.bids import Bid, Score
from fogorch.records.node_view import NodeView
from fogorch.security.identity import TIERS
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group
from node_agent.scheduler.exclusions import exclusion

MAX_SLOTS_PER_BID = 64

_PLACE = 2.0
_PATHS = 10.0
_NEGLIGIBLE_MS = 1
_FARTHEST_MS = 10_000


def room(view: NodeView) -> float:
    """The share of the scarcest resource that is not reserved."""
    return 1 - max(_shares(view.reserved, view))


def idle(view: NodeView) -> float:
    """The same for live load, which includes what fogorch did not start. Disk counts only when it is full."""
    cpu, memory, _, net_in, net_out = _shares(view.used, view)
    return 1 - max(cpu, memory, net_in, net_out)


def balance(view: NodeView) -> float:
    """Whether CPU and memory run out together, so that neither is left stranded."""
    cpu, memory, *_ = _shares(view.reserved, view)
    return 1 - abs(cpu - memory)


def spread(view: NodeView) -> float:
    """The second copy on a node costs twice what each later one does: it is the one that buys no safety."""
    return -view.copies / 2 if view.copies > 1 else 0.0


def image(view: NodeView) -> float:
    return view.images_present


def near(view: NodeView) -> float:
    """Each doubling of the round trip costs as much as all the other terms together can give."""
    return -math.log2(1 + min(view.round_trip_ms or 0, _FARTHEST_MS) / _NEGLIGIBLE_MS)


def tier(view: NodeView) -> float:
    """So that work goes to the fog, and then to the cloud, only when the tier below is full."""
    return -TIERS.index(view.facts.get("node.tier", TIERS[0]))


TERMS: dict[Callable[[NodeView], float], float] = {
    room: 1.0,
    idle: 0.5,
    balance: 0.25,
    spread: 0.6,
    image: 0.15,
}


def score(view: NodeView, group: Group, plugin: Plugin) -> Score:
    """A plug-in replaces `TERMS`. Nearness, tiers and paths still count, since users are promised those."""
    terms = plugin.score(view, group) or {
        term.__name__: round(weight * term(view), 3) for term, weight in TERMS.items()
    }
    place = tier if view.round_trip_ms is None else near
    if place is near or place(view):
        terms[place.__name__] = round(_PLACE * place(view), 3)
    if view.paths_present:
        terms["paths"] = round(_PATHS * view.paths_present, 3)
    return Score(terms, tuple(taint.name for taint in view.taints))


def round_trip_ms(score: Score) -> float:
    """The round trip that the score's `near` stands for."""
    return (math.pow(2, min(64, -score.terms.get(near.__name__, 0) / _PLACE)) - 1) * _NEGLIGIBLE_MS


def bid(
    node: str, view: NodeView, group: Group, needs: Iterable[Resources], slots: int, plugin: Plugin
) -> Bid:
    """`needs` is what each further copy adds to the node's reservation."""
    scores: list[Score] = []
    for need in islice(needs, min(max(1, slots), MAX_SLOTS_PER_BID)):
        if refusal := exclusion(view, group, need):
            return Bid(node, tuple(scores), refusal)
        view = view.after(group, need)
        scores.append(score(view, group, plugin))
    return Bid(node, tuple(scores))


def _shares(amounts: Resources, view: NodeView) -> list[float]:
    return [min(1.0, amount / max(1, total)) for amount, total in zip(amounts, view.capacity, strict=True)]
