"""Measured on real Docker engines: from a host's fault until all of its work runs elsewhere.

Each host in turn is cut off, and later loses power. The floor, from the same run, is the time that the other
engines take to start as many containers when asked directly, with nothing to detect or decide.
"""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

from tests.support import hosts
from tests.support.fleet import Fleet, containers_of, fleet, replicated


def floor_s(others: list[hosts.Host], count: int) -> float:
    networks = {host.name: host.docker.networks.create("floor") for host in others}

    def start(host: hosts.Host):
        return host.docker.containers.run(hosts.IMAGE, ["sleep", "600"], detach=True, network="floor")

    with ThreadPoolExecutor(count) as pool:
        started_at = time.monotonic()
        containers = list(pool.map(start, islice(cycle(others), count)))
        took_s = time.monotonic() - started_at
        list(pool.map(lambda container: container.remove(force=True), containers))
    for network in networks.values():
        network.remove()
    return took_s


def trial(cluster: Fleet, host: hosts.Host, fault: str, replicas: int) -> dict:
    stack, others = f"{fault}-{host.name}", [other for other in cluster.hosts if other is not host]
    cluster.deploy(stack, replicated(replicas), "--wait")
    lost = len(containers_of(host, stack))
    floor = floor_s(others, lost)

    faulted_at = time.monotonic()
    host.cut_off() if fault == "cut" else host.power_off()
    cluster.await_exactly(stack, replicas, among=others)
    replaced_s = time.monotonic() - faulted_at

    returned_at = time.monotonic()
    if fault == "cut":
        host.reconnect()
    else:
        host.power_on()
        cluster.start_agent(host)
    cluster.await_everyone()
    cluster.await_exactly(stack, replicas)
    exact_s = time.monotonic() - returned_at
    cluster.run("rm", stack, "--wait")
    return {"lost": lost, "replaced_s": replaced_s, "floor_s": floor, "exact_s": exact_s}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=3)
    parser.add_argument("--replicas", type=int, default=30)
    options = parser.parse_args()
    if reason := hosts.missing():
        sys.exit(reason)
    trials = []
    with fleet(options.hosts, "--taint-at", "100") as cluster:  # Each host sees the load of all.
        for fault in ("cut", "off"):
            for host in cluster.hosts:
                trials.append(trial(cluster, host, fault, options.replicas))
                print(
                    fault, host.name, {key: round(value, 2) for key, value in trials[-1].items()}, flush=True
                )
    replaced_s = [t["replaced_s"] for t in trials]
    figures = {
        "simulated": False,
        "hosts": options.hosts,
        "replicas": options.replicas,
        "trials": len(trials),
        "median_replaced_s": round(statistics.median(replaced_s), 2),
        "longest_replaced_s": round(max(replaced_s), 2),
        "median_floor_s": round(statistics.median(t["floor_s"] for t in trials), 2),
        "median_ratio_to_floor": round(statistics.median(t["replaced_s"] / t["floor_s"] for t in trials), 2),
        "longest_until_exact_again_s": round(max(t["exact_s"] for t in trials), 2),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
