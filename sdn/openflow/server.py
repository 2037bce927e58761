"""Runs os-ken, and hands over what the switches say."""

import logging
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from os_ken import cfg
from os_ken.base.app_manager import AppManager, OSKenApp
from os_ken.controller import ofp_event
from os_ken.controller.handler import DEAD_DISPATCHER, MAIN_DISPATCHER, set_ev_cls
from os_ken.controller.ofp_handler import OFPHandler
from os_ken.ofproto import ofproto_v1_3

from fogorch.errors import FogorchError
from fogorch.spec.addresses import Address
from sdn.openflow.connection import serve_switch

Inbox = queue.Queue[tuple[float, Any]]
_MESSAGES = ("PacketIn", "EchoReply", "PortStatus", "PortStatsReply", "FlowStatsReply", "ErrorMsg")


class _Relay(OSKenApp):  # type: ignore[misc]
    OFP_VERSIONS = (ofproto_v1_3.OFP_VERSION,)

    def __init__(self, inbox: Inbox) -> None:
        super().__init__()
        self._inbox = inbox

    @set_ev_cls([getattr(ofp_event, f"EventOFP{name}") for name in _MESSAGES], MAIN_DISPATCHER)  # type: ignore[untyped-decorator]
    def on_message(self, event: Any) -> None:
        self._inbox.put((time.monotonic(), event.msg))

    @set_ev_cls(ofp_event.EventOFPStateChange, [MAIN_DISPATCHER, DEAD_DISPATCHER])  # type: ignore[untyped-decorator]
    def on_state(self, event: Any) -> None:
        if event.state == DEAD_DISPATCHER:
            event.datapath.send(b"")  # Or its sending thread would wait for ever.
        self._inbox.put((time.monotonic(), event))


def in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    """os-ken cannot stop its threads. Those that start from a daemon are daemons too, and end with us."""
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def serve(address: Address) -> Inbox:
    """The socket is ours because os-ken would only log that it cannot have the port."""
    family = socket.AF_INET6 if address.host.startswith("[") else socket.AF_INET
    try:
        listener = socket.create_server((address.host.strip("[]"), address.port), family=family)
    except OSError as error:
        raise FogorchError(f"cannot listen for switches on {address}: {error.strerror}") from None
    logging.getLogger("os_ken").setLevel(logging.WARNING)
    cfg.CONF.set_override("echo_request_interval", 2)
    cfg.CONF.set_override("maximum_unreplied_echo_requests", 3)
    inbox = Inbox(maxsize=4096)
    manager = AppManager.get_instance()
    manager.instantiate(OFPHandler)
    in_background(manager.instantiate(_Relay, inbox).start)
    in_background(_accept, listener)
    return inbox


def _accept(listener: socket.socket) -> None:
    while True:
        try:
            in_background(serve_switch, *listener.accept())
        except OSError as error:
            logging.getLogger(__name__).warning("cannot accept a switch: %s", error.strerror)
            time.sleep(1)
