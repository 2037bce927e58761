"""How versions, and the differences between them, look as text."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from fogorch.cli.output import print_table, say
from fogorch.cli.views import format_time
from fogorch.client import Change, Version

_KEYS_NAMED = 3


def print_changes(changes: Sequence[Change]) -> None:
    for service, own in _by_service(changes):
        if not own[0].key:
            say(f"+ {service} ({own[0].new})".removesuffix(" ()") if own[0].old is None else f"- {service}")
            continue
        say(f"~ {service} ({'new containers' if any(change.restarts for change in own) else 'no restart'})")
        for change in own:
            values = ("(none)" if value is None else value for value in (change.old, change.new))
            say(f"    {change.key}: {'changed' if change.old == change.new else ' -> '.join(values)}")
    if not changes:
        say("no service changes")


def print_versions(versions: Iterable[Version]) -> None:
    def row(v: Version) -> tuple[object, ...]:
        changes = "; ".join(_brief(service, own) for service, own in _by_service(v.changes))
        return (
            v.number,
            format_time(v.made_at),
            v.author,
            v.note,
            "; ".join(filter(None, (changes, v.outcome))),
        )

    print_table(("VERSION", "TIME", "BY", "COMMAND", "CHANGES"), map(row, versions))


def _by_service(changes: Iterable[Change]) -> list[tuple[str, list[Change]]]:
    return [(service, list(own)) for service, own in groupby(changes, key=lambda change: change.service)]


def _brief(service: str, changes: Sequence[Change]) -> str:
    if not changes[0].key:
        return f"{'+' if changes[0].old is None else '-'}{service}"
    more = f" and {len(changes) - _KEYS_NAMED} more" * (len(changes) > _KEYS_NAMED)
    return f"{service}: {', '.join(change.key for change in changes[:_KEYS_NAMED])}{more}"
