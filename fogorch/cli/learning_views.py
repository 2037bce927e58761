"""Prints advice, and the estimator's rounds and versions, as text."""

from collections.abc import Mapping, Sequence

from fogorch.cli.output import print_table, say
from fogorch.cli.views import describe_estimate, first_few, format_time
from fogorch.client import (
    Advice,
    EstimatorReport,
    LearnerInfo,
    Phase,
    ReleaseInfo,
    ReleaseReport,
    RiskInfo,
    RoundInfo,
)
from fogorch.spec.durations import format_duration
from fogorch.spec.resources import AXES
from fogorch.spec.usage import format_usage

_MODELS = ("starting", "global", "zone")
_LEADERS_SHOWN = 4


def print_advice(services: Sequence[Advice]) -> None:
    def row(advice: Advice, axis: str) -> list[str]:
        parts = (advice.asked, advice.mean, advice.peak, advice.reserved)
        amounts = (format_usage(axis, part[axis]) if axis in part else "?" for part in parts)
        levels = (f"{part[axis]:g}" if axis in part else "-" for part in (advice.radar, advice.proposed))
        return [advice.service, axis, *amounts, *levels]

    header = ("SERVICE", "AXIS", "ASKED", "MEAN", "PEAK", "RESERVED", "LEVEL", "PROPOSED")
    print_table(header, (row(advice, axis) for advice in services for axis in AXES))
    for advice in services:
        say()
        if advice.estimate:
            say(f"{advice.service}: {describe_estimate(advice.estimate)}")
        for note in advice.notes:
            say(f"{advice.service}: {note}")
        if advice.measured_s and advice.proposed != advice.radar:
            levels = ", ".join(
                f"{axis}: {advice.proposed[axis]:g}" for axis in AXES if axis in advice.proposed
            )
            say(f"{advice.service}: under x-fogorch, write  radar: {{{levels}}}")
        elif advice.measured_s:
            say(f"{advice.service}: its chart is true")


def print_models(report: EstimatorReport, last: int) -> None:
    if releases := report.releases:
        say(f"{standing(releases)} {releases.controller} answered.")
        say()
        print_rounds(releases.rounds[-last:])
        say()
        shown = (
            v for v in releases.versions if v in releases.versions[-last:] or v.number == releases.current
        )
        rows = (_version_row(version, releases.current) for version in shown)
        print_table(("VERSION", "ROUND", "LOSS", "CHECKSUM", ""), rows)
    else:
        say(f"There are no versions to show: {report.trouble}.")
    say()
    header: tuple[str, ...] = ("NODE", "ZONE", "SAMPLES", "USES", f"LOSS {'/'.join(_MODELS)}", "LAST ROUND")
    print_table(header, map(_learner_row, report.learners))
    if risks := [(info.node, info.risk) for info in report.learners if info.risk]:
        say()
        header = ("NODE", "RISK PROMISED", "OBSERVED", "ABOVE ESTIMATE", "OVER", "SCALE cpu/memory")
        print_table(header, (_risk_row(*each) for each in risks))


def print_rounds(rounds: Sequence[RoundInfo]) -> None:
    def row(info: RoundInfo) -> tuple[object, ...]:
        leaders = first_few([f"{part.zone}:{part.leader or '?'}" for part in info.zones], _LEADERS_SHOWN, ",")
        outcome = (info.outcome if info.phase is Phase.CLOSED else info.phase) + _dropped(info.dropped)
        nodes = sum(part.nodes for part in info.zones)
        return info.number, format_time(info.opened_at), leaders, nodes, _loss(info.loss), outcome

    print_table(("ROUND", "OPENED", "LEADERS", "NODES", "LOSS", "OUTCOME"), map(row, rounds))


def standing(releases: ReleaseReport) -> str:
    return f"Version {releases.current} is {'pinned' if releases.pinned else 'in force'}."


def _version_row(version: ReleaseInfo, current: int) -> tuple[object, ...]:
    state = "damaged" if version.is_damaged else "in force" if version.number == current else ""
    return version.number, version.round or "-", _loss(version.loss), version.checksum[:16], state


def _learner_row(info: LearnerInfo) -> tuple[object, ...]:
    last_round = "-"
    if last := info.last_round:
        alone = " alone" if last.alone else ""
        last_round = f"{last.round}{alone}, led by {last.leader}: {last.outcome}{_dropped(last.dropped)}"
    node = f"{info.node} (leading)" if info.is_leading else info.node
    uses = f"global {info.global_version}" if info.uses == "global" else info.uses
    losses = " / ".join(_loss(info.losses.get(name, 0)) for name in _MODELS)
    return node, info.zone, info.samples, uses, losses, last_round


def _risk_row(node: str, risk: RiskInfo) -> tuple[object, ...]:
    observed = (f"{share:.1%}" if risk.measured_s else "-" for share in (risk.observed, risk.exceeded))
    scale = " / ".join(f"{risk.scale.get(axis, 1):.2f}" for axis in ("cpu", "memory"))
    over = format_duration(risk.measured_s) if risk.measured_s else "-"
    return node, f"{100 * risk.promised:g}%", *observed, over, scale


def _dropped(counts: Mapping[str, int]) -> str:
    return f" (dropped {', '.join(f'{n} for {reason}' for reason, n in counts.items())})" if counts else ""


def _loss(loss: float) -> str:
    return f"{loss:.3g}" if loss else "-"
