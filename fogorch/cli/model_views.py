"""Prints users' models as text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fogorch.cli.output import print_table, say
from fogorch.cli.views import format_time
from fogorch.client import ModelInfo, ModelVersion
from fogorch.spec.resources import format_size


def print_models(found: Sequence[ModelInfo]) -> None:
    def row(info: ModelInfo) -> tuple[object, ...]:
        figures: tuple[object, ...] = ("", "", "")
        if info.versions:
            shown = info.version(info.current or "latest")
            figures = (info.versions[-1].number, format_size(shown.size), figure(shown.loss))
        return info.name, info.owner, info.current or "", *figures, info.description

    print_table(("NAME", "OWNER", "IN USE", "LATEST", "SIZE", "LOSS", "DESCRIPTION"), map(row, found))


def print_model(info: ModelInfo) -> None:
    say(f"{info.name}, of {info.owner}" + (f": {info.description}" if info.description else ""))
    lists = {"Readers": info.readers, "Writers": info.writers, "Federations": info.federations}
    facts = {"Metadata": pairs(info.metadata)} | {title: ", ".join(names) for title, names in lists.items()}
    for title, text in facts.items():
        if text:
            say(f"{title}: {text}")

    def row(version: ModelVersion) -> tuple[object, ...]:
        stage = "in use" if version.number == info.current else "interim" if version.is_interim else "earlier"
        source = f"{version.federation}, round {version.round}" if version.federation else version.author
        tags = ",".join(tag for tag, number in info.tags.items() if number == version.number)
        file = (format_size(version.size), format_time(version.made_at), version.sha512[:12])
        return version.number, stage, tags, source, *file, figure(version.loss), pairs(version.metadata)

    header = ("VERSION", "STAGE", "TAGS", "FROM", "SIZE", "MADE", "SHA-512", "LOSS", "METADATA")
    print_table(header, map(row, info.versions))


def one_line(name: str, version: ModelVersion) -> str:
    stage = "interim" if version.is_interim else "promoted"
    if version.verdict and not version.federation:
        stage += f" ({version.verdict})"
    return f"{name}:{version.number}, {format_size(version.size)}, SHA-512 {version.sha512[:12]}, {stage}"


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def pairs(values: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, float):
            return figure(value)
        return value if isinstance(value, str) else json.dumps(value)

    return " ".join(f"{key}={text(value)}" for key, value in values.items())
