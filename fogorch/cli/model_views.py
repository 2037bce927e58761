"""Users' models as text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fogorch.cli.output import print_table, say
from fogorch.cli.views import format_time
from fogorch.client import ModelInfo, ModelVersion
from fogorch.spec.resources import format_size


def print_models(found: Sequence[ModelInfo]) -> None:
    def row(info: ModelInfo) -> tuple[object, ...]:
        shown = info.version(info.current or "latest") if info.versions else None
        figures = (format_size(shown.size), figure(shown.loss)) if shown else ("", "")
        return (
            info.name,
            info.owner,
            info.current or "",
            info.versions[-1].number if shown else "",
            *figures,
            info.description,
        )

    print_table(("NAME", "OWNER", "IN USE", "LATEST", "SIZE", "LOSS", "DESCRIPTION"), map(row, found))


def print_model(info: ModelInfo) -> None:
    say(f"{info.name}, of {info.owner}{': ' * bool(info.description)}{info.description}")
    lists = {"Readers": info.readers, "Writers": info.writers, "Federations": info.federations}
    for title, text in {
        "Metadata": pairs(info.metadata),
        **{t: ", ".join(names) for t, names in lists.items()},
    }.items():
        if text:
            say(f"{title}: {text}")

    def row(version: ModelVersion) -> tuple[object, ...]:
        stage = "in use" if version.number == info.current else "interim" if version.is_interim else "earlier"
        source = f"{version.federation}, round {version.round}" if version.federation else version.author
        tags = ",".join(tag for tag, number in info.tags.items() if number == version.number)
        facts = (
            format_size(version.size),
            format_time(version.made_at),
            version.sha512[:12],
            figure(version.loss),
        )
        return (version.number, stage, tags, source, *facts, pairs(version.metadata))

    print_table(
        ("VERSION", "STAGE", "TAGS", "FROM", "SIZE", "MADE", "SHA-512", "LOSS", "METADATA"),
        map(row, info.versions),
    )


def one_line(name: str, version: ModelVersion) -> str:
    stage = ("interim" if version.is_interim else "promoted") + f" ({version.verdict})" * (
        version.verdict != "" and not version.federation
    )
    return f"{name}:{version.number}, {format_size(version.size)}, SHA-512 {version.sha512[:12]}, {stage}"


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def pairs(values: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        return (
            figure(value)
            if isinstance(value, float)
            else value
            if isinstance(value, str)
            else json.dumps(value)
        )

    return " ".join(f"{key}={text(value)}" for key, value in values.items())
