"""Measured on Open vSwitch: how soon `fogorch sdn` tells a node of the network, and how truly.

Three switches form a ring of cables with set delays. Each time ends when the node serves the new graph.
"""

import argparse
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

from tests.support import switches
from tests.support.fleet import eventually
from tests.support.ring import DELAYS_MS, Ring, delays

# One client that stays, since the command takes longer to start than much of what is timed here.
_READER = """
import sys
from fogorch.cli.output import print_json
from fogorch.client import Client
with Client.connect(sys.argv[1]) as client:
    for _ in sys.stdin:
        print_json([graph.topology for graph in client.topology().graphs], indent=None)
"""
_SENDER = """
import socket, sys, time
with socket.socket(type=socket.SOCK_DGRAM) as out:
    start = time.monotonic()
    for number in range(500 * 45):
        time.sleep(max(start + number / 500 - time.monotonic(), 0))
        out.sendto(bytes(1250 - 42), (sys.argv[1], 9))
"""
_SENT_SHARE = 500 * 1250 * 8 / 10e6


def trial(ring: Ring, *, with_load: bool) -> dict[str, float]:
    env = os.environ | {"XDG_STATE_HOME": str(ring.rack.home)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    reader = ring.rack.popen([sys.executable, "-c", _READER, ring.config], env=env, **pipes)

    def graph() -> dict:
        print(file=reader.stdin, flush=True)
        return next(iter(json.loads(reader.stdout.readline())), {"vertices": [], "links": []})

    def until(count: int, what: Callable[[dict], int] = lambda graph: len(delays(graph))) -> float:
        eventually(lambda: what(graph()) == count, f"{count} in the graph", every_s=0.05)
        return time.monotonic() - since

    graph()
    since = time.monotonic()
    ring.start_sdn()
    figures = {"switches_and_links_s": until(3), "hosts_s": until(7, lambda graph: len(graph["vertices"]))}
    figures |= {f"ms_of_{DELAYS_MS[ends]}": ms for ends, ms in delays(graph()).items()}
    ping = ["busybox", "ping", "-c", "4", ring.printer.ip]
    trips_ms = re.findall(r"time=([\d.]+)", ring.near.run(ping, capture_output=True, text=True).stdout)
    figures[f"half_ping_ms_of_{DELAYS_MS['s2', 's3']}"] = min(map(float, trips_ms)) / 2
    cable = ring.rack.cables["s2", "s3"]
    for name, cables, act in (
        ("port_down_s", 2, lambda: ring.rack.set_port("s1-s2", "down")),
        ("port_up_s", 3, lambda: ring.rack.set_port("s1-s2", "up")),
        ("silent_cut_s", 2, lambda: cable.send_signal(signal.SIGSTOP)),
        ("silent_return_s", 3, lambda: cable.send_signal(signal.SIGCONT)),
    ):
        since = time.monotonic()
        act()
        figures[name] = until(cables)
    if with_load:
        ring.near.run([sys.executable, "-c", _SENDER, ring.printer.ip], check=True)
        figures[f"load_of_{_SENT_SHARE}"] = max(link["load"] for link in graph()["links"])
    reader.communicate()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=5)
    count = parser.parse_args().trials
    if reason := switches.missing():
        sys.exit(reason)
    trials = []
    for number in range(count):
        with switches.rack() as rack:
            trials.append(trial(Ring(rack), with_load=not number))
        print({key: round(value, 2) for key, value in trials[-1].items()}, flush=True)
    medians = {key: round(statistics.median(t[key] for t in trials if key in t), 2) for key in trials[0]}
    print(json.dumps({"simulated": False, "trials": count, **medians}))


if __name__ == "__main__":
    main()
