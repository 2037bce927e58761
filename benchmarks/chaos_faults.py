"""The faults of the chaos benchmark, in four lanes that run side by side."""

import contextlib
import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from random import Random
from subprocess import TimeoutExpired

import docker.errors

from benchmarks.blobs import slow_down
from benchmarks.chaos_checks import ForeignResources
from tests.support import hosts
from tests.support.fleet import Fleet, holding

PATIENCE_S = 420
MEMORY_MIB = 512
"""For all the containers of one host."""
_LASTS_S, _CALM_S, _AWAY_S, _FLAP_S = (2, 25), (1, 10), 90, (1, 4)

Fault = Callable[[Random], contextlib.AbstractContextManager[object]]


class Faults:
    """Each fault lasts as long as its context, and yields whom it hit."""

    def __init__(self, cluster: Fleet, foreign: dict[str, ForeignResources], images: Sequence[str]) -> None:
        self.counts: Counter[str] = Counter()
        self.exits: list[str] = []
        """Of agents that ended by themselves."""
        self.repairs = 0
        """How often an engine started only without its stored networks."""
        self.restores = 0
        """How many went through."""
        self._cluster = cluster
        self._foreign = foreign
        self._images = images

    def inject(self, seconds: float, seed: int) -> None:
        lanes: list[list[Fault]] = [
            [self.killed_agent],
            [
                self.killed_engine,
                self.frozen_engine,
                self.full_disk,
                self.all_disks_full,
                self.memory_pressure,
                self.failed_pulls,
            ],
            [
                self.partition,
                self.one_way_packets,
                self.one_way_calls,
                self.packet_loss,
                self.slow_link,
                self.flapping_link,
                self.long_absence,
            ],
            [self.restore],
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
            host.start_engine(PATIENCE_S)  # It first clears up after each container that was left running.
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
            host.start_engine(PATIENCE_S)
            self._foreign[host.name].remake_network()
        self._foreign[host.name].restart()

    @contextlib.contextmanager
    def full_disk(self, rng: Random) -> Iterator[object]:
        host = rng.choice(self._cluster.hosts)
        with host.full_disk():
            yield host.name

    @contextlib.contextmanager
    def all_disks_full(self, rng: Random) -> Iterator[object]:
        with contextlib.ExitStack() as disks:
            for host in self._cluster.hosts:
                disks.enter_context(host.full_disk())
            yield "all"

    @contextlib.contextmanager
    def frozen_engine(self, rng: Random) -> Iterator[object]:
        host = rng.choice(self._cluster.hosts)
        with host.frozen_engine():
            yield host.name

    @contextlib.contextmanager
    def memory_pressure(self, rng: Random) -> Iterator[object]:
        host, command = rng.choice(self._cluster.hosts), holding(MEMORY_MIB - 48)["command"]
        hog = host.docker.containers.run(hosts.IMAGE, command, network_mode="none", detach=True)
        yield host.name
        hog.remove(force=True)

    @contextlib.contextmanager
    def failed_pulls(self, rng: Random) -> Iterator[object]:
        """Two hosts lose the images that they do not use, and the registry."""
        address, port = self._images[0].split("/")[0].split(":")
        replies = "--source", address, "--protocol", "tcp", "--source-port", port
        with contextlib.ExitStack() as rules:
            for host in (hit := rng.sample(self._cluster.hosts, 2)):
                rules.enter_context(host.dropping(*replies))
                for image in self._images:
                    with contextlib.suppress(docker.errors.APIError):
                        host.docker.images.remove(image)
            yield [host.name for host in hit]

    @contextlib.contextmanager
    def restore(self, rng: Random) -> Iterator[object]:
        """The backup is out of date by then. Either command may fail, as the other faults go on."""
        file = self._cluster.site.home / f"{rng.getrandbits(32)}.backup"
        with contextlib.suppress(TimeoutExpired):
            self._cluster.run("backup", file, check=False)
        time.sleep(_AWAY_S)
        yield file.name
        with contextlib.suppress(TimeoutExpired):
            done = self._cluster.run("restore", file, check=False)
            self.restores += not done.returncode
            print(done.stderr, end="", flush=True)

    @contextlib.contextmanager
    def slow_link(self, rng: Random) -> Iterator[object]:
        host = rng.choice(self._cluster.hosts)
        slow_down(self._cluster, host)
        yield host.name
        self._cluster.site.run(["tc", "qdisc", "delete", "dev", host.name, "root"], check=True)
        host.run(["tc", "qdisc", "delete", "dev", "eth0", "root"], check=True)

    @contextlib.contextmanager
    def flapping_link(self, rng: Random) -> Iterator[object]:
        host, period_s, is_over = rng.choice(self._cluster.hosts), rng.uniform(*_FLAP_S), threading.Event()

        def flap() -> None:
            while not is_over.wait(period_s):
                host.cut_off()
                is_over.wait(period_s)
                host.reconnect()

        with ThreadPoolExecutor(1) as pool:
            flapping = pool.submit(flap)
            try:
                yield host.name
            finally:
                is_over.set()
                flapping.result()

    @contextlib.contextmanager
    def long_absence(self, rng: Random) -> Iterator[object]:
        host = rng.choice(self._cluster.hosts)
        host.cut_off()
        time.sleep(_AWAY_S)
        yield host.name
        host.reconnect()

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
