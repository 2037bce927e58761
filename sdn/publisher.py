"""Tells the cluster the graph, through any one node.

It sends a pulse only while its source can see the network, so otherwise the graph goes stale.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import replace

import grpc

from fogorch.errors import FogorchError
from fogorch.records.topology import PULSE_S, PublishReply, Pulse, Topology
from fogorch.rpc import calls, channels
from fogorch.rpc.messages import News
from fogorch.security.identity import ANY_NODE, Credentials
from fogorch.security.signing import Signed, Trust
from fogorch.text import counted
from sdn.changes import ChangeFilter
from sdn.folder import DataFolder

ASK_EVERY_S = 5.0
_RETRY_S = 1.0
_TIMEOUT_S = 5.0
_MAX_CONTACTS = 16
_NUMBERS_PER_WRITE = 1000

log = logging.getLogger(__name__)


def call_node(credentials: Credentials, address: str, news: News) -> PublishReply:
    tls, options = channels.mutual_tls(credentials), channels.channel_options(ANY_NODE)
    with grpc.secure_channel(address, tls, options) as channel:
        patience_s = _TIMEOUT_S * (6 if news.records else 1)
        return channels.call_on(channel, address, calls.PUBLISH, news, patience_s)


class Publisher:
    """`wanted` are the hosts that the cluster would like to find in the graph."""

    def __init__(
        self,
        folder: DataFolder,
        change_filter: ChangeFilter,
        call: Callable[[Credentials, str, News], PublishReply] = call_node,
    ) -> None:
        self.wanted: tuple[str, ...] = ()
        self._folder, self._change_filter, self._call = folder, change_filter, call
        self._known = folder.read()
        self._trust = Trust(folder.credentials.authority)
        self._contacts = list(self._known.contacts)
        self._number = self._known.spent
        self._graph: Topology | None = None
        self._signed: Signed | None = None
        self._signed_number = 0
        self._is_delivered = False
        self._call_at = self._pulse_at = -math.inf
        self._failures = 0

    def step(self, graph: Topology | None, now: float) -> None:
        """`graph` is None while the source sees nothing."""
        if graph and self._change_filter.passes(graph, now):
            self._graph, self._signed, self._call_at = graph, None, now
        if now < self._call_at:
            return
        contact = self._contacts[0]
        try:
            self._exchange(contact, now, is_seeing=graph is not None)
        except FogorchError as error:
            if self._failures < len(self._contacts):
                log.warning("cannot publish through %s: %s", contact, error)
            self._failures += 1
            self._contacts = [*self._contacts[1:], contact]
            self._is_delivered = False  # The node may have died before it passed the graph on.
            self._call_at = now + (_RETRY_S if self._failures >= len(self._contacts) else 0)
        else:
            if self._failures:
                log.info("%s answers", contact)
            self._failures, self._call_at = 0, now + ASK_EVERY_S

    def _exchange(self, contact: str, now: float, *, is_seeing: bool) -> None:
        credentials = self._folder.credentials
        heard = self._call(credentials, contact, News())
        self.wanted = heard.hosts
        self._remember(contact, heard.contacts)
        if heard.number > self._number:
            self._number, self._signed = heard.number, None
        if not (self._graph and is_seeing):
            return
        name, records = credentials.identity.name, []
        if not self._signed:
            graph = replace(self._graph, source=name, number=self._next_number())
            self._signed, self._is_delivered = self._trust.sign(graph, credentials), False
            self._signed_number, self._pulse_at = graph.number, now + PULSE_S
            vertices = counted(len(graph.vertices), "vertex", "vertices")
            log.info("graph %d: %s, %s", graph.number, vertices, counted(len(graph.links), "link"))
        # A node stores a graph lazily, so one that has restarted may have lost it.
        if not self._is_delivered or heard.number < self._signed_number:
            records.append(self._signed)
        if now >= self._pulse_at:
            records.append(self._trust.sign(Pulse(name, self._next_number()), credentials))
        if records:
            self._call(credentials, contact, News(tuple(records)))
            self._is_delivered = True
            if now >= self._pulse_at:
                self._pulse_at = now + PULSE_S

    def _remember(self, contact: str, alive: tuple[str, ...]) -> None:
        self._contacts = list(dict.fromkeys([contact, *alive, *self._contacts]))[:_MAX_CONTACTS]
        if set(self._contacts) != set(self._known.contacts):
            self._known = replace(self._known, contacts=tuple(self._contacts))
            self._folder.write(self._known)

    def _next_number(self) -> int:
        """Stored before it is used: after a restart, the node that answers may not have heard the last."""
        if self._number >= self._known.spent:
            known = replace(self._known, spent=self._number + _NUMBERS_PER_WRITE)
            self._folder.write(known)
            self._known = known
        self._number += 1
        return self._number
