"""A switch that talks nonsense. The application has a process of its own, since os-ken cannot be stopped."""

import socket
import struct
import subprocess
import sys
import threading
from random import Random

import pytest

pytest.importorskip("os_ken")

from sdn.openflow.messages import COOKIE
from tests.support.serving import free_port

APPLICATION = """
import logging, sys
from os_ken import cfg
from fogorch.spec.addresses import Address
from sdn.openflow.switches import Switches

logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(message)s")
Switches(Address("127.0.0.1", int(sys.argv[1])), (), watch=True)
cfg.CONF.set_override("maximum_unreplied_echo_requests", 0)  # This switch answers none.
logging.info("listening")
sys.stdin.read()
"""
HELLO, ERROR, ECHO, FEATURES, PACKET_IN, MULTIPART = 0, 1, 2, 6, 10, 19
FLOWS, PORT_COUNTERS, PORTS = 1, 4, 13
PATIENCE_S = 60


def message(kind, body=b"", version=4):
    return struct.pack("!BBHI", version, kind, 8 + len(body), 0) + body


def part(kind, body=b""):
    return message(MULTIPART, struct.pack("!HH4x", kind, 0) + body)


def flow_matching(fields):
    match = struct.pack("!HH", 1, 4 + len(fields)) + fields
    match += bytes(-len(match) % 8)
    return part(FLOWS, struct.pack("!H22xQ16x", 48 + len(match), COOKIE) + match)


class Switch:
    def __init__(self, application, port):
        self._log = application.stdout
        self.log_until("listening")
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.send(message(HELLO), message(FEATURES, struct.pack("!Q16x", 1)), part(PORTS), part(FLOWS))
        self.log_until("has connected")

    def send(self, *messages):
        self.socket.sendall(b"".join(messages))

    def log_until(self, text):
        lines = []
        for line in self._log:
            lines.append(line)
            if text in line:
                return "".join(lines)
        pytest.fail(f"the application never said {text!r}:\n{''.join(lines)}")

    def log_after(self, *messages):
        """Messages are heard in order, so a last refusal shows that the application is past the others."""
        self.send(*messages, message(ERROR, struct.pack("!HH", 5, 1)))
        return self.log_until("refuses: OFPFMFC_TABLE_FULL")


@pytest.fixture
def switch():
    port = free_port()
    argv = [sys.executable, "-c", APPLICATION, str(port)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(argv, text=True, **pipes) as application:
        deadline = threading.Timer(PATIENCE_S, application.kill)
        deadline.start()
        try:
            switch = Switch(application, port)
            with switch.socket:
                yield switch
        finally:
            deadline.cancel()
            application.kill()


def test_an_experimenters_error_is_logged_once_by_its_own_numbers(switch):
    error = message(ERROR, struct.pack("!HHI", 0xFFFF, 2600, 0x4F4E4600) + message(HELLO))
    assert switch.log_after(error, error).count("refuses: error 2600 of the experimenter 0x4f4e4600") == 1


def test_a_message_that_cannot_be_read_or_handled_is_skipped(switch):
    in_port, masked_in_port = struct.pack("!II", 0x80000004, 1), struct.pack("!III", 0x80000108, 1, 1)
    log = switch.log_after(
        message(ECHO, version=99),
        message(ERROR, bytes(4) + "d\xe9sol\xe9".encode()),
        flow_matching(in_port + masked_in_port),
        message(PACKET_IN, b"cut"),
    )
    assert (log.count("skipping a message"), "disconnected" in log) == (3, False)


def test_no_message_of_any_kind_or_length_ends_the_connection(switch):
    random = Random(0)
    noise = [message(kind, random.randbytes(size)) for kind in range(32) for size in (0, 3, 72)]
    assert "disconnected" not in switch.log_after(*noise)


def test_a_switch_that_hangs_up_in_the_middle_of_a_message_is_dropped(switch):
    switch.send(part(PORT_COUNTERS)[:10])
    switch.socket.shutdown(socket.SHUT_WR)
    assert "Traceback" not in switch.log_until("has disconnected")
