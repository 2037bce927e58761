"""Between our records and os-ken's OpenFlow 1.3 messages."""

from collections.abc import Iterable
from typing import Any

from os_ken.ofproto import ofproto_v1_3 as of
from os_ken.ofproto import ofproto_v1_3_parser as parser

from sdn.openflow.flows import Flow
from sdn.openflow.network import PacketOut

COOKIE = int.from_bytes(b"fogorch")
_OURS = {"cookie": COOKIE, "cookie_mask": 2**64 - 1}
_ANYWHERE = {"out_port": of.OFPP_ANY, "out_group": of.OFPG_ANY}


def send(datapath: Any, messages: Iterable[Any]) -> None:
    """In one piece, since os-ken queues only 16 and then blocks."""
    pieces = []
    for message in messages:
        datapath.set_xid(message)
        message.serialize()
        pieces.append(message.buf)
    if pieces:
        datapath.send(b"".join(pieces))


def packet_out(datapath: Any, packet: PacketOut) -> Any:
    actions = [parser.OFPActionOutput(port) for port in packet.ports]
    return parser.OFPPacketOut(datapath, of.OFP_NO_BUFFER, of.OFPP_CONTROLLER, actions, packet.frame)


def list_flows(datapath: Any) -> Any:
    return parser.OFPFlowStatsRequest(datapath, **_OURS)


def add(datapath: Any, flow: Flow) -> Any:
    actions = [parser.OFPActionOutput(port, of.OFPCML_NO_BUFFER) for port in flow.outputs]
    steps = [parser.OFPInstructionActions(of.OFPIT_APPLY_ACTIONS, actions)] if actions else []
    if flow.goes_on:
        steps.append(parser.OFPInstructionGotoTable(flow.table + 1))
    return _flow_mod(datapath, flow, command=of.OFPFC_ADD, instructions=steps)


def delete(datapath: Any, flow: Flow) -> Any:
    return _flow_mod(datapath, flow, command=of.OFPFC_DELETE_STRICT, **_ANYWHERE)


def flow_of(entry: Any) -> Flow:
    actions = (action for step in entry.instructions for action in getattr(step, "actions", ()))
    return Flow(
        entry.table_id,
        entry.priority,
        tuple(sorted(entry.match.items())),
        tuple(action.port for action in actions if isinstance(action, parser.OFPActionOutput)),
        any(isinstance(step, parser.OFPInstructionGotoTable) for step in entry.instructions),
    )


def refusal_in(error: Any) -> str:
    if error.type == of.OFPET_EXPERIMENTER:  # It has no code.
        return f"error {error.exp_type} of the experimenter {error.experimenter:#010x}"
    return str(of.ofp_error_code_to_str(error.type, error.code))


def is_up(port: Any) -> bool:
    return not (port.config & of.OFPPC_PORT_DOWN or port.state & of.OFPPS_LINK_DOWN)


def bytes_per_s(port: Any) -> int:
    return int(port.curr_speed) * 1000 // 8


def _flow_mod(datapath: Any, flow: Flow, **fields: object) -> Any:
    match = parser.OFPMatch(**dict(flow.match))
    return parser.OFPFlowMod(
        datapath, table_id=flow.table, priority=flow.priority, match=match, **_OURS, **fields
    )
