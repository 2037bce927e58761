"""What hosts and containers use, and what is done when that looks wrong."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from urllib.parse import urlsplit

from fogorch.errors import InputError
from fogorch.spec.names import suggestion
from fogorch.spec.resources import Resources, format_size

UNITS = {
    "cpu": "cores",
    "memory": "bytes",
    "disk": "bytes",
    "disk_read": "bytes_per_second",
    "disk_write": "bytes_per_second",
    "net_in": "bytes_per_second",
    "net_out": "bytes_per_second",
}
METRICS = tuple(UNITS)
ANY = "any"

Usage = Mapping[str, float]
"""By metric. One that is unknown is left out, and is never taken for 0."""


class Handler(StrEnum):
    RECORD = auto()
    WEBHOOK = auto()
    TAINT = auto()
    RESTART = auto()
    MOVE = auto()


@dataclass(frozen=True, slots=True)
class Reaction:
    """What to do about anomalies of one `kind`, which is a metric or "any"."""

    kind: str
    handlers: tuple[Handler, ...]

    def __post_init__(self) -> None:
        if self.kind not in (kinds := (*METRICS, ANY)):
            hint = suggestion(self.kind, kinds) or f"; the kinds are {', '.join(kinds)}"
            raise InputError(f"there is no kind of anomaly called {self.kind[:40]!r}{hint}")


@dataclass(frozen=True, slots=True)
class Anomaly:
    """`container` and `service` are empty for a host's own. `kind` is the metric that stands out most.

    `deviations` has each metric's distance from its mean, in standard deviations.
    """

    node: str
    address: str
    container: str
    service: str
    replica: int
    kind: str
    score: float
    usage: Usage
    deviations: Mapping[str, float]

    @property
    def is_rise(self) -> bool:
        return self.deviations[self.kind] > 0


def handlers_for(kind: str, *choices: Iterable[Reaction]) -> tuple[Handler, ...]:
    """The first of `choices` that covers the kind decides."""
    for reactions in choices:
        by_kind = {reaction.kind: reaction.handlers for reaction in reactions}
        if kind in by_kind or ANY in by_kind:
            return by_kind.get(kind, by_kind.get(ANY, ()))
    return ()


def check_webhook(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not (is_valid and url.isascii() and url.isprintable() and " " not in url):
        raise InputError("a webhook must be an http:// or https:// address, in ASCII and with no spaces")
    return url


def to_resources(usage: Usage) -> Resources:
    cpu, *others = (usage.get(axis, 0) for axis in ("cpu", "memory", "disk", "net_in", "net_out"))
    return Resources(round(1000 * cpu), *map(round, others))


def to_usage(resources: Resources) -> Usage:
    cpu_millis, memory, disk, net_in, net_out = resources
    return {"cpu": cpu_millis / 1000, "memory": memory, "disk": disk, "net_in": net_in, "net_out": net_out}


def format_usage(metric: str, amount: float) -> str:
    if metric == "cpu":
        return f"{round(amount, 2 if amount >= 0.1 else 3):g}"
    return format_size(amount) + ("/s" if UNITS[metric] == "bytes_per_second" else "")
