"""What the chaos benchmark takes for a violation. It asks the engines, and never an agent."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import docker.errors

from benchmarks.chaos_users import LABEL, UserRequest
from node_agent.docker.containers import OWNER, REPLICA, REVISION, SERVICE, STACK
from tests.support.hosts import IMAGE, Host


class Found(NamedTuple):
    """A container that a user's request has made."""

    host: str
    stack: str
    service: str
    replica: int
    serial: int
    state: str = "running"


def found_on(host: Host) -> Iterator[Found]:
    for entry in host.docker.api.containers(all=True, filters={"label": LABEL}):
        labels = entry["Labels"]
        numbers = int(labels[REPLICA]), int(labels[LABEL])
        yield Found(host.name, labels[STACK], labels[SERVICE], *numbers, entry["State"])


def judge(
    requests: Sequence[UserRequest], found: Sequence[Found], hosts: Sequence[str]
) -> tuple[list[str], ...]:
    """The acknowledged requests that are lost, and the stacks that are not exactly as asked.

    A stack must be as its last acknowledged request says, or as a later one whose answer never came.
    """
    lost = [f"{request} lacked copies" for request in requests if request.disks < request.copies]
    differences = []
    for stack in sorted({each.stack for each in (*requests, *found)}):
        asked = [UserRequest(stack, 0, {}), *(request for request in requests if request.stack == stack)]
        last = max((request.serial for request in asked if request.copies), default=0)
        allowed = [request for request in asked if request.serial >= last]
        own = [each for each in found if each.stack == stack]
        if not any(_is_as_asked(request, own, hosts) for request in allowed):
            differences.append(f"{stack} has {own}, after {allowed}")
            shows = any(each.serial >= last for each in own)
            if last and not shows:
                lost.append(f"{allowed[0]} shows on no engine")
    return lost, differences


def _is_as_asked(request: UserRequest, found: Sequence[Found], hosts: Sequence[str]) -> bool:
    wanted = Counter(
        (service, place, request.serial, "running")
        for service, replicas in request.replicas.items()
        for place in (hosts if service == "probe" else range(replicas))
    )
    return wanted == Counter(
        (c.service, c.host if c.service == "probe" else c.replica, c.serial, c.state) for c in found
    )


class ForeignResources:
    """One host's foreign containers, volume and network, which look as much like a stack's as they can."""

    def __init__(self, host: Host, cluster: str, stack: str) -> None:
        self.touched: dict[str, str] = {}
        self._host = host
        name, api = f"{stack}.web.0.{host.name}", host.docker.api
        alike = {STACK: stack, SERVICE: "web", REPLICA: "0", REVISION: "0" * 16}
        of_another_cluster = alike | {OWNER: f"{cluster[::-1]}/{host.name}"}
        running = {
            f"{stack}-web-1": {"com.docker.compose.project": stack, "com.docker.compose.service": "web"},
            f"{name}.ownerless": alike,
            f"{name}0": alike | {OWNER: f"{cluster}/{host.name}0"},
            f"{name}.other": of_another_cluster,
        }
        make = host.docker.containers.create
        options = {"command": ["sleep", "100000"], "network_mode": "none", "stop_signal": "SIGKILL"}
        self._running = [
            make(IMAGE, name=name, labels=labels, **options).id for name, labels in running.items()
        ]
        self._stopped = make(IMAGE, name=f"{name}.old", labels=of_another_cluster, **options).id
        self._volume = api.create_volume(f"{stack}_data2", labels=of_another_cluster)["Name"]
        self._make_network = partial(api.create_network, f"{name}.net", labels=of_another_cluster)
        self._network = self._make_network()["Id"]
        self._before: dict[str, object] = {}
        self.restart()

    def __len__(self) -> int:
        return len(self._before)

    def restart(self) -> None:
        """For when the engine has started, which stops them all. Only their time of start may differ."""
        for container in self._running:
            with suppress(docker.errors.NotFound):
                self._host.docker.api.start(container)
        now = self._look()
        self._before = now | {key: seen for key, seen in self._before.items() if key not in self._running}

    def remake_network(self) -> None:
        """For when the engine's own repair has taken it."""
        del self._before[self._network]
        self._network = self._make_network()["Id"]

    def check(self) -> None:
        now = self._look()
        for key, seen in self._before.items():
            if now[key] != seen or seen is None:
                self.touched.setdefault(key, f"{key[:12]} on {self._host.name} was {seen}, and is {now[key]}")

    def _look(self) -> dict[str, object]:
        api = self._host.docker.api

        def container(key: str) -> object:
            found = api.inspect_container(key)
            state, networks = found["State"], sorted(found["NetworkSettings"]["Networks"])
            # An engine that restarts turns some nulls into empty lists.
            settings = {name: value for name, value in found["HostConfig"].items() if value}
            return found["Name"], settings, networks, state["Status"], state["StartedAt"]

        looks = dict.fromkeys([*self._running, self._stopped], container) | {
            self._volume: lambda key: api.inspect_volume(key)["Labels"],
            self._network: lambda key: api.inspect_network(key)["Name"],
        }
        seen: dict[str, object] = {}
        for key, look in looks.items():
            try:
                seen[key] = look(key)
            except docker.errors.NotFound:
                seen[key] = None
        return seen
