"""One switch's connection. A message that cannot be read or handled is skipped, and the next one is read."""

import logging
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from os_ken.controller import ofp_event
from os_ken.controller.controller import Datapath
from os_ken.controller.handler import DEAD_DISPATCHER
from os_ken.ofproto import ofproto_parser
from os_ken.ofproto import ofproto_v1_3 as of
from os_ken.ofproto.ofproto_common import OFP_HEADER_SIZE

_USED = {
    of.OFPT_HELLO,
    of.OFPT_ERROR,
    of.OFPT_ECHO_REQUEST,
    of.OFPT_ECHO_REPLY,
    of.OFPT_FEATURES_REPLY,
    of.OFPT_PACKET_IN,
    of.OFPT_PORT_STATUS,
    of.OFPT_MULTIPART_REPLY,
}

log = logging.getLogger(__name__)


class Connection(Datapath):  # type: ignore[misc]
    def __init__(self, sock: socket.socket, address: tuple[Any, ...]) -> None:
        self._failures: set[type[Exception]] = set()
        super().__init__(sock, address)

    @contextmanager
    def tolerating(self) -> Iterator[None]:
        """os-ken raises anything at all for a message that it does not expect. Each kind is logged once."""
        try:
            yield
        except Exception as error:
            if type(error) not in self._failures:
                self._failures.add(type(error))
                log.exception("skipping a message of the switch at %s", self.address[0])

    def _recv_loop(self) -> None:
        """In place of os-ken's, which ends at the first message that raises."""
        with closing(self), closing(self.socket), suppress(OSError, EOFError):
            while True:
                header = self._read(OFP_HEADER_SIZE)
                version, kind, length, xid = ofproto_parser.header(header)
                data = header + self._read(length - OFP_HEADER_SIZE)
                with self.tolerating():
                    if kind in _USED and (
                        message := ofproto_parser.msg(self, version, kind, length, xid, data)
                    ):
                        self._dispatch(ofp_event.ofp_msg_to_ev(message))

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            with suppress(TimeoutError):
                if self.state == DEAD_DISPATCHER or not (piece := self.socket.recv(size - len(data))):
                    raise EOFError
                data += piece
        return data

    def _dispatch(self, event: Any) -> None:
        self.ofp_brick.send_event_to_observers(event, self.state)
        for handler in self.ofp_brick.get_handlers(event, self.state):
            handler(event)


def serve_switch(sock: socket.socket, address: tuple[Any, ...]) -> None:
    Connection(sock, address).serve()
