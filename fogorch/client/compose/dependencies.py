"""A service's `depends_on`."""

from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter

from fogorch.client.compose.node import Node
from fogorch.client.compose.source import Warnings, quote
from fogorch.core.names import suggestion
from fogorch.core.stack import Dependency

_STARTED, _HEALTHY, _COMPLETED = "service_started", "service_healthy", "service_completed_successfully"


def expand_dependencies(node: Node) -> dict[str, Node]:
    if isinstance(node.value, list):
        entries = {item.text(): item.holding(None) for item in node.value}
    elif isinstance(node.value, dict):
        entries = node.value
    else:
        raise node.must_be("a list or a mapping")
    return {
        name: entry.with_defaults(condition=_STARTED, required=True).rewritten({"required": Node.flag})
        for name, entry in entries.items()
    }


def read_dependencies(node: Node, services: Collection[str], warnings: Warnings) -> tuple[Dependency, ...]:
    dependencies = []
    for name, entry in sorted(node.mapping().items()):
        condition = entry["condition"].choice((_STARTED, _HEALTHY, _COMPLETED))
        if name not in services and not entry["required"].flag():
            warnings.add(entry.place, f"the optional dependency {quote(name)} is not among the services")
            continue
        check_service(name, entry, services)
        if condition == _HEALTHY:
            warnings.add(
                entry["condition"].place, f"{_HEALTHY} is not supported yet and is read as {_STARTED}"
            )
        dependencies.append(Dependency(name, completed=condition == _COMPLETED))
    return tuple(dependencies)


def check_service(name: str, mention: Node, services: Collection[str]) -> None:
    if name not in services:
        raise mention.error(
            f"there is no service {quote(name)} without a profile{suggestion(name, services)}"
        )


def check_cycles(services: Mapping[str, Node]) -> None:
    try:
        TopologicalSorter({name: node["depends_on"].mapping() for name, node in services.items()}).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        mention = services[cycle[0]]["depends_on"][cycle[1]]
        raise mention.error(f"services depend on each other in a cycle: {' -> '.join(cycle)}") from None
