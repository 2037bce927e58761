"""A node's labels, and its promotion to a signer."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from fogorch.client.connection import Connection
from fogorch.client.record_client import RecordClient
from fogorch.errors import NotFoundError
from fogorch.records.members import NodeLabels, NodeRecord, labels_key, node_key
from fogorch.records.node_view import check_facts, facts_of
from fogorch.rpc import calls
from fogorch.rpc.messages import Nothing
from fogorch.rpc.reports import NodeInfo
from fogorch.security.identity import Identity, Role
from fogorch.spec.names import suggestion
from fogorch.spec.stack import Constraint


def find_node(connection: Connection, node: str) -> NodeInfo:
    nodes = {info.name: info for info in connection.call(calls.LIST_NODES, Nothing()).nodes}
    if node not in nodes:
        raise NotFoundError(f"there is no node {node[:80]!r}{suggestion(node, nodes)}")
    return nodes[node]


def suits(connection: Connection, node: str, constraints: Iterable[Constraint]) -> bool:
    """Whether it meets them. One that is not known may."""
    try:
        info = find_node(connection, node)
    except NotFoundError:
        return True
    node_record = NodeRecord(node, info.address, info.capacity, info.arch, "linux", info.runtime)
    return not check_facts(
        facts_of(node_record, Identity(Role.NODE, node, info.zone, info.labels)), constraints
    )


def relabel(
    author: RecordClient, node: str, added: Mapping[str, str], removed: Collection[str]
) -> dict[str, str]:
    draft = _next_labels(author, node)
    for key in (key for key in removed if key not in draft.labels):
        raise NotFoundError(f"{node} has no label {key[:80]!r}{suggestion(key, draft.labels)}")
    labels = {key: value for key, value in sorted({**draft.labels, **added}.items()) if key not in removed}
    if labels != draft.labels:
        author.order(replace(draft, labels=labels), node)
    return labels


def promote(author: RecordClient, node: str) -> None:
    author.order(replace(_next_labels(author, node), signer=True), node)


def _next_labels(author: RecordClient, node: str) -> NodeLabels:
    """From signed records alone: a node that reports labels must not get them countersigned."""
    zone = find_node(author.connection, node).zone
    node_record = next(iter(author.find_signed(NodeRecord, (node_key(node),), zone)), None)
    if not node_record:
        raise NotFoundError(f"zone {zone} has no node {node}")
    last, holder = author.find(NodeLabels, labels_key(node), zone), node_record.author
    counter = last.counter + 1 if last else 1
    if last and last.holder == holder.key:
        return replace(last, counter=counter)
    return NodeLabels(node, holder.key, holder.zone, counter, holder.labels, holder.signer)
