"""An operator's taints: the next order for one taint of one node."""

from fogorch.client.author import Author
from fogorch.client.connection import Connection
from fogorch.core import calls
from fogorch.core.errors import InputError, NotFoundError, NotRunningError, SupersededError
from fogorch.core.messages import Nothing, Query
from fogorch.core.names import suggestion
from fogorch.core.reports import TaskInfo
from fogorch.core.taints import CORDON, Effect, Taint, TaintOrder, order_key

_SETTLE_S = 1.0


def order(connection: Connection, author: Author, node: str, taint: Taint, *, lifted: bool) -> None:
    nodes = {info.name: info for info in connection.call(calls.LIST_NODES, Nothing()).nodes}
    if node not in nodes:
        raise NotFoundError(f"there is no node {node[:80]!r}{suggestion(node, nodes)}")
    last = author.find(TaintOrder, order_key(node, taint.name), nodes[node].zone)
    if lifted and (not last or last.lifted):
        if taint.name == CORDON:
            return
        names = [known.name for known in nodes[node].taints]
        if taint.name in names:
            raise InputError(f"the agent of {node} has --taint {taint.name}; start it without that flag")
        raise NotFoundError(f"{node} has no taint {taint.name!r}{suggestion(taint.name, names)}")
    stored = author.submit(
        [author.sign(TaintOrder(node, taint, last.counter + 1 if last else 1, lifted, nodes[node].zone))]
    )
    if stored.superseded:
        raise SupersededError("someone changed that taint at the same time, and won; look, and try again")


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
