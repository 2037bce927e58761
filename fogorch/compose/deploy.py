"""A service's `deploy`, `restart` and `x-fogorch`: what it needs, where it may run and for how long."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from fogorch.compose.accelerators import is_on_accelerator
from fogorch.compose.node import Node
from fogorch.compose.shapes import EXTENSION
from fogorch.compose.source import Warnings, quote
from fogorch.security.identity import TIERS
from fogorch.spec.names import check_name, suggestion
from fogorch.spec.resources import Resources
from fogorch.spec.stack import MAX_REPLICAS, NODE_FACTS, Constraint, Near, OnLoss, Restart

MAX_ATTEMPTS = 2**32 - 1
MAX_LATENCY_MS = 60_000
JOB_RESTARTS = 3

_RESTARTS = {
    "always": Restart.ALWAYS,
    "unless-stopped": Restart.ALWAYS,
    "on-failure": Restart.ON_FAILURE,
    "no": Restart.NO,
}
_CONDITIONS = {"any": Restart.ALWAYS, "none": Restart.NO} | _RESTARTS
_MODES = ("replicated", "global", "replicated-job", "global-job")
_CONSTRAINT = re.compile(r"([^\s=!]+)\s*([=!])=\s*([^\s=].*)")
_LABEL = "node.labels."
_NEAR_PORT = 80


@dataclass(frozen=True, slots=True)
class Placement:
    """What one service asks of its group. None means that it does not say."""

    on_its_own: bool
    replicas: int | None
    everywhere: bool | None
    on_loss: OnLoss | None
    constraints: frozenset[Constraint]
    max_per_node: int
    near: Near | None
    spreads: bool
    outlives_zone: bool | None
    beside: tuple[Node, ...]
    apart_from: tuple[Node, ...]


def read_resources(service: Node) -> tuple[Resources, Resources]:
    """What is reserved, and the limits. Version 2 gave them beside `deploy`."""
    reservations, limits = (service["deploy"]["resources"][key] for key in ("reservations", "limits"))
    memory = reservations["memory"] or service["mem_reservation"]
    reserved = _resources(reservations["cpus"], memory)
    most = _resources(limits["cpus"] or service["cpus"], limits["memory"] or service["mem_limit"])
    if 0 < most.memory_bytes < reserved.memory_bytes:
        raise memory.error("the memory reservation is above the memory limit")
    return reserved, most


def _resources(cpus: Node, memory: Node) -> Resources:
    # A tiny share must not round to 0, which would mean no limit at all.
    cpu_millis = max(1, round(cpus.plain() * 1000)) if cpus else 0
    return Resources(cpu_millis=cpu_millis, memory_bytes=max(0, int(memory.plain() or 0)))


def is_job(service: Node) -> bool:
    return service["deploy"]["mode"].choice(_MODES, default="replicated").endswith("-job")


def read_restart(service: Node) -> tuple[Restart, int]:
    """When to restart, and how many times. As in Compose, `deploy.restart_policy` beats `restart`."""
    node, policy = service["restart"], service["deploy"]["restart_policy"]
    word, count = node.text("always"), "0"
    if word.startswith("on-failure:"):
        word, _, count = word.partition(":")
    word = node.with_value(word).choice(_RESTARTS)
    restart = _CONDITIONS[policy["condition"].choice(_CONDITIONS, default=word)]
    attempts = policy["max_attempts"] or Node(count, node.place, "the count after 'on-failure:'")
    if is_job(service) and restart is not Restart.NO:
        return Restart.ON_FAILURE, attempts.integer(MAX_ATTEMPTS) or JOB_RESTARTS
    return restart, attempts.integer(MAX_ATTEMPTS)


def read_placement(service: Node, services: Collection[str], warnings: Warnings) -> Placement:
    deploy, extension = service["deploy"], service[EXTENSION]
    mode, replicas, placement = deploy["mode"], deploy["replicas"] or service["scale"], deploy["placement"]
    everywhere = mode.text("").startswith("global")
    if everywhere and replicas:
        raise replicas.error("global mode runs one copy on each node, so 'replicas' cannot be set")
    on_nodes = [item for item in placement["constraints"].items() if not is_on_accelerator(item)]
    per_node = placement["max_replicas_per_node"]
    on_loss, zone_loss = extension["on_loss"], extension["on_zone_loss"]
    beside, apart_from = (tuple(extension[key].listed()) for key in ("beside", "apart_from"))
    for item in (*beside, *apart_from):
        if item.text() not in services:
            raise item.error(f"no service {quote(item.text())} runs{suggestion(item.text(), services)}")
    return Placement(
        on_its_own=bool(mode or replicas or placement.mapping() or extension["near"] or beside or apart_from),
        replicas=replicas.integer(MAX_REPLICAS) if replicas else None,
        everywhere=everywhere if mode or replicas else None,
        on_loss=OnLoss(on_loss.choice(list(map(str, OnLoss)))) if on_loss else None,
        constraints=frozenset(filter(None, (_constraint(item, warnings) for item in on_nodes))),
        max_per_node=per_node.integer(MAX_REPLICAS) if per_node else 0,
        near=_near(extension, services),
        spreads=_spreads_over_zones(placement["preferences"], warnings),
        outlives_zone=zone_loss.choice(("wait", "replace")) == "replace" if zone_loss else None,
        beside=beside,
        apart_from=apart_from,
    )


def _near(extension: Node, services: Collection[str]) -> Near | None:
    """A name is a service's if the stack has it. Otherwise it is a node's, or with a dot an address."""
    node, most = extension["near"], extension["max_latency_ms"]
    if not node:
        if most:
            raise most.error("max_latency_ms needs 'near', to say from where")
        return None
    text, limit_ms = node.text().strip(), most.number(MAX_LATENCY_MS) if most else 0
    if most and not limit_ms:
        raise most.must_be("above 0")
    with node.place.blamed():
        if text in services:
            return Near(service=text, max_latency_ms=limit_ms)
        if not {".", ":"} & set(text):
            return Near(node=check_name("node", text.lower()), max_latency_ms=limit_ms)
        host = f"[{text}]" if text.count(":") > 1 and not text.startswith("[") else text
        return Near(
            host if re.search(r":[^:\]]*$", host) else f"{host}:{_NEAR_PORT}", max_latency_ms=limit_ms
        )


def _spreads_over_zones(preferences: Node, warnings: Warnings) -> bool:
    spreads = [item["spread"] for item in preferences.items()]
    for spread in spreads:
        if spread.text() != "node.zone":
            text = f"the spread over {quote(spread.text())} is left out; only node.zone can be used"
            warnings.add(spread.place, text)
    return any(spread.text() == "node.zone" for spread in spreads)


def _constraint(node: Node, warnings: Warnings) -> Constraint | None:
    found = _CONSTRAINT.fullmatch(node.text().strip())
    if not found:
        raise node.must_be("KEY == VALUE or KEY != VALUE")
    key, operator, value = found.groups()
    if key == "node.role":
        warnings.add(node.place, "the constraint on node.role is left out, because there are no managers")
        return None
    if key not in NODE_FACTS and not (key.startswith(_LABEL) and key != _LABEL):
        as_label = _LABEL + (key.rpartition(".")[2] or "KEY")
        hint = suggestion(key, [*NODE_FACTS, as_label]) or f"; use {', '.join(NODE_FACTS)} or {_LABEL}KEY"
        raise node.error(f"a constraint cannot test {quote(key)}{hint}")
    if key == "node.tier":
        node.with_value(value.lower()).choice(TIERS)
    return Constraint(key, value, negated=operator == "!")
