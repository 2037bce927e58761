"""The keys of `x-fogorch` that are about taints and anomalies."""

from fogorch.client.compose.keys import EXTENSION
from fogorch.client.compose.node import Node
from fogorch.core.names import check_name
from fogorch.core.usage import ANY, Handler, Reaction, check_webhook


def read_tolerations(service: Node) -> frozenset[str]:
    names = set()
    for item in _one_or_more(service[EXTENSION]["tolerate"]):
        with item.place.blamed():
            names.add(check_name("taint", item.text()))
    return frozenset(names)


def read_reactions(service: Node) -> tuple[Reaction, ...]:
    """Handlers that are not under a kind are for any."""
    node = service[EXTENSION]["on_anomaly"]
    by_kind = node.mapping() if isinstance(node.value, dict | None) else {ANY: node}
    return tuple(
        Reaction(
            kind,
            tuple(dict.fromkeys(Handler(h.choice(list(map(str, Handler)))) for h in _one_or_more(chosen))),
        )
        for kind, chosen in sorted(by_kind.items())
    )


def read_webhook(service: Node) -> str:
    node = service[EXTENSION]["webhook"]
    with node.place.blamed():
        return node.text("") and check_webhook(node.text())


def _one_or_more(node: Node) -> list[Node]:
    return node.items() if isinstance(node.value, list | None) else [node]
