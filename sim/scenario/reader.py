"""Reads a scenario, with the command line's changes. `docs/reference/scenarios.md` lists the keys."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from fogorch.compose.document import load_document
from fogorch.compose.node import Node
from fogorch.compose.project import load_compose
from fogorch.compose.source import Place, quote
from fogorch.errors import InputError
from fogorch.learning.estimator.files import SEEN_TRACES
from fogorch.security.identity import TIERS, check_labels
from fogorch.spec.durations import format_duration
from fogorch.spec.names import check_name, suggestion
from fogorch.spec.resources import AXES, Resources
from sim.replay.traces import Trace, read_traces
from sim.scenario import agents, topologies, values
from sim.scenario.model import (
    BASELINES,
    FORMAT,
    Fault,
    FaultKind,
    NetworkSpec,
    NodeClass,
    Scenario,
    Scheduler,
    UsageModel,
    Window,
    Workload,
)
from sim.world import SMALL_BOX

SHIPPED = Path(__file__).with_name("shipped")
COMMAND_LINE = "the command line"
MAX_NODES = MAX_DEPLOYMENTS = 10_000_000
MAX_ZONE_SIZE = 200
MAX_DURATION_S = 400 * 86400

_KEYS = (
    "version about seed duration topology links sdn nodes zone_size agent timers controller "
    "learning starting_model workloads faults measure compare"
)
_LONGEST_NAME = 40

C = TypeVar("C", NodeClass, Workload)


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}


def find_scenario(name: str) -> Path:
    if Path(name).exists() or Path(name).name != name or "." in name:
        return Path(name)
    if name.lower() not in shipped():
        hint = suggestion(name, shipped()) or f"; those shipped are {', '.join(shipped())}"
        raise InputError(f"there is no scenario {quote(name)}{hint}")
    return shipped()[name.lower()]


def read_scenario(path: Path, changes: Mapping[str, str] | None = None) -> Scenario:
    """`changes` are by dotted key. `nodes` and `deployments` scale all classes or workloads to a total."""
    root, totals = load_document(path), dict[str, Node]()
    for key, text in (changes or {}).items():
        value = _given(key, text)
        if key in ("nodes", "deployments"):
            totals[key] = value
        else:
            root = _changed(root, key.split("."), value)
    root, notes = values.section(replace(root, name="a scenario"), _KEYS), list[str]()
    if root["version"] and (version := root["version"].integer(1000)) != FORMAT:
        raise root["version"].error(f"this scenario has version {version}, and this release reads {FORMAT}")
    if not 0 < (duration_s := values.duration_s(root["duration"])) <= MAX_DURATION_S:
        raise root["duration"].must_be("above 0 and at most 400d")
    network = topologies.read_network(
        root["topology"] or root["topology"].with_value("tree"), root["links"], notes
    )
    classes = [_node_class(name, node, network) for name, node in root["nodes"].mapping().items()]
    classes = _scaled(classes, totals.get("nodes"), MAX_NODES)
    if not any(each.count for each in classes):
        raise totals.get("nodes", root["nodes"]).error(
            "a scenario needs a class of nodes, with a count above 0"
        )
    edge = [each for each in classes if each.labels["tier"] == "edge" and each.count] or classes
    edge_sites = {site for each in edge for site in each.sites}
    workloads = [
        _workload(name, node, network, edge_sites, duration_s, notes)
        for name, node in root["workloads"].mapping().items()
    ]
    settings = agents.read_settings(root["agent"], root["timers"], duration_s, notes)
    arm, settings, controller = agents.read_learning(root, settings, notes)
    if not settings.learning.starting and any(workload.use.traces for workload in workloads):
        notes.append(SEEN_TRACES + "; to judge it on those, set starting_model")
    return Scenario(
        name=path.stem,
        about=" ".join(root["about"].text("").split()),
        seed=root["seed"].integer(2**32) if root["seed"] else 0,
        duration_s=duration_s,
        network=network,
        sdn=root["sdn"].flag(),
        classes=tuple(classes),
        zone_size=root["zone_size"].integer(MAX_ZONE_SIZE) if root["zone_size"] else 0,
        settings=settings,
        controller=controller,
        learning=arm,
        window=_window(root["measure"], network, duration_s, notes),
        workloads=tuple(_scaled(workloads, totals.get("deployments"), MAX_DEPLOYMENTS)),
        faults=tuple(_fault(node, duration_s) for node in root["faults"].items()),
        baselines=_baselines(root["compare"]),
        notes=tuple(notes),
    )


def _given(key: str, text: str) -> Node:
    """A single value, or a list of them such as `[cloud, fog-1]`."""
    value = Node(text, Place(COMMAND_LINE, 0), quote(key))
    if not (text.startswith("[") and text.endswith("]")):
        return value
    words = filter(None, map(str.strip, text[1:-1].split(",")))
    return replace(value, value=[replace(value, value=word) for word in words])


def _changed(node: Node, path: Sequence[str], value: Node) -> Node:
    if not path:
        return value
    key, *rest = path
    if isinstance(node.value, list):
        if not (key.isdecimal() and 1 <= int(key[:9]) <= len(node.value)):
            raise value.error(f"{node.name} is a list, so {quote(key)} must be from 1 to {len(node.value)}")
        items = enumerate(node.value, 1)
        return replace(
            node, value=[_changed(each, rest, value) if n == int(key) else each for n, each in items]
        )
    if not isinstance(node.value, dict):
        return Node({key: _changed(Node(None, value.place, quote(key)), rest, value)}, value.place, node.name)
    if rest and key not in node.value:
        key = next((each for each in node.value if values.plain_key(each) == values.plain_key(key)), key)
    child = node.value.get(key, Node(None, value.place, quote(key)))
    if rest and values.plain_key(key) == "compose":
        child = _compose(child)
    return replace(node, value=node.value | {key: _changed(child, rest, value)})


def _scaled(parts: list[C], total: Node | None, most: int) -> list[C]:
    """Scales the counts in proportion, so that they add up to `total`."""
    if total is None:
        return parts
    wanted, weights = total.integer(most), [part.count for part in parts]
    if wanted and not sum(weights):
        raise total.error("the scenario has none to multiply")
    ends = [math.ceil(wanted * sum(weights[:n]) / (sum(weights) or 1)) for n in range(len(parts) + 1)]
    return [replace(part, count=ends[n + 1] - ends[n]) for n, part in enumerate(parts)]


def _named(kind: str, name: str, node: Node) -> str:
    with node.place.blamed():
        if len(name) > _LONGEST_NAME:
            raise InputError(f"a {kind}'s name can have {_LONGEST_NAME} characters")
        return check_name("node" if kind == "class" else "stack", name)


def _node_class(name: str, node: Node, network: NetworkSpec) -> NodeClass:
    node = values.section(node, "count cpus memory disk network tier labels sites")
    labels = {key: values.words(value) for key, value in node["labels"].mapping().items()}
    tier = labels["tier"] = node["tier"].choice(TIERS, labels.get("tier", TIERS[0]))
    with node["labels"].place.blamed():
        check_labels(labels)
    speed = values.bytes_per_s(node["network"], SMALL_BOX.net_in_bytes_per_s)
    capacity = Resources(
        round(1000 * node["cpus"].number(100_000)) if node["cpus"] else SMALL_BOX.cpu_millis,
        values.size_bytes(node["memory"], SMALL_BOX.memory_bytes),
        values.size_bytes(node["disk"], SMALL_BOX.disk_bytes),
        speed,
        speed,
    )
    for key, amount, least in zip(
        ("cpus", "memory", "disk", "network"), capacity, (1, 2**20, 2**20, 1), strict=False
    ):
        if amount < least:
            raise node[key].must_be("above 0" if least == 1 else "1M or more")
    usual = tuple(site for site in network.sites if network.tiers.get(site, tier) == tier)
    sites = values.matching(node["sites"], network.sites, "site") or usual
    name, count = _named("class", name, node), node["count"].integer(MAX_NODES)
    return NodeClass(name, count, capacity, labels, sites, node.place)


def _workload(
    name: str, node: Node, network: NetworkSpec, edge_sites: set[str], duration_s: float, notes: list[str]
) -> Workload:
    node = values.section(node, "compose count every per_site from until lifetime sites use")
    if not (compose := _compose(node["compose"])):
        raise compose.must_be("a Compose file's path, or its content")
    start_s = values.duration_s(node["from"], 0)
    end_s = min(duration_s, values.duration_s(node["until"], max(start_s, 0.75 * duration_s)))
    if start_s >= duration_s:
        notes.append(f"the run ends before the workload {name} begins")
    elif end_s < start_s:
        raise node["until"].must_be("after 'from'")
    if sum(bool(node[key]) for key in ("count", "every", "per_site")) != 1:
        raise node.error(
            f"{quote(name)} needs either a count of deployments, or the time between them in 'every', "
            "or their number at each site in 'per_site'"
        )
    sites = values.matching(node["sites"], network.sites, "site")
    if per_site := node["per_site"].integer(1000) if node["per_site"] else 0:
        count = per_site * len(sites or edge_sites)
    elif node["per_site"]:
        count = 0
    elif node["count"]:
        count = node["count"].integer(MAX_DEPLOYMENTS)
    elif (count := round((end_s - start_s) / max(1e-9, values.duration_s(node["every"])))) > MAX_DEPLOYMENTS:
        raise node["every"].error(f"that comes to more than {MAX_DEPLOYMENTS:,} deployments")
    return Workload(
        _named("workload", name, node),
        compose,
        count if start_s < duration_s else 0,
        start_s,
        max(start_s, end_s),
        values.duration_s(node["lifetime"], 0),
        sites,
        _use(node["use"], notes),
        node,
        per_site,
    )


def _compose(node: Node) -> Node:
    """Returns the file's content if the node is a path, and otherwise the node itself."""
    if not isinstance(node.value, str):
        return node
    if not values.path_of(node).exists():
        raise node.error(f"there is no file {values.path_of(node)}")
    return load_compose(values.path_of(node))


def _use(node: Node, notes: list[str]) -> UsageModel:
    node = values.section(node, f"{' '.join(AXES)} share daily noise spread traces")
    means = {"cpu": node["cpu"].number(100_000)} if node["cpu"] else {}
    for axis in (axis for axis in AXES[1:] if node[axis]):
        means[axis] = (values.bytes_per_s if axis.startswith("net") else values.size_bytes)(node[axis], 0)
    traces: list[Trace] = []
    if node["traces"]:
        if len(node.mapping()) > 1:
            raise node.error("'traces' say all about use, so leave the other keys out")
        with node["traces"].place.blamed():
            traces, warnings = read_traces(values.path_of(node["traces"]))
        notes += warnings
    return UsageModel(
        means,
        values.share(node["share"], 0.5, most=100),
        values.share(node["daily"]),
        values.share(node["noise"], 0.1, most=3),
        values.share(node["spread"], most=3),
        tuple(traces),
    )


def _window(node: Node, network: NetworkSpec, duration_s: float, notes: list[str]) -> Window:
    node = values.section(node, "from until sites")
    start_s, end_s = values.duration_s(node["from"], 0), values.duration_s(node["until"], duration_s)
    if end_s <= start_s and node["until"]:
        raise node["until"].must_be("after 'from'")
    if start_s >= duration_s:
        notes.append("the run ends before the time that it is to measure, so the figures cover all of it")
        return Window(0, duration_s)
    window = Window(start_s, min(end_s, duration_s), values.matching(node["sites"], network.sites, "site"))
    if node.mapping():
        when = f"from {format_duration(window.start_s)} to {format_duration(window.end_s)}"
        sites = window.sites[0] if len(window.sites) == 1 else f"{len(window.sites) or 'all'} sites"
        notes.append(f"work that ran, use, overload and kills are measured {when}, at {sites}")
    return window


def _fault(node: Node, duration_s: float) -> Fault:
    node = values.section(replace(node, name="a fault"), f"at for {' '.join(FaultKind)}")
    kinds = [kind for kind in FaultKind if node[kind]]
    if len(kinds) != 1:
        raise node.error(f"a fault needs exactly one of {', '.join(FaultKind)}")
    start_s = values.duration_s(node["at"])
    return Fault(kinds[0], node[kinds[0]], start_s, start_s + values.duration_s(node["for"], duration_s))


def _baselines(node: Node) -> tuple[Scheduler, ...]:
    names = [
        replace(each, value=word.strip().lower().replace("_", "-"))
        for each in node.listed()
        for word in values.words(each).split(",")
    ]
    chosen = (
        {name.choice(["all", "none", *(each.value for each in BASELINES)]) for name in names}
        if node
        else {"all"}
    )
    return tuple(baseline for baseline in BASELINES if {baseline, "all"} & chosen)
