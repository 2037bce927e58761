"""Turns a round's replies into its lineage: what became of each update, and what each member has earned."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from statistics import median_low

from controller.federations.work_queue import MemberReply
from fogorch.learning.federated.federations import Participation, Trace


def traces_of(
    replies: Mapping[str, MemberReply], findings: Iterable[Trace], reward: float
) -> tuple[Trace, ...]:
    """`findings` are the merge's, by member or group. The `reward` is shared out by score and by samples."""
    by_name = {finding.member: finding for finding in findings}
    traces = [
        _trace(member, reply, by_name.get(reply.group or member))
        for member, reply in sorted(replies.items())
        if reply.result.update or reply.result.skip_reason
    ]
    most = 2 * median_low([trace.samples for trace in traces if not trace.left_out] or [0])
    claims = [0 if trace.left_out else max(trace.score, 1e-6) * min(trace.samples, most) for trace in traces]
    return tuple(
        replace(t, reward=claim and reward * claim / sum(claims))
        for t, claim in zip(traces, claims, strict=True)
    )


def credited(members: Iterable[Participation], traces: Iterable[Trace]) -> list[Participation]:
    """A member that skipped the round is not scored."""
    by_member = {trace.member: trace for trace in traces if trace.sha512}
    return [
        replace(
            member,
            updates=member.updates + 1,
            left_out=member.left_out + bool(trace.left_out),
            score=(member.score * member.updates + trace.score) / (member.updates + 1),
            reward=member.reward + trace.reward,
        )
        for member in members
        if (trace := by_member.get(member.name))
    ]


def _trace(member: str, reply: MemberReply, finding: Trace | None) -> Trace:
    result, base = reply.result, reply.base
    assert base
    if not result.update:
        return Trace(member, base=base.sha512, left_out=result.skip_reason[:200])
    trace = Trace(member, result.update.sha512, base.sha512, result.samples, result.metadata, node=reply.node)
    if reply.dropped:
        return replace(trace, left_out=reply.dropped.value, score=-1)
    finding = finding or Trace(member, score=0.5)
    in_zone = next((each for each in reply.zone_traces if each.member == member), None)
    if in_zone and (in_zone.left_out or not finding.left_out):
        finding = in_zone
    return replace(trace, left_out=finding.left_out[:200], score=max(-1, min(1, finding.score)))
