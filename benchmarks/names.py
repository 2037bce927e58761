"""Measured on real Docker engines: calls by name to another node, beside calls to a published port.

Both ends are Python programs in the networks of two containers. The two ways take turns.
"""

import argparse
import json
import socket
import socketserver
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks._figures import median_s
from tests.support import hosts
from tests.support.fleet import IDLE, eventually, fleet

PORT, BULK_BYTES, BLOCK = 8080, 2**28, bytes(2**18)
STACK = f"""
services:
  caller:
    image: {hosts.IMAGE}
    command: {IDLE}
    deploy: {{placement: {{constraints: [node.hostname == h1]}}}}
  callee:
    image: {hosts.IMAGE}
    command: {IDLE}
    ports: ["{PORT}:{PORT}"]
    deploy: {{placement: {{constraints: [node.hostname == h2]}}}}
"""


class Answer(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        while question := self.request.recv(1):
            for block in [BLOCK] * (BULK_BYTES // len(BLOCK)) if question == b"b" else [question]:
                self.request.sendall(block)


def call(address: str) -> dict[str, float]:
    def connect() -> socket.socket:
        return socket.create_connection((address, PORT), timeout=30)

    def ask(line: socket.socket, question: bytes = b"?", size: int = 1) -> None:
        line.sendall(question)
        while size > 0:
            size -= line.recv_into(room) or sys.exit("the callee has hung up")

    def ask_anew() -> None:
        with connect() as line:
            ask(line)

    room = bytearray(2**20)
    with connect() as line:
        return {
            "round_trip_ms": 1000 * median_s(lambda: ask(line), 2000),
            "connect_and_ask_ms": 1000 * median_s(ask_anew, 200),
            "mb_per_s": BULK_BYTES / 1e6 / median_s(lambda: ask(line, b"b", BULK_BYTES), 1),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--call", help=argparse.SUPPRESS)
    parser.add_argument("--answer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.answer:
        return socketserver.ThreadingTCPServer(("", PORT), Answer).serve_forever()
    if options.call:
        return print(json.dumps(call(options.call)))
    if reason := hosts.missing():
        sys.exit(reason)
    with fleet(2, "--taint-at", "100") as cluster:
        cluster.deploy("pair", STACK, "--wait")
        caller, callee = (host.docker.containers.list()[0].attrs for host in cluster.hosts)
        inside = [
            ["nsenter", "--net", f"--target={each['State']['Pid']}", sys.executable, "-m", "benchmarks.names"]
            for each in (caller, callee)
        ]
        lines = map(str.split, Path(caller["HostsPath"]).read_text().splitlines())
        ways = {"by_name": next(w[0] for w in lines if "callee" in w), "by_port": cluster.hosts[1].ip}
        found = defaultdict(lambda: defaultdict(list))
        cluster.site.popen([*inside[1], "--answer"])
        listening = Path(f"/proc/{callee['State']['Pid']}/net/tcp")
        eventually(lambda: f":{PORT:04X} " in listening.read_text(), "the callee")
        for _ in range(options.rounds):
            for way, address in ways.items():
                for name, value in json.loads(
                    subprocess.check_output([*inside[0], "--call", address])
                ).items():
                    found[name][way].append(value)
    figures = {
        name: {way: round(statistics.median(v), 3) for way, v in by.items()} for name, by in found.items()
    }
    for each in figures.values():
        each["ratio"] = round(each["by_name"] / each["by_port"], 3)
    return print(json.dumps({"simulated": False, **figures}))


if __name__ == "__main__":
    main()
