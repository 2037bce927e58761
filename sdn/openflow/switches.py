"""OpenFlow switches as a source. One thread makes all decisions, and never waits for the cluster."""

import itertools
import logging
import queue
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from os_ken.controller.handler import MAIN_DISPATCHER
from os_ken.controller.ofp_event import EventOFPStateChange
from os_ken.ofproto import ofproto_v1_3 as of
from os_ken.ofproto import ofproto_v1_3_parser as parser

from fogorch.errors import FogorchError, InputError
from fogorch.records.topology import Topology
from fogorch.spec.addresses import Address
from sdn.openflow import flows, messages, server
from sdn.openflow.flows import RETURN, End, Fabric, Flow
from sdn.openflow.network import Network

ROUND_S = 1.0
_AUDIT_ROUNDS = 30
_STAMP = struct.Struct("d")

log = logging.getLogger(__name__)


@dataclass
class _Channel:
    """`installed` is None until the switch has listed our flows."""

    datapath: Any
    installed: set[Flow] | None = None
    listed: set[Flow] = field(default_factory=set)
    errors: set[str] = field(default_factory=set)


class Switches:
    def __init__(self, address: Address, scanned: Sequence[str], *, watch: bool) -> None:
        self._is_watching = watch
        self._network = Network(scanned)
        self._channels: dict[int, _Channel] = {}
        self._wanted: Sequence[str] = ()
        self._graph: Topology | None = None
        self._fabric: Fabric | None = None
        self._plan: dict[int, set[Flow]] = {}
        self._inbox = server.serve(address)
        self._thread = server.in_background(self._run)
        log.info("%s switches that dial %s", "watching" if watch else "forwarding on", address)

    def look(self, wanted: Sequence[str], now: float) -> Topology | None:
        if not self._thread.is_alive():
            raise FogorchError("the OpenFlow application has failed; the switches keep their flows")
        self._wanted = wanted
        return self._graph

    def _run(self) -> None:
        for number in itertools.count(1):
            self._network.next_round()
            ready = {switch: c.datapath for switch, c in self._channels.items() if c.installed is not None}
            # One switch at a time, and apart from other work, so that no probe waits in a queue of ours.
            for switch, datapath in ready.items():
                probes = self._network.probes(switch, time.monotonic())
                messages.send(datapath, (messages.packet_out(datapath, probe) for probe in probes))
                self._listen(ROUND_S / 4 / len(ready))
                messages.send(datapath, [parser.OFPEchoRequest(datapath, _STAMP.pack(time.monotonic()))])
                self._listen(ROUND_S / 4 / len(ready))
            self._reconcile()
            arp_requests = self._network.arp_requests(self._wanted)
            for switch, datapath in ready.items():
                requests = [messages.packet_out(datapath, q) for q in arp_requests if q.switch == switch]
                messages.send(datapath, [*requests, parser.OFPPortStatsRequest(datapath)])
            for switch, channel in self._channels.items():  # Also one whose first list could not be read.
                if not (number + switch) % _AUDIT_ROUNDS:
                    messages.send(channel.datapath, [messages.list_flows(channel.datapath)])
            self._listen(ROUND_S / 2)

    def _listen(self, duration_s: float) -> None:
        until = time.monotonic() + duration_s
        while (left_s := until - time.monotonic()) > 0:
            try:
                at, message = self._inbox.get(timeout=left_s)
            except queue.Empty:
                return
            channel = self._channels.get(message.datapath.id)
            if isinstance(message, EventOFPStateChange) and message.state == MAIN_DISPATCHER:
                self._on_connect(message.datapath)
            elif channel and channel.datapath is message.datapath:
                with channel.datapath.tolerating():
                    self._on_message(message.datapath.id, channel, message, at)

    def _on_connect(self, datapath: Any) -> None:
        if datapath.id in self._channels:
            self._on_disconnect(datapath.id)
        log.info("switch %016x has connected from %s", datapath.id, datapath.address[0])
        self._channels[datapath.id] = _Channel(datapath)
        messages.send(datapath, [messages.add(datapath, RETURN), messages.list_flows(datapath)])

    def _on_disconnect(self, switch: int) -> None:
        log.warning("switch %016x has disconnected", switch)
        if self._channels.pop(switch).installed is not None:
            self._network.disconnect(switch)

    def _on_message(self, switch: int, channel: _Channel, message: Any, at: float) -> None:
        match message:
            case EventOFPStateChange():
                self._on_disconnect(switch)
            case parser.OFPErrorMsg() if (error := messages.refusal_in(message)) not in channel.errors:
                channel.errors.add(error)
                log.error("switch %016x refuses: %s", switch, error)
            case parser.OFPFlowStatsReply():
                channel.listed.update(map(messages.flow_of, message.body))
                if not message.flags & of.OFPMPF_REPLY_MORE:
                    if channel.installed is None:
                        self._admit(switch, channel)
                    channel.installed, channel.listed = channel.listed, set()
            case _ if channel.installed is None:
                pass
            case parser.OFPPacketIn():
                self._network.note_frame(End(switch, message.match.get("in_port")), bytes(message.data), at)
            case parser.OFPEchoReply() if len(message.data) == _STAMP.size:
                self._network.note_echo(switch, at - _STAMP.unpack(message.data)[0])
            case parser.OFPPortStatsReply():
                for port in message.body:
                    self._network.note_counters(End(switch, port.port_no), at, port.tx_bytes, port.rx_bytes)
            case parser.OFPPortStatus(desc=port):
                if message.reason != of.OFPPR_DELETE and messages.is_up(port):
                    self._network.port_up(End(switch, port.port_no), messages.bytes_per_s(port))
                else:
                    self._network.port_down(End(switch, port.port_no))
                    self._reconcile()

    def _admit(self, switch: int, channel: _Channel) -> None:
        ports = dict(channel.datapath.ports)
        speeds = {
            number: messages.bytes_per_s(port) for number, port in ports.items() if messages.is_up(port)
        }
        # Open vSwitch gives its own port the name of the bridge.
        label = ports[of.OFPP_LOCAL].name.decode(errors="replace") if of.OFPP_LOCAL in ports else ""
        self._network.connect(
            switch, label, speeds, {} if self._is_watching else flows.roles_in(channel.listed)
        )

    def _reconcile(self) -> None:
        fabric = self._network.survey()
        if fabric and fabric != self._fabric and not self._is_watching:
            self._fabric, self._plan = fabric, flows.plan(fabric)
        for switch, channel in self._channels.items():
            if channel.installed is not None:
                wanted = (
                    self._plan[switch] if fabric and not self._is_watching else channel.installed | {RETURN}
                )
                datapath, (deleted, added) = channel.datapath, flows.difference(channel.installed, wanted)
                changes = [messages.delete(datapath, flow) for flow in deleted]
                messages.send(datapath, changes + [messages.add(datapath, flow) for flow in added])
                channel.installed = wanted
        try:
            self._graph = self._network.graph() if fabric and self._channels else None
        except InputError as error:
            if self._graph:
                log.error("cannot publish the network: %s", error)
            self._graph = None
