"""How much memory a run will take, so that one that cannot finish is refused before it starts."""

import math

from fogorch.errors import InputError
from fogorch.learning.estimator.summaries import SAMPLE_S
from fogorch.spec.resources import format_size
from sim.scenario.layout import LARGEST_SITE_ZONE
from sim.scenario.model import Scenario

# Fitted to runs of 100 to 100,000 nodes. `make bench NAME=scale` prints the estimate beside what was taken.
_BASE = 120e6
_NODE = 130e3
_MEMBER = 900
_ZONE_RECORD = 88
_DEPLOYMENT = 145e3
_REQUEST_COPY = 1500
_SAMPLE = 40
_HISTORY_PER_S = 2.5
_KEPT_S = 7 * 86400


def estimate_bytes(scenario: Scenario) -> int:
    nodes, sites = scenario.nodes, {site for kind in scenario.classes for site in kind.sites}
    zone_size = min(nodes, scenario.zone_size or min(LARGEST_SITE_ZONE, math.ceil(nodes / len(sites))))
    history = _HISTORY_PER_S * min(scenario.duration_s, _KEPT_S)
    per_node = _NODE + _MEMBER * zone_size + history
    per_deployment = (
        _DEPLOYMENT + _REQUEST_COPY * zone_size + _SAMPLE * scenario.duration_s / SAMPLE_S + history
    )
    zone_directories = _ZONE_RECORD * (nodes / zone_size) ** 2
    return round(_BASE + nodes * per_node + scenario.deployments * per_deployment + zone_directories)


def check_memory(scenario: Scenario, available_bytes: int) -> None:
    if (needed := estimate_bytes(scenario)) > available_bytes:
        raise InputError(
            f"{scenario.nodes:,} nodes and {scenario.deployments:,} deployments would take about "
            f"{format_size(needed)} of memory, and the limit is {format_size(available_bytes)}; "
            "run fewer, or raise --max-memory"
        )
