"""The keys of `x-fogorch`. To Docker they mean nothing, so they are checked only on the way to a stack."""

from fogorch.compose.node import Node
from fogorch.compose.shapes import EXTENSION
from fogorch.compose.source import Warnings, quote
from fogorch.spec.names import check_name, suggestion
from fogorch.spec.resources import AXES
from fogorch.spec.stack import MAX_LEVEL
from fogorch.spec.usage import ANY, METRICS, Handler, Reaction, check_webhook
from fogorch.spec.windows import Window, check_timezone

_KEYS = (
    *("apart_from", "beside", "max_latency_ms", "near", "on_anomaly"),
    *("on_loss", "on_zone_loss", "radar", "tolerate", "webhook"),
)
STACK_KEYS = ("timezone", "update_window")
"""Those at the top level of the file."""


def read_window(model: Node, warnings: Warnings) -> Window | None:
    """Other keys are let pass, since the top level is also where a file keeps what services refer to."""
    extension = model[EXTENSION]
    entries = extension.value if isinstance(extension.value, dict) else {}
    for key, node in entries.items():
        if key not in STACK_KEYS and (hint := suggestion(key, STACK_KEYS)):
            raise node.error(f"{quote(key)} is not a key of {EXTENSION}{hint}")
        if key not in STACK_KEYS and not key.startswith("x-"):
            warnings.add(
                node.place, f"{EXTENSION}.{key} is ignored at the top level; a service's {EXTENSION} is read"
            )
    if not entries or not (hours := extension["update_window"].text("")):
        return None
    with extension["timezone"].place.blamed():
        timezone = (name := extension["timezone"].text("")) and check_timezone(name)
    with extension["update_window"].place.blamed():
        return Window.parse(hours, timezone)


def check_extension(name: str, service: Node) -> None:
    extension, path = service[EXTENSION], f"services.{name}.{EXTENSION}"
    by_kind = extension["on_anomaly"]
    for key in (key for key in STACK_KEYS if key in extension.mapping()):
        raise extension[key].error(
            f"{key} is for the whole stack, so put it under {EXTENSION} at the top level"
        )
    for entries, known, where in (
        (extension.mapping(), _KEYS, path),
        (extension["radar"].mapping(), AXES, f"{path}.radar"),
        (by_kind.value if isinstance(by_kind.value, dict) else {}, (*METRICS, ANY), f"{path}.on_anomaly"),
    ):
        for key, node in entries.items():
            if key not in known and not key.startswith("x-"):
                raise node.error(f"{quote(key)} is not a key of {where}{suggestion(key, known)}")


def read_radar(service: Node) -> dict[str, float]:
    radar = service[EXTENSION]["radar"]
    return {axis: radar[axis].number(MAX_LEVEL) for axis in sorted(AXES) if axis in radar.mapping()}


def read_tolerations(service: Node) -> frozenset[str]:
    names = set()
    for item in service[EXTENSION]["tolerate"].listed():
        with item.place.blamed():
            names.add(check_name("taint", item.text()))
    return frozenset(names)


def read_reactions(service: Node) -> tuple[Reaction, ...]:
    """Handlers that are not under a kind are for any."""
    node = service[EXTENSION]["on_anomaly"]
    by_kind = node.mapping() if isinstance(node.value, dict | None) else {ANY: node}
    reactions = []
    for kind, chosen in sorted(by_kind.items()):
        handlers = (Handler(item.choice(list(map(str, Handler)))) for item in chosen.listed())
        reactions.append(Reaction(kind, tuple(dict.fromkeys(handlers))))
    return tuple(reactions)


def read_webhook(service: Node) -> str:
    node = service[EXTENSION]["webhook"]
    with node.place.blamed():
        return node.text("") and check_webhook(node.text())
