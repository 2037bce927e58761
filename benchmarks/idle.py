"""Measured on real Docker engines: what an agent costs while nothing happens.

One of three hosts runs all containers. Its detectors learn at a fast pace, and then it is watched at the
default one. Samples and models reach the disk too seldom to show in that time, so eight days of them are
written at once, to a real file, and the last day is added.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil

from benchmarks._figures import median_s, peak_mb
from node_agent.detect.anomalies.default import DefaultDetector
from node_agent.monitor.archive import ROW, Archive
from node_agent.monitor.meter import HostMeter
from node_agent.monitor.samples import RunningContainer, Subject
from node_agent.settings import Monitoring
from node_agent.worker import ProcessWorker
from tests.support import hosts
from tests.support.fleet import eventually, fleet, replicated

DAY_S, WARM_UP_S = 86400, 130
FAST_PACE = ("--sample-every", "0.2s", "--step", "0.2s", "--learn-for", "52s")


def sampling(host):
    containers, meter = host.docker.containers.list(), HostMeter(host.home)
    running = {
        Subject("s", c.name): RunningContainer(c.name, c.attrs["State"]["Pid"], c.id) for c in containers
    }
    with asyncio.Runner() as runner:
        ours_s = median_s(lambda: runner.run(meter.read(running)), 21)
    dockers_s = median_s(
        lambda: [host.docker.api.stats(c.id, stream=False, one_shot=True) for c in containers], 1
    )
    return {"sample_ms": round(1000 * ours_s, 1), "ratio_to_docker_stats": round(ours_s / dockers_s, 5)}


def restart(cluster, *flags):
    for host in cluster.hosts:
        cluster.kill_agent(host)
        cluster.start_agent(host, *flags)


def learn(cluster):
    restart(cluster, *FAST_PACE)
    time.sleep(60)
    eventually(lambda: is_watching(cluster), "the models", 1, patience_s=600)  # The worker may be throttled.


async def refitting(subjects):
    """The real worker, fitting a week of rows for each, as it does once a day."""
    worker, detector, began_at = ProcessWorker(), DefaultDetector(60), time.monotonic()
    for seed in range(subjects):
        rows = np.random.default_rng(seed).lognormal(size=(10080, ROW[1]))
        await worker.compute(detector.fit, detector.training_input(rows, np.zeros(ROW[1])))
    peak = peak_mb(psutil.Process(worker._process.pid))
    await worker.close()
    return {"worker_peak_mb": peak, "worker_life_s": round(time.monotonic() - began_at, 1)}


def is_watching(cluster):
    return not any("learning" in row["detector"] for row in cluster.ask("top") if row["node"] == "h1")


def counters(agent):
    """Seconds of CPU, bytes written, and bytes on the wire in both directions with their headers."""
    links = (line.split() for line in Path(f"/proc/{agent.pid}/net/dev").read_text().splitlines())
    link = next(words for words in links if words[0] == "eth0:")
    return np.array(
        [sum(agent.cpu_times()[:4]), agent.io_counters().write_bytes, int(link[1]) + int(link[9])]
    )


def engine_s(host):
    return sum(psutil.Process(host._engine.pid).cpu_times()[:2])


def idling(cluster, timing, duration_s):
    restart(cluster, "--timing", timing)
    time.sleep(WARM_UP_S)
    agent = psutil.Process(cluster.agents["h1"].pid)
    before, engine_before = counters(agent), engine_s(cluster.hosts[0])
    time.sleep(duration_s)
    cpu_s, written, sent = (counters(agent) - before) / duration_s
    figures = {
        "percent_of_core": round(100 * cpu_s, 2),
        "engine_percent": round(100 * (engine_s(cluster.hosts[0]) - engine_before) / duration_s, 2),
        "written_mb_per_day": written * DAY_S / 1e6,
        "traffic_kb_per_s": round(sent / 1000, 3),
        "resident_mb": round(agent.memory_info().rss / 1e6, 1),
    }
    assert is_watching(cluster)
    return figures


def writing(path, subjects):
    rng, detector = np.random.default_rng(0), DefaultDetector(60)
    model = detector.fit(detector.training_input(rng.normal(size=(10080, ROW[1])), np.zeros(ROW[1])))
    names = [f"stack/service/{replica}@0123456789abcdef" for replica in range(subjects)]
    with closing(Archive(path, Monitoring().samples_bytes)) as archive:
        for _ in range(8):
            before = psutil.Process().io_counters().write_bytes
            for _ in range(96):
                archive.append(archive.tick + 15, {name: rng.random((15, *ROW)) for name in names})
            for name in names:
                archive.keep_model(name, archive.tick, model)
    written = psutil.Process().io_counters().write_bytes - before
    return written / 1e6, round(path.stat().st_size / 1e6)


def measure(containers, duration_s):
    with fleet(3, "--taint-at", "100", "--cpus", "16") as cluster:
        host, placement = cluster.hosts[0], ", placement: {constraints: [node.hostname == h1]}}"
        cluster.deploy("many", replicated(containers).replace("}\n", f"{placement}\n"), "--wait")
        learn(cluster)
        figures = sampling(host)
        for timing in ("lan", "wan"):
            figures[timing] = idling(cluster, timing, duration_s)
        for each in cluster.hosts:
            cluster.kill_agent(each)
        before = engine_s(host)
        time.sleep(duration_s / 10)
        figures["engine_percent_with_no_agent"] = round(1000 * (engine_s(host) - before) / duration_s, 2)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--containers", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--seconds", type=int, default=300, help="the disk is measured once in 300")
    options = parser.parse_args()
    if reason := hosts.missing():
        sys.exit(reason)
    with ThreadPoolExecutor() as pool:  # They mostly wait, so they can share the machine.
        found = list(pool.map(lambda count: measure(count, options.seconds), options.containers))
    for containers, figures in zip(options.containers, found, strict=True):
        figures |= asyncio.run(refitting(containers + 1))
        with tempfile.TemporaryDirectory(dir=".") as folder:
            samples_mb, figures["samples_mb_after_8_days"] = writing(Path(folder, "samples"), containers + 1)
        for timing in ("lan", "wan"):
            figures[timing]["written_mb_per_day"] = round(
                figures[timing]["written_mb_per_day"] + samples_mb, 1
            )
    print(json.dumps({"simulated": False, **dict(zip(options.containers, found, strict=True))}))


if __name__ == "__main__":
    main()
