"""Measured on a real Docker engine: a service's latency on a busy node, while its agent learns.

The agent's worker is given one week of rows after another to fit, in turns with rests of the same length, so
that both kinds of request meet the same machine. Each request has the service hash 2 MB.
"""

import argparse
import asyncio
import json
import statistics
import sys
import threading
import time
from collections import defaultdict
from http.client import HTTPConnection

import numpy as np
import psutil

from benchmarks._figures import percentiles_ms
from node_agent.detect.anomalies.default import DefaultDetector
from node_agent.monitor.archive import ROW
from node_agent.worker import ProcessWorker
from tests.support import hosts
from tests.support.fleet import fleet

TURN_S = 5
STACK = f"""
services:
  web:
    image: {hosts.IMAGE}
    ports: ["8080:80"]
    stop_grace_period: 0s
    command:
      - sh
      - -ec
      - |
        mkdir -p /www/cgi-bin; head -c 2000000 /dev/urandom > /www/data
        printf '#!/bin/sh\\necho; exec md5sum /www/data' > /www/cgi-bin/hash; chmod +x /www/cgi-bin/hash
        exec httpd -f -p 80 -h /www
"""


async def latencies(host: hosts.Host, clients: int, turns: int) -> dict:
    took, is_over, turn, fits = defaultdict(list), threading.Event(), "", 0
    worker, detector = ProcessWorker(beside_containers=True), DefaultDetector(60)
    training_input = detector.training_input(
        np.random.default_rng(0).lognormal(size=(10080, ROW[1])), np.zeros(ROW[1])
    )

    def ask() -> None:
        while not is_over.is_set():
            began_in, began_at, server = turn, time.perf_counter(), HTTPConnection(host.ip, 8080)
            server.request("GET", "/cgi-bin/hash")
            assert b"/www/data" in server.getresponse().read()
            if began_in == turn:
                took[turn].append(time.perf_counter() - began_at)

    await worker.compute(detector.fit, training_input)
    psutil.cpu_percent()
    asking = asyncio.gather(*(asyncio.to_thread(ask) for _ in range(clients)))
    try:
        for _ in range(turns):
            turn, began_at = "learning", time.monotonic()
            while time.monotonic() - began_at < TURN_S:
                await worker.compute(detector.fit, training_input)
                fits += 1
            turn = "resting"
            await asyncio.sleep(time.monotonic() - began_at)
    finally:
        is_over.set()
        await asking
        await worker.close()
    figures = {name: percentiles_ms(took[name]) for name in ("learning", "resting")}
    return figures | {
        "node_busy_percent": psutil.cpu_percent(),
        "seconds_per_fit": round(sum(took["learning"]) / clients / fits, 2),
        "mean_ratio": round(statistics.mean(took["learning"]) / statistics.mean(took["resting"]), 3),
        **{f"{p}_ratio": round(figures["learning"][p] / figures["resting"][p], 3) for p in ("median", "p99")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=4, help="for each number of clients")
    options = parser.parse_args()
    if reason := hosts.missing():
        sys.exit(reason)
    with fleet(1, "--taint-at", "100") as cluster, cluster.site.entered():
        (host,) = cluster.hosts
        cluster.deploy("busy", STACK, "--wait")
        figures = {f"{n}_clients": asyncio.run(latencies(host, n, options.turns)) for n in (4, 1)}
    print(json.dumps({"simulated": False, **figures}))


if __name__ == "__main__":
    main()
