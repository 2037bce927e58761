"""One owner's networks, each of which exists while a container of the owner needs it."""

import contextlib
import hashlib
import json
import threading
from collections.abc import Iterator, Mapping, Sequence

from fogorch.core.errors import EngineError
from fogorch.core.stack import Attachment, Network
from node_agent.execute.docker.client import (
    Client,
    RefusedError,
)
from node_agent.execute.docker.containers import NETWORKS, OWNER
from node_agent.execute.docker.options import Json, endpoint_request, network_request
from node_agent.execute.runtime import Launch

_BUILT_IN = ("bridge", "host", "none")


class Networks:
    """Its methods block, and may be called from many threads.

    The engine is no help against races: it makes two networks of one name if asked twice, and removes a
    network whose containers are all stopped or not yet started.
    """

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._lock = threading.Lock()
        self._held: list[str] = []

    def endpoints(self, launch: Launch, links: Sequence[str]) -> dict[str, Json]:
        """The launch's settings for each of its networks, by the engine's name, and the main one first."""
        endpoints: dict[str, Json] = {}
        for name, (attachment, _) in self._attachments(launch).items():
            endpoint = endpoint_request(attachment)
            if not endpoints and (mac_address := launch.service.option("mac_address")):
                endpoint.setdefault("MacAddress", mac_address)
            names = {"Aliases": [launch.name, launch.key.service, *attachment.aliases], "Links": links}
            endpoints[name] = endpoint if name in _BUILT_IN else endpoint | names
        return endpoints

    @contextlib.contextmanager
    def hold(self, api: Client, launch: Launch) -> Iterator[dict[str, str]]:
        """Makes the launch's networks if need be, gives their ids, and keeps them until the block ends."""
        with self._lock:
            ids = {
                name: _find(api, name) or self._create(api, name, network)
                for name, (_, network) in self._attachments(launch).items()
            }
            self._held += ids
        try:
            yield ids
        finally:
            with self._lock:
                for name in ids:
                    self._held.remove(name)

    def remove_unused(self, api: Client) -> None:
        """Looks at all of them, and so also clears up after an agent that died half-way."""
        ours = [f"{OWNER}={self._owner}"]
        with self._lock:
            networks = api.get("networks", filters={"label": ours})
            users = api.containers(label=ours) if networks else ()
            lists = (entry["Labels"].get(NETWORKS, "") for entry in users)
            needed = {*self._held, *(name for names in lists for name in names.split(","))}
            for network in networks:
                if network["Name"] not in needed:
                    # The engine refuses while somebody else's container is attached.
                    with contextlib.suppress(RefusedError):
                        api.delete(f"networks/{network['Id']}")

    def _attachments(self, launch: Launch) -> dict[str, tuple[Attachment, Network]]:
        described = {network.key: network for network in launch.networks}
        attachments = () if launch.service.network_mode else launch.service.networks
        ranked = sorted(attachments, key=lambda a: (-json.loads(a.options.get("priority", "0")), a.network))
        pairs = ((a, described.get(a.network) or Network(a.network)) for a in ranked)
        return {self._engine_name(launch.scope, network): (a, network) for a, network in pairs}

    def _engine_name(self, scope: str, network: Network) -> str:
        """Distinct for each owner, so that agents and Compose projects can share an engine, and for each
        set of options, since those of a network cannot be changed.
        """
        if network.name or network.external:
            return network.name or network.key
        essence = self._owner + "".join(map("=".join, sorted(network.options.items())))
        key = "" if network.key == "default" else f"_{network.key}"
        return f"{scope}{key}-{hashlib.sha256(essence.encode()).hexdigest()[:8]}"

    def _create(self, api: Client, name: str, network: Network) -> str:
        if network.external:
            raise EngineError(
                f"the external network {name} is missing; run `docker network create {name}` here"
            )
        request: Json = network_request(network) | {"Name": name, "CheckDuplicate": True}
        request["Labels"] = request.get("Labels", {}) | {OWNER: self._owner}
        try:
            return str(api.post("networks/create", request)["Id"])
        except RefusedError as error:
            if "address pool" not in str(error):
                raise EngineError(f"cannot make the network {network.key}: {error}") from error
            raise EngineError("Docker has no subnet left; give it smaller default-address-pools") from error


def connect(api: Client, details: Json, endpoints: Mapping[str, Json], ids: Mapping[str, str]) -> None:
    """An engine before 25 makes a container with one network. And `docker network prune` takes those of a
    stopped container, without which it can never start.
    """
    joined = details["NetworkSettings"]["Networks"] or {}
    for name in details["Config"]["Labels"][NETWORKS].split(","):
        if name in endpoints and (name not in joined or joined[name]["NetworkID"] not in ("", ids[name])):
            request = {"Container": details["Id"], "EndpointConfig": endpoints[name]}
            api.post(f"networks/{name}/connect", request)


def _find(api: Client, name: str) -> str | None:
    alike = api.get("networks", filters={"name": [name]})
    return next((str(found["Id"]) for found in alike if found["Name"] == name), None)
