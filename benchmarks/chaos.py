"""Measured on real Docker engines: users deploy, update and remove stacks while hosts and the network fail.

Three kinds of trouble go on side by side: to agents, to engines and disks, and to the network. Then all
faults stop, and the engines must come to hold exactly what was asked. The seed fixes the requests and the
faults, but not how they interleave.
"""

import argparse
import contextlib
import json
import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

from benchmarks.chaos_checks import ForeignResources, found_on, judge
from benchmarks.chaos_users import UserRequest
from fogorch.security.config import Config
from fogorch.security.signing import Trust
from tests.support import hosts
from tests.support.fleet import Fleet, fleet

_USERS = ("ann", "bob")
_DISK_BYTES = 3 * 2**30
"""Small enough to fill quickly, with room for the first day of 40 services that ask for `disk: 0`."""
_LASTS_S, _CALM_S = (2, 25), (1, 10)
_PATIENCE_S, _STEADY_S = 420, 20
_IS_PRIVATE = "FOGORCH_CHAOS_HAS_OWN_MOUNTS"

Fault = Callable[[Random], contextlib.AbstractContextManager[object]]


class Faults:
    """Each fault lasts as long as its context, and yields whom it hit."""

    def __init__(self, cluster: Fleet, foreign: dict[str, ForeignResources]) -> None:
        self.counts: Counter[str] = Counter()
        self.exits: list[str] = []
        """Of agents that ended by themselves."""
        self.repairs = 0
        """How often an engine started only without its stored networks."""
        self._cluster = cluster
        self._foreign = foreign

    def inject(self, seconds: float, seed: int) -> None:
        lanes: list[list[Fault]] = [
            [self.killed_agent],
            [self.killed_engine, self.full_disk],
            [self.partition, self.one_way_packets, self.one_way_calls, self.packet_loss],
        ]
        ends_at = time.monotonic() + seconds

        def play(lane: list[Fault]) -> None:
            rng = Random(f"{lane[0].__name__} {seed}")
            while True:
                for fault in rng.sample(lane, len(lane)):
                    time.sleep(rng.uniform(*_CALM_S))
                    lasts_s = min(rng.uniform(*_LASTS_S), ends_at - time.monotonic())
                    if lasts_s <= 0:
                        return
                    with fault(rng) as hit:
                        self.counts[fault.__name__] += 1
                        print(time.strftime("%T"), fault.__name__, hit, f"for {lasts_s:.0f} s", flush=True)
                        time.sleep(lasts_s)

        with ThreadPoolExecutor(len(lanes)) as pool:
            list(pool.map(play, lanes))

    def note_exit(self, host: hosts.Host) -> None:
        if (status := self._cluster.agents[host.name].poll()) is not None:
            self.exits.append(f"the agent of {host.name} exited with {status}")

    @contextlib.contextmanager
    def killed_agent(self, rng: Random) -> Iterator[object]:
        host = rng.choice(self._cluster.hosts)
        self.note_exit(host)
        self._cluster.kill_agent(host)
        yield host.name
        self._cluster.start_agent(host)

    @contextlib.contextmanager
    def killed_engine(self, rng: Random) -> Iterator[object]:
        host = rng.choice(self._cluster.hosts)
        self._foreign[host.name].check()
        host.kill_engine()
        yield host.name
        try:
            host.start_engine(_PATIENCE_S)  # It first clears up after each container that was left running.
        except RuntimeError as error:
            if "libnetwork.New" not in str(error):
                raise
            # Docker 20.10 can be killed with a network half stored, and then panics at every start.
            self.repairs += 1
            (host.home / "docker/network/files/local-kv.db").unlink()
            links = host.run(["ip", "-json", "link"], capture_output=True).stdout
            for name in (link["ifname"] for link in json.loads(links) if link["ifname"].startswith("br-")):
                host.run(["ip", "link", "delete", name], check=True)  # Or their subnets would stay taken.
            time.sleep(5)  # For its containerd to end.
            host.start_engine(_PATIENCE_S)
            self._foreign[host.name].remake_network()
        self._foreign[host.name].restart()

    @contextlib.contextmanager
    def full_disk(self, rng: Random) -> Iterator[object]:
        host = rng.choice(self._cluster.hosts)
        with host.full_disk():
            yield host.name

    def partition(self, rng: Random) -> contextlib.AbstractContextManager[object]:
        return self._divided(rng, both_ways=True)

    def one_way_packets(self, rng: Random) -> contextlib.AbstractContextManager[object]:
        return self._divided(rng)

    def one_way_calls(self, rng: Random) -> contextlib.AbstractContextManager[object]:
        """As behind NAT: one side can call the other and get answers, but cannot be called."""
        return self._divided(rng, "--protocol", "tcp", "--destination-port", "7400")

    @contextlib.contextmanager
    def packet_loss(self, rng: Random) -> Iterator[object]:
        with contextlib.ExitStack() as rules:
            for host in self._cluster.hosts:
                rules.enter_context(host.dropping("-m", "statistic", "--mode=random", "--probability=0.2"))
            yield "all"

    @contextlib.contextmanager
    def _divided(self, rng: Random, *match: str, both_ways: bool = False) -> Iterator[object]:
        everyone = rng.sample(self._cluster.hosts, len(self._cluster.hosts))
        size = rng.randrange(1, len(everyone))
        one, other = everyone[:size], everyone[size:]
        with contextlib.ExitStack() as rules:
            for deaf, mute in [(one, other), (other, one)] if both_ways else [(one, other)]:
                for host in deaf:
                    rules.enter_context(host.dropping("--source", ",".join(h.ip for h in mute), *match))
            yield [[host.name for host in side] for side in (one, other)]


@contextlib.contextmanager
def users(cluster: Fleet, seconds: float, seed: int) -> Iterator[list[UserRequest]]:
    """Afterwards the list has their requests."""
    nodes = [f"{host.ip}:7400={host.home / 'agent'}" for host in cluster.hosts]
    requests: list[UserRequest] = []
    processes = {}
    for user in _USERS:
        argv = [sys.executable, "-m", "benchmarks.chaos_users", user, str(seed), str(seconds), *nodes]
        env = cluster.env | {"XDG_STATE_HOME": str(cluster.site.home / user)}
        log_file = cluster.site.home / f"{user}.log"
        with log_file.open("w") as output:
            processes[log_file] = cluster.site.popen(argv, env=env, stdout=output)
    yield requests
    for log_file, process in processes.items():
        if process.wait(_PATIENCE_S):
            raise RuntimeError(f"the user {log_file.stem} failed")
        requests += [UserRequest(**json.loads(line)) for line in log_file.read_text().splitlines()]


def converge(cluster: Fleet, requests: list[UserRequest]) -> tuple[float | None, int, list[str], list[str]]:
    """How long it took to become exact and stay so, the containers, what is lost, and what differs."""
    began_at, exact_since = time.monotonic(), None
    while True:
        found = [each for host in cluster.hosts for each in found_on(host)]
        lost, differences = judge(requests, found, [host.name for host in cluster.hosts])
        now = time.monotonic() - began_at
        exact_since = None if differences else exact_since or now
        if now > (exact_since + _STEADY_S if exact_since else _PATIENCE_S):
            return exact_since and round(exact_since, 1), len(found), lost, differences
        time.sleep(1)


def run(cluster: Fleet, minutes: float, seed: int) -> tuple[dict[str, object], list[str]]:
    """The figures, and the violations."""
    name = Trust(Config.read(cluster.config).credentials.authority).cluster
    foreign = {
        host.name: ForeignResources(host, name, f"{_USERS[0]}-{n}") for n, host in enumerate(cluster.hosts)
    }
    faults = Faults(cluster, foreign)
    with users(cluster, 60 * minutes, seed) as requests:
        faults.inject(60 * minutes, seed)
    converged_s, containers, lost, differences = converge(cluster, requests)
    for host in cluster.hosts:
        foreign[host.name].check()
        faults.note_exit(host)
    touched = [what for each in foreign.values() for what in each.touched.values()]
    bugs = faults.exits + ["an agent logged a traceback"] * cluster.logs().count("Traceback (most recent")
    figures = {
        "simulated": False,
        "hosts": len(cluster.hosts),
        "minutes": minutes,
        "seed": seed,
        "stacks": len({request.stack for request in requests}),
        "acknowledged": sum(request.copies > 0 for request in requests),
        "acknowledged_with_one_copy": sum(request.copies == 1 for request in requests),
        "refused": sum(not request.copies for request in requests),
        "faults": dict(sorted(faults.counts.items())),
        "engines_repaired": faults.repairs,
        "lost": len(lost),
        "foreign": sum(map(len, foreign.values())),
        "foreign_touched": len(touched),
        "agent_failures": len(bugs),
        "containers_at_end": containers,
        "differences_at_end": len(differences),
        "converged_s": converged_s,
    }
    return figures, [*lost, *touched, *bugs, *differences]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--logs", type=Path, help="a folder for the logs of agents, engines and users")
    options = parser.parse_args()
    if reason := hosts.missing():
        sys.exit(reason)
    if _IS_PRIVATE not in os.environ:  # So that the hosts' disks go when this process does.
        os.execvpe("unshare", ["unshare", "--mount", *sys.orig_argv], os.environ | {_IS_PRIVATE: "1"})
    with fleet(5, "--cpus", "4", "--memory", "4G", disk_bytes=_DISK_BYTES) as cluster:
        try:
            figures, violations = run(cluster, options.minutes, options.seed)
        finally:
            home = cluster.site.home
            for log in (*home.glob("*.log"), *home.glob("h?/*.log")) if options.logs else ():
                options.logs.mkdir(parents=True, exist_ok=True)
                shutil.copy(log, options.logs / "-".join(log.relative_to(home).parts))
    print(*violations, json.dumps(figures), sep="\n")
    sys.exit(bool(violations))


if __name__ == "__main__":
    main()
