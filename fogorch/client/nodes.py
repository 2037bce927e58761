"""Finds nodes, and changes their labels, their taints, and whether they are signers."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from fogorch.client.connection import Connection
from fogorch.client.record_client import RecordClient
from fogorch.errors import InputError, NotFoundError, NotRunningError
from fogorch.records.members import NodeLabels, NodeRecord, labels_key, node_key
from fogorch.records.node_view import check_facts, facts_of
from fogorch.records.taints import CORDON, Effect, Taint, TaintOrder, order_key
from fogorch.rpc import calls
from fogorch.rpc.messages import Nothing, Query
from fogorch.rpc.reports import NodeInfo, TaskInfo
from fogorch.security.identity import Identity, Role
from fogorch.spec.names import suggestion
from fogorch.spec.stack import Group

_SETTLE_S = 1.0


def list_nodes(connection: Connection) -> tuple[NodeInfo, ...]:
    return connection.call(calls.LIST_NODES, Nothing()).nodes


def find_node(connection: Connection, node: str) -> NodeInfo:
    nodes = {info.name: info for info in list_nodes(connection)}
    if node not in nodes:
        raise NotFoundError(f"there is no node {node[:80]!r}{suggestion(node, nodes)}")
    return nodes[node]


def meets_constraints(connection: Connection, node: str, group: Group) -> bool:
    """A node that is not known counts as meeting them."""
    if not group.constraints:
        return True
    try:
        info = find_node(connection, node)
    except NotFoundError:
        return True
    record = NodeRecord(node, info.address, info.capacity, info.arch, "linux", info.runtime)
    return not check_facts(
        facts_of(record, Identity(Role.NODE, node, info.zone, info.labels)), group.constraints
    )


def relabel(
    records: RecordClient, node: str, added: Mapping[str, str], removed: Collection[str]
) -> dict[str, str]:
    draft = _next_labels(records, node)
    for key in (key for key in removed if key not in draft.labels):
        raise NotFoundError(f"{node} has no label {key[:80]!r}{suggestion(key, draft.labels)}")
    labels = {key: value for key, value in sorted({**draft.labels, **added}.items()) if key not in removed}
    if labels != draft.labels:
        records.update(replace(draft, labels=labels), node)
    return labels


def promote(records: RecordClient, node: str) -> None:
    records.update(replace(_next_labels(records, node), signer=True), node)


def _next_labels(records: RecordClient, node: str) -> NodeLabels:
    """Built from signed records alone, so that a node cannot get a user to sign labels that it made up."""
    zone = find_node(records.connection, node).zone
    node_record = next(iter(records.find_all(NodeRecord, (node_key(node),), zone)), None)
    if not node_record:
        raise NotFoundError(f"zone {zone} has no node {node}")
    last, holder = records.find(NodeLabels, labels_key(node), zone), node_record.author
    counter = last.counter + 1 if last else 1
    if last and last.holder == holder.key:
        return replace(last, counter=counter)
    return NodeLabels(node, holder.key, holder.zone, counter, holder.labels, holder.signer)


def set_taint(records: RecordClient, node: str, taint: Taint, *, lifted: bool) -> None:
    info = find_node(records.connection, node)
    last = records.find(TaintOrder, order_key(node, taint.name), info.zone)
    if lifted and (not last or last.lifted):
        if taint.name == CORDON:
            return
        names = [known.name for known in info.taints]
        if taint.name in names:
            raise InputError(f"the agent of {node} has --taint {taint.name}; start it without that flag")
        raise NotFoundError(f"{node} has no taint {taint.name!r}{suggestion(taint.name, names)}")
    records.update(TaintOrder(node, taint, last.counter + 1 if last else 1, lifted, info.zone), "that taint")


def await_drained(connection: Connection, node: str, timeout_s: float) -> tuple[TaskInfo, ...]:
    """Returns the tasks that stay: global work, jobs, and work with data."""
    until = connection.now() + timeout_s
    while True:
        nodes = list_nodes(connection)
        has_heard = any(info.name == node and Taint(CORDON, Effect.DRAIN) in info.taints for info in nodes)
        tasks = connection.call(calls.LIST_TASKS, Query()).tasks
        here = tuple(task for task in tasks if task.node == node)
        if has_heard and all(task.current for task in here):
            connection.sleep(_SETTLE_S)  # Its host marks what is to leave just after it has heard.
            again = connection.call(calls.LIST_TASKS, Query()).tasks
            still = [task for task in again if task.node == node]
            if len(still) == len(here) and all(task.current for task in still):
                return here
        if connection.now() >= until:
            why = "it does not answer"
            if task := next((task for task in here if not task.current), None):
                name = f"{task.stack}/{task.service}/{task.replica}"
                why = f"{name} is still there; see `fogorch why {task.stack}`"
            raise NotRunningError(f"{node} is not drained after {timeout_s:g} s: {why}")
        connection.sleep(_SETTLE_S)


def lift_cordon(records: RecordClient, node: NodeInfo) -> None:
    """Does nothing unless an operator has set it. The node need not be a member any more."""
    last = records.find(TaintOrder, order_key(node.name, CORDON), node.zone)
    if last and not last.lifted:
        records.update(replace(last, counter=last.counter + 1, lifted=True), "that taint")
