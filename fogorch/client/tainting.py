"""An operator's taints: the next order for one taint of one node."""

from fogorch.client.author import Author
from fogorch.client.connection import Connection
from fogorch.core import calls
from fogorch.core.errors import InputError, NotFoundError, SupersededError
from fogorch.core.messages import Nothing
from fogorch.core.names import suggestion
from fogorch.core.taints import Taint, TaintOrder, order_key


def order(connection: Connection, author: Author, node: str, taint: Taint, *, lifted: bool) -> None:
    nodes = {info.name: info for info in connection.call(calls.LIST_NODES, Nothing()).nodes}
    if node not in nodes:
        raise NotFoundError(f"there is no node {node[:80]!r}{suggestion(node, nodes)}")
    last = author.find(TaintOrder, order_key(node, taint.name), nodes[node].zone)
    if lifted and (not last or last.lifted):
        names = [known.name for known in nodes[node].taints]
        if taint.name in names:
            raise InputError(f"the agent of {node} has --taint {taint.name}; start it without that flag")
        raise NotFoundError(f"{node} has no taint {taint.name!r}{suggestion(taint.name, names)}")
    stored = author.submit(
        [author.sign(TaintOrder(node, taint, last.counter + 1 if last else 1, lifted, nodes[node].zone))]
    )
    if stored.superseded:
        raise SupersededError("someone changed that taint at the same time, and won; look, and try again")
