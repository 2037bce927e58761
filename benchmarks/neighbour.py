"""Measured on a real Docker engine: a service's latency on a busy node, while its agent learns.

The agent's worker is given one week of rows after another to fit. It is frozen and thawed in turns of half a
second, so that both kinds of request meet the same machine. Each request has the service hash 2 MB.
"""

import argparse
import asyncio
import json
import statistics
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import numpy as np
import psutil

from benchmarks._figures import percentiles_ms
from node_agent.analyze.anomalies.default import DefaultDetector
from node_agent.monitor.archive import ROW
from node_agent.worker import ProcessWorker
from tests.support import hosts
from tests.support.fleet import fleet

TURN_S = 0.5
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


def latencies(host: hosts.Host, worker: psutil.Process, clients: int, duration_s: float) -> dict:
    took, is_over, turn = defaultdict(list), threading.Event(), "frozen"

    def ask() -> None:
        while not is_over.is_set():
            began_in, began_at, server = turn, time.perf_counter(), HTTPConnection(host.ip, 8080)
            server.request("GET", "/cgi-bin/hash")
            assert b"/www/data" in server.getresponse().read()
            if began_in == turn:
                took[turn].append(time.perf_counter() - began_at)

    psutil.cpu_percent()
    began_at, worked_s = time.monotonic(), sum(worker.cpu_times()[:2])
    with ThreadPoolExecutor(clients) as pool:
        asking = [pool.submit(ask) for _ in range(clients)]
        try:
            while time.monotonic() - began_at < duration_s:
                for act, name in ((worker.resume, "learning"), (worker.suspend, "frozen")):
                    act()
                    turn = name
                    time.sleep(TURN_S)
        finally:
            is_over.set()
    for each in asking:
        each.result()
    figures = {name: percentiles_ms(times) for name, times in took.items()}
    return figures | {
        "requests": sum(map(len, took.values())),
        "node_busy_percent": psutil.cpu_percent(),
        "worker_cores_while_thawed": round(2 * (sum(worker.cpu_times()[:2]) - worked_s) / duration_s, 2),
        "mean_ratio": round(statistics.mean(took["learning"]) / statistics.mean(took["frozen"]), 3),
        **{f"{p}_ratio": round(figures["learning"][p] / figures["frozen"][p], 3) for p in ("median", "p99")},
    }


async def beside_learning(host: hosts.Host, duration_s: float) -> dict:
    worker, detector = ProcessWorker(), DefaultDetector(60)
    lesson = detector.lesson(np.random.default_rng(0).lognormal(size=(10080, ROW[1])), np.zeros(ROW[1]))

    async def learn() -> None:
        while True:
            await worker.compute(detector.fit, lesson)

    await worker.compute(detector.fit, lesson)
    learning, process = asyncio.create_task(learn()), psutil.Process(worker._process.pid)
    try:
        return {
            f"{n}_clients": await asyncio.to_thread(latencies, host, process, n, duration_s) for n in (4, 1)
        }
    finally:
        learning.cancel()
        await worker.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="for each number of clients")
    options = parser.parse_args()
    if reason := hosts.missing():
        sys.exit(reason)
    with fleet(1, "--taint-at", "100") as cluster, cluster.site.entered():
        (host,) = cluster.hosts
        cluster.deploy("busy", STACK, "--wait")
        figures = asyncio.run(beside_learning(host, options.seconds))
    print(json.dumps({"simulated": False, **figures}))


if __name__ == "__main__":
    main()
