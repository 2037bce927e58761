"""One owner's bridge networks, each of which exists while a container of the owner needs it."""

import contextlib
import hashlib
import threading
from collections.abc import Iterator

import docker
import docker.errors

from fogorch.core.errors import EngineError
from node_agent.execute.docker.containers import NETWORK, OWNER


class Networks:
    """Its methods block, and may be called from many threads.

    The engine is no help against races: it makes two networks of one name if asked twice, and removes a
    network whose containers are all stopped or not yet started.
    """

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._lock = threading.Lock()
        self._held: list[str] = []

    def engine_name(self, network: str) -> str:
        """Distinct for each owner, so that agents and Compose projects can share an engine."""
        return f"{network}-{hashlib.sha256(self._owner.encode()).hexdigest()[:8]}"

    @contextlib.contextmanager
    def hold(self, api: docker.APIClient, name: str) -> Iterator[str]:
        """Makes the network if need be, gives its id, and keeps it until the block ends."""
        with self._lock:
            network_id = self._find(api).get(name) or self._create(api, name)
            self._held.append(name)
        try:
            yield network_id
        finally:
            with self._lock:
                self._held.remove(name)

    def remove_unused(self, api: docker.APIClient) -> None:
        """Looks at all of them, and so also clears up after an agent that died half-way."""
        with self._lock:
            containers = api.containers(all=True, filters={"label": f"{OWNER}={self._owner}"})
            needed = {*self._held, *(container["Labels"].get(NETWORK) for container in containers)}
            for name, network_id in self._find(api).items():
                if name not in needed:
                    # The engine refuses while somebody else's container is attached.
                    with contextlib.suppress(docker.errors.APIError):
                        api.remove_network(network_id)

    def _find(self, api: docker.APIClient) -> dict[str, str]:
        networks = api.networks(filters={"label": f"{OWNER}={self._owner}"})
        return {network["Name"]: network["Id"] for network in networks}

    def _create(self, api: docker.APIClient, name: str) -> str:
        try:
            return api.create_network(name, "bridge", check_duplicate=True, labels={OWNER: self._owner})["Id"]
        except docker.errors.APIError as error:
            if "address pool" not in str(error.explanation):
                raise
            raise EngineError("Docker has no subnet left; give it smaller default-address-pools") from error
