"""fogorch, Docker Swarm, Nomad and bare Docker on the same engines, each asked through its own API.

All run the same image and command on Docker's default bridge, with the label `bench` to tell them by.
"""

import contextlib
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

import docker
import psutil
import requests
from docker.types import RestartPolicy, ServiceMode

from fogorch.client import Client
from tests.support import hosts
from tests.support.fleet import Fleet, eventually

LABEL = "bench"
COMMAND = ["sh", "-c", "trap 'exit 0' TERM; sleep 100000 & wait"]


class BareDocker:
    """One create and one start for each container, all at once."""

    def __init__(self, site: hosts.Lan) -> None:
        self._apis = [docker.APIClient(host.docker_host, max_pool_size=64) for host in site.hosts]
        self._turns = cycle(self._apis)

    def start(self, name: str, count: int) -> None:
        def run(api: docker.APIClient) -> None:
            api.start(api.create_container(hosts.IMAGE, COMMAND, labels={LABEL: name}))

        with ThreadPoolExecutor(count) as pool:
            list(pool.map(run, islice(self._turns, count)))

    def remove(self, name: str) -> None:
        found = [(api, c) for api in self._apis for c in api.containers(filters={"label": f"{LABEL}={name}"})]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda pair: pair[0].remove_container(pair[1], force=True), found))


class Fogorch:
    """With `own_network` each stack gets one, as Compose files do by default."""

    def __init__(self, fleet: Fleet, *, own_network: bool = False) -> None:
        self._fleet = fleet
        self._client = Client.connect(fleet.config, via=f"{fleet.hosts[0].ip}:7400")
        self._network = {} if own_network else {"network_mode": "bridge"}

    def start(self, name: str, count: int) -> None:
        service = {"image": hosts.IMAGE, "command": COMMAND, "labels": {LABEL: name}, **self._network}
        file = self._fleet.site.home / "bench.yaml"
        file.write_text(
            json.dumps({"name": name, "services": {"app": service | {"deploy": {"replicas": count}}}})
        )
        self._client.deploy(file, pin=False)  # Neither peer asks a registry here.

    def remove(self, name: str) -> None:
        self._client.remove(name)

    def process(self, host: hosts.Host) -> psutil.Process:
        return psutil.Process(self._fleet.agents[host.name].pid)


class Swarm:
    """The first host is the one manager."""

    def __init__(self, site: hosts.Lan) -> None:
        first, *others = site.hosts
        self._manager = first.docker
        self._manager.swarm.init(advertise_addr=first.ip)
        token = self._manager.swarm.attrs["JoinTokens"]["Worker"]
        for host in others:
            host.docker.swarm.join([f"{first.ip}:2377"], token, advertise_addr=host.ip)
        self._size = len(site.hosts)
        self._haste = {}

    def is_whole(self) -> bool:
        states = [node.attrs["Status"]["State"] for node in self._manager.nodes.list()]
        return states == ["ready"] * self._size

    def start(self, name: str, count: int) -> None:
        mode = ServiceMode("replicated", count)
        self._manager.services.create(
            hosts.IMAGE, COMMAND, name=name, mode=mode, container_labels={LABEL: name}, **self._haste
        )

    def remove(self, name: str) -> None:
        self._manager.services.get(name).remove()

    def shorten_timers(self) -> None:
        self._manager.swarm.reload()
        self._manager.swarm.update(dispatcher_heartbeat_period=10**9)
        self._haste = {"restart_policy": RestartPolicy("any", delay=1)}  # By default it waits 5 s.


class Nomad:
    """The first host is the one server, and a client too."""

    def __init__(self, site: hosts.Lan, program: str) -> None:
        self._site, self._program = site, program
        self._url = f"http://{site.hosts[0].ip}:4646/v1"
        self._http = requests.Session()
        self._http.trust_env = False
        self._agents = {host.name: self._launch(host, {}) for host in site.hosts}

    def is_whole(self) -> bool:
        with contextlib.suppress(requests.RequestException, ValueError):
            nodes = self._http.get(f"{self._url}/nodes", timeout=5).json()
            ready = [
                n for n in nodes if n["Status"] == "ready" and n["Drivers"].get("docker", {}).get("Healthy")
            ]
            return len(ready) == len(self._site.hosts)
        return False

    def start(self, name: str, count: int) -> None:
        config = {"image": hosts.IMAGE, "command": COMMAND[0], "args": COMMAND[1:], "labels": [{LABEL: name}]}
        task = {"Name": "app", "Driver": "docker", "Config": config, "Resources": {"CPU": 20, "MemoryMB": 16}}
        group = {"Name": "app", "Count": count, "Tasks": [task], "EphemeralDisk": {"SizeMB": 110}}
        spread = [{"Attribute": "${node.unique.id}", "Weight": 100}]  # Or it would pack them onto one host.
        job = {"ID": name, "Datacenters": ["*"], "TaskGroups": [group], "Spreads": spread}
        self._http.post(f"{self._url}/jobs", json={"Job": job}, timeout=30).raise_for_status()

    def remove(self, name: str) -> None:
        self._http.delete(f"{self._url}/job/{name}", params={"purge": "true"}, timeout=30).raise_for_status()

    def process(self, host: hosts.Host) -> psutil.Process:
        return psutil.Process(self._agents[host.name].pid).children()[0]

    def shorten_timers(self) -> None:
        first = self._site.hosts[0]
        self.process(first).terminate()
        self._agents[first.name].wait()
        timers = {"min_heartbeat_ttl": "1s", "heartbeat_grace": "1s", "failover_heartbeat_ttl": "10s"}
        self._agents[first.name] = self._launch(first, timers)
        eventually(self.is_whole, "Nomad's server", 1)
        time.sleep(25)  # Until each client has been told its new timer.

    def _launch(self, host: hosts.Host, timers: dict[str, str]) -> subprocess.Popen[bytes]:
        first = self._site.hosts[0]
        # Its update check, its look-ups of Consul and its questions to clouds' metadata services are off.
        settings = {
            "data_dir": str(host.home / "nomad"),
            "bind_addr": host.ip,
            "disable_update_check": True,
            "consul": {"auto_advertise": False, "server_auto_join": False, "client_auto_join": False},
            "server": {"enabled": host is first, "bootstrap_expect": 1, **timers},
            "client": {
                "enabled": True,
                "servers": [first.ip],
                "network_interface": "eth0",
                "options": {
                    "fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
                },
            },
            # Its default would delete the image that all share.
            "plugin": {"docker": {"config": {"endpoint": host.docker_host, "gc": {"image": False}}}},
        }
        (host.home / "nomad.json").write_text(json.dumps(settings))
        with (host.home / "nomad.log").open("ab") as log:
            argv = [self._program, "agent", "-config", host.home / "nomad.json"]
            return host.popen(host.confined(argv), stdout=log, stderr=log)
