"""Checks the values of the agent's flags, and turns them into settings."""

import re
from collections.abc import Sequence

from fogorch.errors import InputError
from fogorch.records.taints import LOAD_TAINTS, parse_taint
from fogorch.security.identity import LIFE_S
from fogorch.spec.durations import parse_duration
from fogorch.spec.names import suggestion
from fogorch.spec.resources import parse_size
from fogorch.spec.usage import ANY, Handler, Reaction, check_webhook
from node_agent.detect.anomalies.detector import LEAST_ROWS
from node_agent.monitor.archive import KEPT
from node_agent.settings import Learning, Monitoring, Responses, TaintRules

_LEAST_SAMPLE_S = 0.05
_LEAST_SAMPLES_BYTES = 2**20


def learning(risk: float, train_below: int, round_every: str) -> Learning:
    return Learning(risk_of(risk), train_below / 100, parse_duration("--round-every", round_every))


def risk_of(percent: float) -> float:
    if not (percent == 0 or 0.001 <= percent <= 50):
        raise InputError(f"--risk must be 0, or from 0.001 to 50 percent, not {percent:g}")
    return percent / 100


def taint_rules(own: Sequence[str], taint_at: str, full_at: str, *, strict: bool) -> TaintRules:
    usual = TaintRules()
    tainted = {**usual.tainted_at, **_shares("--taint-at", taint_at)}
    full = {axis: max(usual.full_at[axis], tainted[axis]) for axis in LOAD_TAINTS}
    full |= _shares("--full-at", full_at)
    for axis in LOAD_TAINTS:
        if full[axis] < tainted[axis]:
            raise InputError(f"--full-at {full[axis]:.0%} is below --taint-at {tainted[axis]:.0%} for {axis}")
    return TaintRules(tainted, full, strict, tuple(map(parse_taint, own)))


def monitoring(sample_every: str, step: str, learn_for: str, detector: str, samples_size: str) -> Monitoring:
    sample_s, step_s = parse_duration("--sample-every", sample_every), parse_duration("--step", step)
    if not _LEAST_SAMPLE_S <= sample_s <= step_s:
        raise InputError(
            f"--sample-every {sample_every} must be between {_LEAST_SAMPLE_S}s and --step, {step}"
        )
    if parse_size(samples_size) < _LEAST_SAMPLES_BYTES:
        raise InputError(f"--samples-size {samples_size} is under 1 MiB; give it a unit, as in 64M")
    step_s = sample_s * round(step_s / sample_s)
    learn_rows = round(parse_duration("--learn-for", learn_for) / step_s) if learn_for else 0
    if learn_for and not LEAST_ROWS <= learn_rows <= KEPT[1]:
        raise InputError(f"--learn-for {learn_for} must be {LEAST_ROWS} to {KEPT[1]:,} times --step, {step}")
    return Monitoring(sample_s, step_s, learn_rows, detector, parse_size(samples_size))


def responses(
    on_anomaly: Sequence[str], webhook: str, cool_down: str, shed_after: str, moves_per_day: int
) -> Responses:
    reactions = tuple(map(_reaction, on_anomaly))
    if len({reaction.kind for reaction in reactions}) < len(reactions):
        raise InputError(
            "--on-anomaly names a kind twice; list its handlers together, as in cpu=taint,webhook"
        )
    if not webhook and any(Handler.WEBHOOK in reaction.handlers for reaction in reactions):
        raise InputError("--on-anomaly asks for a webhook, so give its address with --webhook URL")
    durations_s = parse_duration("--cool-down", cool_down), parse_duration("--shed-after", shed_after)
    return Responses(reactions, webhook and check_webhook(webhook), *durations_s, moves_per_day)


def _shares(flag: str, text: str) -> dict[str, float]:
    shares: dict[str, float] = {}
    for part in filter(None, text.lower().split(",")):
        match = re.fullmatch(r" *(?:(cpu|memory|disk) *= *)?([0-9]{1,3}(?:\.[0-9]+)?) *%? *", part)
        if not match or not 1 <= float(match[2]) <= 100:
            example = "write it like 60, or cpu=70,memory=80,disk=100"
            raise InputError(f"{flag} {part[:40]!r} is not a percentage from 1 to 100; {example}")
        shares |= dict.fromkeys([match[1]] if match[1] else LOAD_TAINTS, float(match[2]) / 100)
    return shares


def _reaction(text: str) -> Reaction:
    kind, _, words = text.lower().replace(" ", "").rpartition("=")
    for word in words.split(","):
        if word not in list(Handler):
            hint = suggestion(word, map(str, Handler)) or f"; use {', '.join(Handler)}"
            raise InputError(f"--on-anomaly has no handler {word[:40]!r}{hint}")
    return Reaction(kind or ANY, tuple(map(Handler, dict.fromkeys(words.split(",")))))


def certificate_life_s(text: str) -> float:
    life_s = parse_duration("--certificate-life", text)
    if not 10 <= life_s <= 100 * LIFE_S:
        raise InputError("--certificate-life must be between 10 s and 100 years")
    return life_s
