"""One owner's networks, each of which exists while a container of the owner needs it."""

import contextlib
import hashlib
import threading
from collections.abc import Iterator, Mapping, Sequence

from fogorch.errors import EngineError
from fogorch.spec.stack import Attachment, Network
from node_agent.docker.client import Client, RefusedError
from node_agent.docker.containers import MESH_NETWORK, NETWORKS, OWNER
from node_agent.docker.mesh import mesh_request, needs_mesh
from node_agent.docker.options import Json, endpoint_request, network_request, ranked_networks
from node_agent.runtime.interface import Launch

_BUILT_IN = ("bridge", "host", "none")
_PODMANS_OPTIONS = {"com.docker.network.driver.mtu": "mtu"}


class Networks:
    """Its methods block, and may be called from many threads.

    The engine is no help against races: it makes two networks of one name if asked twice, and removes a
    network whose containers are all stopped or not yet started. Podman removes one even if they run.
    """

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._lock = threading.Lock()
        self._held: list[str] = []
        self._mesh = MESH_NETWORK + hashlib.sha256(owner.encode()).hexdigest()[:8]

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
                name: self._provide(api, name, network)
                for name, (_, network) in self._attachments(launch).items()
            }
            self._held += ids
        try:
            yield ids
        finally:
            with self._lock:
                for name in ids:
                    self._held.remove(name)

    def join_mesh(self, api: Client, details: Json, hosts: Mapping[str, str]) -> None:
        """Puts the container on the mesh network, if it has no other way to these addresses."""
        joined = details["NetworkSettings"]["Networks"] or {}
        names = filter(None, details["Config"]["Labels"].get(NETWORKS, "").split(","))
        request = {"Container": details["Id"]}
        with self._lock:
            if hosts and needs_mesh([api.get(f"networks/{name}") for name in names], api.features):
                found = _find(api, self._mesh)
                address = min(hosts.values())
                id_ = found["Id"] if found else self._create(api, self._mesh, mesh_request(address))
                if not _is_joined(details, self._mesh, id_):
                    api.post(f"networks/{id_}/connect", request)
            elif self._mesh in joined and not details["State"]["Running"]:
                api.post(f"networks/{self._mesh}/disconnect", request | {"Force": True})

    def remove_unused(self, api: Client) -> None:
        """Looks at all of the owner's networks, and so also clears up after an agent that died half-way."""
        with self._lock:
            networks = api.get("networks", filters={"label": [f"{OWNER}={self._owner}"]})
            users = api.containers() if networks else ()
            needed = {*self._held, *(name for entry in users for name in _networks_of(entry))}
            for network in networks:
                if network["Name"] not in needed:
                    with contextlib.suppress(RefusedError):  # Somebody has just joined it.
                        api.delete(f"networks/{network['Id']}")

    def _attachments(self, launch: Launch) -> dict[str, tuple[Attachment, Network]]:
        described = {network.key: network for network in launch.networks}
        pairs = ((a, described.get(a.network) or Network(a.network)) for a in ranked_networks(launch.service))
        return {self._engine_name(launch.scope, network): (a, network) for a, network in pairs}

    def _engine_name(self, scope: str, network: Network) -> str:
        """Returns a name that differs for each owner and for each set of options.

        So agents and Compose projects can share an engine, and a change of options makes a new network, since
        those of a network cannot be changed.
        """
        if network.name or network.external:
            return network.name or network.key
        essence = self._owner + "".join(map("=".join, sorted(network.options.items())))
        key = "" if network.key == "default" else f"_{network.key}"
        return f"{scope}{key}-{hashlib.sha256(essence.encode()).hexdigest()[:8]}"

    def _provide(self, api: Client, name: str, network: Network) -> str:
        """Returns the network's id. A named one that exists with other settings is remade or refused."""
        found = _find(api, name)
        if found and (network.external or not network.name or name in _BUILT_IN):
            return str(found["Id"])
        if network.external:
            raise EngineError(
                f"the external network {name} is missing; run `docker network create {name}` here"
            )
        request = network_request(network)
        if found:
            if not (setting := _difference(found, request)):
                return str(found["Id"])
            clash = f"the network {name} exists with another value of `{setting}`"
            if (found["Labels"] or {}).get(OWNER) != self._owner:
                raise EngineError(f"{clash}; remove it, choose another name, or declare it external")
            # Our own stopped containers join the new one at their next start.
            users = (entry for entry in api.containers() if name in _networks_of(entry))
            if name in self._held or not all(map(self._is_own_and_stopped, users)):
                raise EngineError(
                    f"{clash}, and is in use; choose another name, or first stop all that use it"
                )
            api.delete(f"networks/{found['Id']}")
        return self._create(api, name, request)

    def _is_own_and_stopped(self, entry: Json) -> bool:
        return entry["State"] in ("created", "exited") and (entry["Labels"] or {}).get(OWNER) == self._owner

    def _create(self, api: Client, name: str, request: Json) -> str:
        labels = request.get("Labels", {}) | {OWNER: self._owner}
        try:
            made = api.post(
                "networks/create", request | {"Name": name, "CheckDuplicate": True, "Labels": labels}
            )
        except RefusedError as error:
            if "address pool" not in str(error):
                raise EngineError(f"cannot make the network {name}: {error}") from error
            raise EngineError("Docker has no subnet left; give it smaller default-address-pools") from error
        return str(made["Id"])


def unjoined(details: Json, endpoints: Mapping[str, Json], ids: Mapping[str, str]) -> list[str]:
    """Returns the networks that the container should be on, and is not.

    An engine before 25 makes a container with only one network. And `docker network prune` takes those of a
    stopped container, without which it can never start.
    """
    names = details["Config"]["Labels"][NETWORKS].split(",")
    return [name for name in names if name in endpoints and not _is_joined(details, name, ids[name])]


def _is_joined(details: Json, name: str, network_id: str) -> bool:
    """Before the first start Docker gives no id, and Podman may give the name."""
    joined = details["NetworkSettings"]["Networks"] or {}
    return name in joined and joined[name]["NetworkID"] in ("", name, network_id)


def _difference(found: Json, request: Json) -> str | None:
    """The first key of the file that the network does not meet. Engines add options and pools themselves."""
    ipam = request.get("IPAM", {})
    pools = found["IPAM"]["Config"] or ()
    options = {name: _PODMANS_OPTIONS.get(name, name) for name in request.get("Options", ())}
    is_met = {
        "internal": found["Internal"] == request.get("Internal", False),
        "driver": found["Driver"].removesuffix(":latest") == request["Driver"].removesuffix(":latest"),
        "enable_ipv6": found["EnableIPv6"] == request.get("EnableIPv6", found["EnableIPv6"]),
        "driver_opts": all(
            request["Options"][name] in map((found["Options"] or {}).get, (name, other))
            for name, other in options.items()
        ),
        "ipam": all(any(pool.items() <= own.items() for own in pools) for pool in ipam.get("Config", ())),
    }
    return next((key for key in is_met if not is_met[key]), None)


def _find(api: Client, name: str) -> Json | None:
    alike = api.get("networks", filters={"name": [name]})
    return next((found for found in alike if found["Name"] == name), None)


def _networks_of(entry: Json) -> set[str]:
    """Returns the networks that a listed container is on, or is about to join."""
    joined = (entry["NetworkSettings"] or {}).get("Networks") or ()
    return {*joined, *(entry["Labels"] or {}).get(NETWORKS, "").split(",")}
