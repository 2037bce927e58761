"""An operator's taints: the next order for one taint of one node."""

from dataclasses import replace

from fogorch.client.connection import Connection
from fogorch.client.nodes import find_node
from fogorch.client.record_client import RecordClient
from fogorch.errors import InputError, NotFoundError, NotRunningError
from fogorch.records.taints import CORDON, Effect, Taint, TaintOrder, order_key
from fogorch.rpc import calls
from fogorch.rpc.messages import Nothing, Query
from fogorch.rpc.reports import NodeInfo, TaskInfo
from fogorch.spec.names import suggestion

_SETTLE_S = 1.0


def order(author: RecordClient, node: str, taint: Taint, *, lifted: bool) -> None:
    info = find_node(author.connection, node)
    last = author.find(TaintOrder, order_key(node, taint.name), info.zone)
    if lifted and (not last or last.lifted):
        if taint.name == CORDON:
            return
        names = [known.name for known in info.taints]
        if taint.name in names:
            raise InputError(f"the agent of {node} has --taint {taint.name}; start it without that flag")
        raise NotFoundError(f"{node} has no taint {taint.name!r}{suggestion(taint.name, names)}")
    author.order(TaintOrder(node, taint, last.counter + 1 if last else 1, lifted, info.zone), "that taint")


def await_drained(connection: Connection, node: str, timeout_s: float) -> tuple[TaskInfo, ...]:
    """Returns what stays: global work, jobs, and work with data."""
    until = connection.now() + timeout_s
    while True:
        nodes = connection.call(calls.LIST_NODES, Nothing()).nodes
        has_heard = any(info.name == node and Taint(CORDON, Effect.DRAIN) in info.taints for info in nodes)
        tasks = connection.call(calls.LIST_TASKS, Query()).tasks
        here = tuple(task for task in tasks if task.node == node)
        if has_heard and all(task.current for task in here):
            connection.sleep(_SETTLE_S)  # Its host marks what is to leave just after it has heard.
            again = connection.call(calls.LIST_TASKS, Query()).tasks
            if [task.current for task in again if task.node == node] == [True] * len(here):
                return here
        if connection.now() >= until:
            leaving = next((task for task in here if not task.current), None)
            why = (
                f"{leaving.stack}/{leaving.service}/{leaving.replica} is still there"
                if leaving
                else "it does not answer"
            )
            hint = f"; see `fogorch why {leaving.stack}`" if leaving else ""
            raise NotRunningError(f"{node} is not drained after {timeout_s:g} s: {why}{hint}")
        connection.sleep(_SETTLE_S)


def lift(author: RecordClient, node: NodeInfo, name: str) -> None:
    """If an operator has set it. The node need not be a member any more."""
    last = author.find(TaintOrder, order_key(node.name, name), node.zone)
    if last and not last.lifted:
        author.order(replace(last, counter=last.counter + 1, lifted=True), "that taint")
