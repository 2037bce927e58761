"""Measured on a real Docker engine: what it costs to watch many containers.

The time for a sample stands beside that of asking Docker for the same. The agent's CPU time is taken with the
default pace, after each detector has learnt at a faster one. A day of writes is made at once, to a real file.
"""

import argparse
import asyncio
import json
import statistics
import sys
import time
from contextlib import closing

import numpy as np
import psutil

from node_agent.analyze.anomalies.default import DefaultDetector
from node_agent.monitor.archive import ROW, Archive
from node_agent.monitor.meter import HostMeter
from node_agent.monitor.samples import Life, Subject
from node_agent.settings import Monitoring
from tests.support import hosts
from tests.support.fleet import eventually, fleet, replicated

MIB = 2**20


def median_s(act, times):
    def once():
        started_at = time.perf_counter()
        act()
        return time.perf_counter() - started_at

    return statistics.median(once() for _ in range(times))


def sampling(host):
    containers, meter = host.docker.containers.list(), HostMeter(host.home)
    running = {Subject("s", c.name): Life(c.name, c.attrs["State"]["Pid"], c.id) for c in containers}
    with asyncio.Runner() as runner:
        ours_s = median_s(lambda: runner.run(meter.read(running)), 21)
    dockers_s = median_s(
        lambda: [host.docker.api.stats(c.id, stream=False, one_shot=True) for c in containers], 3
    )
    return {"sample_ms": round(1000 * ours_s, 1), "ratio_to_docker_stats": round(ours_s / dockers_s, 5)}


def idling(cluster, host, duration_s, *flags):
    cluster.kill_agent(host)
    cluster.start_agent(host, *flags)
    time.sleep(65)
    agent = psutil.Process(cluster.agents[host.name].pid)
    before = sum(agent.cpu_times()[:4])
    time.sleep(duration_s)
    return (sum(agent.cpu_times()[:4]) - before) / duration_s, agent.memory_info().rss / MIB


def writing(path, subjects):
    rng, detector = np.random.default_rng(0), DefaultDetector(60)
    model = detector.fit(detector.lesson(rng.normal(size=(10080, ROW[1])), np.zeros(ROW[1])))
    names = [f"stack/service/{replica}@0123456789abcdef" for replica in range(subjects)]
    with closing(Archive(path, Monitoring().history_bytes)) as archive:
        for _ in range(8):
            before = psutil.Process().io_counters().write_bytes
            for _ in range(96):
                archive.append(archive.tick + 15, {name: rng.random((15, *ROW)) for name in names})
            for name in names:
                archive.keep_model(name, archive.tick, model)
    written = psutil.Process().io_counters().write_bytes - before
    return {"written_mib_per_day": round(written / MIB), "mib_after_8_days": round(path.stat().st_size / MIB)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--containers", type=int, default=50)
    parser.add_argument("--seconds", type=int, default=120)
    options = parser.parse_args()
    if reason := hosts.missing():
        sys.exit(reason)
    with fleet(1, "--taint-at", "100") as cluster:
        (host,) = cluster.hosts
        cluster.deploy("many", replicated(options.containers), "--wait")
        figures = {"simulated": False, "containers": options.containers, **sampling(host)}
        blind, _ = idling(cluster, host, options.seconds, "--sample-every", "1h", "--step", "1h")

        cluster.kill_agent(host)
        cluster.start_agent(host, "--sample-every", "0.2s", "--step", "0.2s", "--learn-for", "52s")
        time.sleep(30)
        eventually(
            lambda: not any("learning" in row["detector"] for row in cluster.ask("top")), "the models", 1
        )
        watching, resident_mib = idling(cluster, host, options.seconds)
        assert not any("learning" in row["detector"] for row in cluster.ask("top"))
        figures |= {
            "agent_core_share": round(watching, 4),
            "agent_core_share_without_sampling": round(blind, 4),
            "agent_resident_mib": round(resident_mib),
        }
        figures |= writing(host.home / "samples.sqlite", options.containers + 1)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
