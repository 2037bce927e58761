"""The settings that a scenario gives its agents and its controller."""

import math
from dataclasses import asdict, replace

from controller.estimator.rounds import Policy
from fogorch.compose.node import Node
from fogorch.learning.estimator.files import read_model
from fogorch.learning.estimator.starting import StartingModel
from fogorch.spec.durations import format_duration
from node_agent import flag_parsing, flags
from node_agent.settings import TIMINGS, Learning, Monitoring, Scope, Settings, Timing
from sim.scenario import values
from sim.scenario.model import Arm

MOST_PROBES = 5_000
"""The most probes that a node sends in a run. Beyond that the timers are lengthened."""

_SAMPLE_PERIODS_S = (5, 10, 20, 30, 60)
_LEAST_TIMER_S = 0.001
_SCOPES = dict(zip(Arm, (Scope.NONE, Scope.NODE, Scope.ZONE, Scope.FLEET, Scope.ZONE), strict=True))


def read_settings(agent: Node, timers: Node, duration_s: float, notes: list[str]) -> Settings:
    agent = values.section(agent, "timing detector risk taint_at full_at")
    preset = agent["timing"].choice(TIMINGS, "lan")
    usual = {name.removesuffix("_s"): value for name, value in asdict(TIMINGS[preset]).items()}
    timers = values.section(timers, " ".join(("stretch", *usual)))
    stretch = math.ceil(duration_s / usual["probe_interval"] / MOST_PROBES)
    stretch = max(1, timers["stretch"].integer(100_000) if timers["stretch"] else stretch)
    sample_s = max(period for period in _SAMPLE_PERIODS_S if period <= _SAMPLE_PERIODS_S[0] * stretch)
    chosen = {name: values.duration_s(timers[name], stretch * value) for name, value in usual.items()}
    for name in (name for name in usual if chosen[name] < _LEAST_TIMER_S):
        raise timers[name].must_be("1ms or more")
    timing = Timing(*chosen.values())

    detector = agent["detector"].choice([each.value for each in flags.DetectorName], "default")
    with agent["risk"].place.blamed():
        risk = flag_parsing.risk_of(100 * values.share(agent["risk"], Learning().risk))
    with (agent["full_at"] or agent["taint_at"]).place.blamed():
        thresholds = (values.words(agent[key]) if agent[key] else "" for key in ("taint_at", "full_at"))
        taints = flag_parsing.taint_rules((), *thresholds, strict=False)

    notes.append(f"agents use {preset} timing")
    if stretch > 1:
        notes.append(
            f"the timers are {stretch} times as long, with a probe every "
            f"{format_duration(timing.probe_interval_s)} and a sample every {sample_s} s; "
            "delays, recovery and traffic are those of the longer timers"
        )
    notes += (f"the timer {name} is set to {values.words(timers[name])}" for name in usual if timers[name])
    if detector == flags.DetectorName.OFF:
        notes.append("anomaly detection is off")
    monitoring = Monitoring(sample_s, detector=detector)
    return Settings("", timing, taints, monitoring, learning=Learning(risk))


def read_learning(root: Node, settings: Settings, notes: list[str]) -> tuple[Arm, Settings, Policy | None]:
    """All arms hold their rounds equally often, and only the federated one needs a controller."""
    node = root["learning"]
    node = replace(node, value=values.words(node).strip().lower()) if node else node
    arm = Arm(node.choice([each.value for each in Arm], Arm.FEDERATED.value))
    controller = _controller(root["controller"], is_needed=arm is Arm.FEDERATED)
    if arm is Arm.FEDERATED and not controller:
        if root["learning"]:
            raise root["learning"].error(
                "federated learning needs a controller; use `zone`, or drop `controller`"
            )
        arm = Arm.ZONE
    learning = replace(
        settings.learning, scope=_SCOPES[arm], starting=_starting_model(root["starting_model"])
    )
    if arm in (Arm.NONE, Arm.POOLED):
        learning = replace(learning, train_below=0)
    if controller and arm is not Arm.FEDERATED:
        learning = replace(learning, round_every_s=controller.every_s)
    starting = values.words(root["starting_model"]) if learning.starting else "shipped"
    notes.append(f"learning is {arm}, and the starting model is {starting}")
    return arm, replace(settings, learning=learning), controller


def _starting_model(node: Node) -> StartingModel | None:
    match values.words(node).strip().lower() if node else "shipped":
        case "shipped":
            return None
        case "untrained":
            return StartingModel.untrained()
    if not values.path_of(node).exists():
        raise node.error(f"there is no file {values.path_of(node)}; name a model's, or shipped or untrained")
    with node.place.blamed():
        return read_model(values.path_of(node))


def _controller(node: Node, *, is_needed: bool) -> Policy | None:
    if not isinstance(node.value, dict):
        return Policy() if (node.flag() if node else is_needed) else None
    node, usual = values.section(node, "round_every deadline"), Policy()
    every_s = values.duration_s(node["round_every"], usual.every_s)
    policy = Policy(every_s, values.duration_s(node["deadline"], usual.deadline_s))
    if min(policy.every_s, policy.deadline_s) < 1:
        raise node.error("round_every and deadline must be a second or more")
    return policy
