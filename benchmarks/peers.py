"""Measured on three real Docker engines: fogorch beside Docker Swarm and Nomad, with bare Docker as the
floor.

The contenders take turns in a new order in each round. Times run from just before the request until the
engines' own events say that the last container has started.
"""

import argparse
import json
import os
import shutil
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random

from benchmarks._contenders import LABEL, BareDocker, Fogorch, Nomad, Swarm
from benchmarks._figures import spread
from tests.support import hosts
from tests.support.fleet import eventually, fleet

STEADY = 6
REST_S = 2


class Starts:
    """When containers have started, by their label."""

    def __init__(self, site: hosts.Lan) -> None:
        self.times: dict[str, list[tuple[float, str]]] = defaultdict(list)
        self._site = site
        for host in site.hosts:
            events = host.docker.events(decode=True, filters={"event": "start", "label": LABEL})
            threading.Thread(target=self._listen, args=[events, host.name], daemon=True).start()

    def nth(self, name: str, count: int, since: float = 0, but_on: str = "") -> float:
        def found() -> list[float]:
            return sorted(at for at, host in self.times[name] if at >= since and host != but_on)

        eventually(lambda: len(found()) >= count, f"{count} starts of {name}", 0.05)
        return found()[count - 1]

    def running(self, name: str, among=None) -> int:
        found = (
            host.docker.api.containers(filters={"label": f"{LABEL}={name}"})
            for host in among or self._site.hosts
        )
        return sum(map(len, found))

    def await_running(self, name: str, count: int) -> None:
        eventually(lambda: self.running(name) == count, f"{count} of {name}", 0.5)

    def _listen(self, events, host: str) -> None:
        with suppress(Exception):  # The engine goes first.
            for event in events:
                self.times[event["Actor"]["Attributes"][LABEL]].append((event["timeNano"] / 1e9, host))


def starting(contenders: dict, starts: Starts, count: int, rounds: int, rng: Random) -> dict:
    """The first round warms each contender up, and does not count."""
    took = defaultdict(list)
    for number in range(rounds + 1):
        for who in rng.sample(list(contenders), len(contenders)):
            name, asked_at = f"{who.replace('_', '-')}-{count}-{number}", time.time()
            contenders[who].start(name, count)
            took[who].append(starts.nth(name, count) - asked_at)
            time.sleep(REST_S / 4)
            contenders[who].remove(name)
            starts.await_running(name, 0)
            time.sleep(REST_S * (1 + count / 15))
        print(count, {who: round(times[-1], 2) for who, times in took.items()}, flush=True)
    return {who: spread(took[who][1:]) for who in contenders}


def steady(peers: dict, starts: Starts, tag: str) -> dict[str, str]:
    names = {who: f"{who}-{tag}" for who in peers}
    for who, name in names.items():
        peers[who].start(name, STEADY)
        starts.await_running(name, STEADY)
    time.sleep(12)  # Nomad counts a deployment as healthy after ten.
    return names


def clear(peers: dict, starts: Starts, names: dict[str, str], cluster) -> None:
    cluster.await_everyone()
    eventually(lambda: peers["swarm"].is_whole() and peers["nomad"].is_whole(), "the peers' nodes", 1)
    for who, name in names.items():
        peers[who].remove(name)
    for name in names.values():
        starts.await_running(name, 0)


def cutting(peers: dict, starts: Starts, cluster, tag: str, rounds: int) -> dict:
    """All three lose the same host at the same moment. It is never the peers' manager.

    That host cannot tell who has failed, so what it starts while it is alone is counted apart.
    """
    took, alone, needless = defaultdict(list), Counter(), Counter()
    for number in range(rounds):
        names, host = steady(peers, starts, f"{tag}-{number}"), cluster.hosts[1 + number % 2]
        lost, cut_at = {who: starts.running(name, [host]) for who, name in names.items()}, time.time()
        assert all(lost.values()), lost
        host.cut_off()
        for who, name in names.items():
            took[who].append(starts.nth(name, lost[who], cut_at, host.name) - cut_at)
        for who, name in names.items():
            places = [place for at, place in starts.times[name] if at >= cut_at]
            alone[who] += places.count(host.name)
            needless[who] += len(places) - places.count(host.name) - lost[who]
        host.reconnect()
        clear(peers, starts, names, cluster)
        print(tag, {who: round(times[-1], 1) for who, times in took.items()}, flush=True)
    return {
        who: spread(t) | {"needless": needless[who], "started_alone": alone[who]} for who, t in took.items()
    }


def losing(peers: dict, starts: Starts, cluster, tag: str, duration_s: float) -> dict:
    """Each host drops 15% of what comes in. No host fails, so each further start is a needless move."""
    names = steady(peers, starts, tag)
    before = {who: len(starts.times[name]) for who, name in names.items()}
    with ExitStack() as loss:
        for host in cluster.hosts:
            loss.enter_context(host.dropping("-m", "statistic", "--mode", "random", "--probability", "0.15"))
        time.sleep(duration_s)
    moves = {who: len(starts.times[name]) - before[who] for who, name in names.items()}
    clear(peers, starts, names, cluster)
    print(tag, moves, flush=True)
    return moves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ones", type=int, default=15, help="rounds with 1 container")
    parser.add_argument("--thirties", type=int, default=5, help="rounds with 30")
    parser.add_argument(
        "--cuts", type=int, default=3, help="rounds with a host cut off, for each set of timers"
    )
    parser.add_argument("--loss-seconds", type=float, default=180, help="for each set of timers")
    parser.add_argument("--nomad", default=shutil.which("nomad", path=Path(sys.prefix, "nomad/bin")))
    options, rng = parser.parse_args(), Random(0)
    if reason := hosts.missing() or (not options.nomad and "Nomad is missing; run `make nomad`"):
        sys.exit(reason)
    os.environ["DOCKER_SERVICE_PREFER_OFFLINE_IMAGE"] = "1"  # Or Swarm would try a pull for each task.
    figures: dict = {"simulated": False}
    with fleet(3, "--taint-at", "100") as cluster, cluster.site.entered():
        site, starts = cluster.site, Starts(cluster.site)
        peers = {"fogorch": Fogorch(cluster), "swarm": Swarm(site), "nomad": Nomad(site, options.nomad)}
        eventually(lambda: peers["swarm"].is_whole() and peers["nomad"].is_whole(), "the peers' nodes", 1)
        contenders = {
            "floor": BareDocker(site),
            **peers,
            "fogorch_own_network": Fogorch(cluster, own_network=True),
        }
        for count, rounds in ((1, options.ones), (30, options.thirties)):
            if rounds:
                figures[f"start_{count}_s"] = starting(contenders, starts, count, rounds, rng)
        names = steady(peers, starts, "rest")
        agents = {who: peers[who].process(site.hosts[1]) for who in ("fogorch", "nomad")}
        figures["resident_mb"] = {who: round(agent.memory_info().rss / 1e6) for who, agent in agents.items()}
        clear(peers, starts, names, cluster)
        for timers in ("default", "short"):
            if timers == "short" and (options.cuts or options.loss_seconds):
                peers["swarm"].shorten_timers()
                peers["nomad"].shorten_timers()
            if options.cuts:
                figures[f"cut_off_{timers}_s"] = cutting(
                    peers, starts, cluster, f"cut-{timers}", options.cuts
                )
            if options.loss_seconds:
                moves = losing(peers, starts, cluster, f"loss-{timers}", options.loss_seconds)
                figures[f"needless_moves_{timers}"] = moves
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
