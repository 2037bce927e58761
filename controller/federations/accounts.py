"""Turns a round's answers into its lineage: what became of each update, and what each member has earned."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from controller.federations.work_queue import Answer, Question
from fogorch.learning.federated.federations import Participation, Trace


def source_of(member: str, question: Question) -> str:
    """What a merge knows the update as. A zone's members all go under its one."""
    return (
        f"zone {question.zone} by {question.answer.node}"
        if question.answer and question.answer.pool
        else member
    )


def traces_of(
    questions: Mapping[str, Question], findings: Iterable[Trace], reward: float
) -> tuple[Trace, ...]:
    """`findings` are the merge's, by source. The `reward` is shared out by score and by samples."""
    by_source = {finding.member: finding for finding in findings}
    traces = [
        _trace(member, question, question.answer, by_source.get(source_of(member, question)))
        for member, question in sorted(questions.items())
        if question.answer and (question.answer.outcome.update or question.answer.outcome.excuse)
    ]
    samples = sorted(trace.samples for trace in traces if not trace.left_out) or [0]
    most = 2 * samples[(len(samples) - 1) // 2]
    claims = [0 if trace.left_out else max(trace.score, 1e-6) * min(trace.samples, most) for trace in traces]
    return tuple(
        replace(t, reward=claim and reward * claim / sum(claims))
        for t, claim in zip(traces, claims, strict=True)
    )


def credited(members: Iterable[Participation], traces: Iterable[Trace]) -> list[Participation]:
    """One who only had an excuse is not scored."""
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


def _trace(member: str, question: Question, answer: Answer, finding: Trace | None) -> Trace:
    outcome, base = answer.outcome, question.item.base
    assert base
    if not outcome.update:
        return Trace(member, base=base.sha512, left_out=outcome.excuse[:200])
    trace = Trace(
        member, outcome.update.sha512, base.sha512, outcome.samples, outcome.metadata, node=answer.node
    )
    if answer.refusal:
        return replace(trace, left_out=answer.refusal, score=-1)
    finding = finding or Trace(member, score=0.5)
    in_zone = (
        next((t for t in answer.pool.outcome.traces if t.member == member), None) if answer.pool else None
    )
    if in_zone and (in_zone.left_out or not finding.left_out):
        finding = in_zone
    return replace(trace, left_out=finding.left_out[:200], score=max(-1, min(1, finding.score)))
