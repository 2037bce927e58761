"""Federations as text."""

from collections.abc import Sequence

from fogorch.cli.model_views import figure, pairs
from fogorch.cli.output import print_table, say
from fogorch.cli.views import format_time
from fogorch.client import Federation, Method, Participation, RoundReport, Trace
from fogorch.spec.durations import format_duration
from fogorch.text import counted


def print_federations(found: Sequence[Federation]) -> None:
    def row(each: Federation) -> tuple[object, ...]:
        terms = each.definition
        rounds, entry = f"{each.round} of {terms.rounds}", "open" if terms.is_open else "invitation"
        return (each.name, each.owner, each.status, rounds, each.participants, entry, terms.description)

    print_table(
        ("NAME", "OWNER", "STATUS", "ROUNDS", "PARTICIPANTS", "ENTRY", "DESCRIPTION"), map(row, found)
    )
    participants = sum(each.participants for each in found)
    say(f"{counted(len(found), 'federation')}, with {counted(participants, 'participant')}")


def one_line(found: Federation) -> str:
    rounds = f"{found.round} of {counted(found.definition.rounds, 'round')}"
    return f"{found.name}: {found.status}, {rounds} done, {counted(found.participants, 'participant')}"


def print_federation(found: Federation) -> None:
    terms = found.definition
    takes_turns = terms.method in (Method.FEDSGD, Method.SPLIT)
    say(one_line(found))
    for title, text in {
        "Owner": found.owner,
        "Description": terms.description,
        "Model": terms.model + (f", last result version {found.version}" if found.round else ""),
        "Entry": "open"
        if terms.is_open
        else f"by invitation {' '.join((*terms.invited, *terms.fleets))}".strip(),
        "Method": f"{terms.method}, mu {terms.mu:g}" if terms.method is Method.FEDPROX else terms.method,
        "Shape": "" if takes_turns else ", ".join(terms.shapes),
        "Rule": "" if takes_turns else terms.rule.replace("_", "-"),
        "Quorum": f"{terms.quorum}, within {format_duration(terms.deadline_s)}",
        "Settings": pairs(terms.settings),
    }.items():
        if text:
            say(f"{title}: {text}")
    if found.members:
        say()
        print_members(found.members)
    for notice in found.notices[-5:]:
        say(f"{format_time(notice.time)}  {notice.text}")


def print_members(members: Sequence[Participation]) -> None:
    def row(m: Participation) -> tuple[object, ...]:
        state = "expelled" if m.is_expelled else "left" if m.has_left else "joined"
        return m.name, m.zone, state, m.updates, m.left_out, f"{m.score:.2f}", f"{m.reward:.1f}"

    header = ("PARTICIPANT", "ZONE", "STANDING", "UPDATES", "LEFT OUT", "SCORE", "REWARD")
    print_table(header, map(row, sorted(members, key=lambda member: -member.score)))


def print_round(report: RoundReport) -> None:
    findings = (
        "" if report.loss is None else f"loss {figure(report.loss)}",
        pairs(report.metrics),
        report.verdict,
    )
    took = f"{counted(report.updates, 'update')} in {format_duration(report.duration_s)}"
    say(", ".join(filter(None, (f"round {report.number}: {took}", f"version {report.version}", *findings))))


def print_lineage(rounds: Sequence[RoundReport]) -> None:
    def row(number: int, t: Trace) -> tuple[object, ...]:
        figures = (t.samples, f"{t.score:.2f}", f"{t.reward:.1f}")
        return number, t.member, t.sha512[:12], t.base[:12], *figures, t.left_out, pairs(t.metadata)

    header = ("ROUND", "PARTICIPANT", "SHA-512", "FROM", "SAMPLES", "SCORE", "REWARD", "LEFT OUT", "METADATA")
    print_table(header, (row(report.number, trace) for report in rounds for trace in report.traces))
