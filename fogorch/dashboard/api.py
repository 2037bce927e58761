"""What the page can ask. Each panel has a route of its own, so that a refusal costs only that panel."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from fogorch.client import Client, ComposeFile, InputError, NotFoundError, UsageInfo
from fogorch.dashboard.client_pool import ClientPool
from fogorch.dashboard.compose_form import check_replacement, find_existing, read_form, with_radars
from fogorch.learning.estimator.charts import DEFAULT_LEVEL, LEVEL_0, STEP
from fogorch.spec.resources import AXES
from fogorch.spec.stack import MAX_LEVEL

_SPANS_S = (900, 3600, 6 * 3600, 86400, 7 * 86400)
_POINTS = 240
_EVENTS = 200
_ANOMALIES = 500
_ROUNDS = 200


@dataclass(frozen=True, slots=True)
class Fields:
    """The fields of a query or of a JSON body."""

    values: Mapping[str, object]

    def text(self, name: str) -> str:
        if not isinstance(value := self.values.get(name, ""), str):
            raise InputError(f"{name} must be text")
        return value

    def number(self, name: str) -> float:
        try:
            if math.isfinite(number := float(self.text(name) or 0)):
                return number
        except ValueError:
            pass
        raise InputError(f"{name} must be a number, not {self.text(name)[:40]!r}")


def scale(clients: ClientPool, fields: Fields) -> object:
    """What the radar chart's levels stand for."""
    level_0 = dict(zip(AXES, LEVEL_0.tolist(), strict=True))
    return {"level_0": level_0, "step": STEP, "top": MAX_LEVEL, "default": DEFAULT_LEVEL}


def nodes(clients: ClientPool, fields: Fields) -> object:
    silent: list[str] = []
    with clients.lend() as client:
        return {"rows": client.nodes(on_silence=silent.extend), "unreachable": silent}


def tasks(clients: ClientPool, fields: Fields) -> object:
    silent: list[str] = []
    with clients.lend() as client:
        return {"rows": client.tasks(on_silence=silent.extend), "unreachable": silent}


def events(clients: ClientPool, fields: Fields) -> object:
    """Newest first. Anomalies are counted apart, so that a burst of starts does not push them out."""
    with clients.lend() as client:
        report = client.events()
    newest = report.events[::-1]
    anomalies = [event for event in newest if event.anomaly][:_ANOMALIES]
    return {"events": newest[:_EVENTS], "anomalies": anomalies, "unreachable": report.unreachable}


def advice(clients: ClientPool, fields: Fields) -> object:
    with clients.lend() as client:
        return client.advise(fields.text("stack"))


def bids(clients: ClientPool, fields: Fields) -> object:
    """For one slot: a large stack's bids come to megabytes."""
    slot, node = (fields.text("group"), fields.number("replica")), fields.text("node")
    with clients.lend() as client:
        placements = client.why(fields.text("stack"))
    found = [each for each in placements if each.group == slot[0] and slot[1] in each.replicas]
    if not found:
        raise NotFoundError(f"{slot[0][:80]}/{slot[1]:g} is not placed, and does not wait for a node")
    return next((each for each in found if each.node == node), found[0])


def series(clients: ClientPool, fields: Fields) -> object:
    """Over `over_s` or, without that, the shortest span that reaches back to before the time `around`.

    That time is by the node's clock, which only the series itself can be compared with.
    """
    over_s, around = fields.number("over_s"), fields.number("around")
    if not 0 <= over_s <= _SPANS_S[-1]:
        raise InputError("a series can cover a week at most")
    with clients.lend() as client:
        for span_s in (over_s,) if over_s else _SPANS_S:
            row = _usage(client, fields, span_s)
            if not row.series or row.series[-1].time - around < 0.75 * span_s:
                break
    return {"over_s": span_s, "usage": row}


def models(clients: ClientPool, fields: Fields) -> object:
    with clients.lend() as client:
        report = client.estimator()
    releases = report.releases and replace(report.releases, rounds=report.releases.rounds[-_ROUNDS:])
    return replace(report, releases=releases)


def check(clients: ClientPool, fields: Fields) -> object:
    compose = _compose(fields)
    services = [{"name": service.name, "radar": service.radar} for service in compose.stack.services.values()]
    return {"stack": compose.stack.name, "services": services, "warnings": compose.warnings}


def preview(clients: ClientPool, fields: Fields) -> object:
    compose, zone = _compose(fields), fields.text("zone")
    with clients.lend() as client:
        existing = find_existing(client, compose.name, zone)  # First, so it is no newer than what is shown.
        found = client.preview(compose, zone=zone or None)
    placements = [replace(each, bids=()) for each in found.placements]
    return {
        "changes": found.changes,
        "placements": placements,
        "warnings": found.warnings,
        "existing": existing,
    }


def deploy(clients: ClientPool, fields: Fields) -> object:
    compose, zone = _compose(fields), fields.text("zone")
    with clients.lend() as client:
        check_replacement(find_existing(client, compose.name, zone), fields.text("replaces"))
        return client.deploy(compose, zone=zone or None)


def _compose(fields: Fields) -> ComposeFile:
    compose = read_form(fields.text("text"), fields.text("name"))
    return with_radars(compose, fields.values.get("radars", {}))


def _usage(client: Client, fields: Fields, over_s: float) -> UsageInfo:
    node, stack, service = map(fields.text, ("node", "stack", "service"))
    if not node:
        raise InputError("a series needs a node")
    report = client.usage(stack or None, over_s=over_s, node=node, points=_POINTS)
    for row in report.rows:
        if (row.stack, row.service, row.replica) == (stack, service, fields.number("replica")):
            return row
    if report.unreachable or not stack:
        raise NotFoundError(f"{node[:80]} keeps this history, and does not answer")
    raise NotFoundError(f"{node[:80]} no longer runs this container, so it shows no history for it")


ROUTES: Mapping[str, Callable[[ClientPool, Fields], object]] = {
    **{f"GET /api/{f.__name__}": f for f in (scale, nodes, tasks, events, advice, bids, series, models)},
    **{f"POST /api/{f.__name__}": f for f in (check, preview, deploy)},
}
