"""Makes, starts, stops and removes one owner's containers. All of it blocks, and runs in threads."""

import contextlib
import os
import select
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

from fogorch.errors import EngineError
from fogorch.spec.stack import Mount, MountKind, Service
from node_agent.docker import containers
from node_agent.docker.client import CALL_TIMEOUT_S, Client, MissingError, RefusedError, error_message_in
from node_agent.docker.compatibility import unsupported_by_engine
from node_agent.docker.creation import CreateContext, create_request, image_volumes
from node_agent.docker.features import Features
from node_agent.docker.hold_folder import make_mount_point
from node_agent.docker.hosts import first_hosts, wanted_hosts, write_hosts
from node_agent.docker.logs import capped, is_uncapped
from node_agent.docker.networks import Networks, unjoined
from node_agent.docker.options import Json, check_service
from node_agent.docker.sharing import lenders_of, volume_lenders
from node_agent.docker.survey import describe, is_lookalike
from node_agent.monitor.memory import total_bytes
from node_agent.runtime import watchdog
from node_agent.runtime.bundle_files import BundleFiles
from node_agent.runtime.interface import Container, ContainerKey, Launch
from node_agent.runtime.oom_scores import oom_score_adj
from node_agent.runtime.volatile import Secrets
from node_agent.runtime.watchdogs import WatchdogHandle, can_lower_oom_scores, spawn_script

_PERMIT = "/.fogorch-lease"
_MUST_EXIST = {"create_host_path": "false"}
_BRIEF_RUN = timedelta(seconds=10)
_USER_SERVICES_SCORE = 200
"""What systemd gives a user's services, such as a rootless engine."""


class ContainerOperations:
    def __init__(self, owner: str, folder: Path, bundle_files: BundleFiles) -> None:
        self._owner = owner
        self._folder = folder
        self._bundle_files = bundle_files
        self._networks = Networks(owner)
        self._uncapped_drivers: set[str | None] = set()
        """The log drivers with no size limit here, as services name them. None is the engine's default."""

    def find(self, api: Client, key: ContainerKey) -> Json | None:
        """The inspection of the key's container."""
        labels = [f"{label}={value}" for label, value in containers.labels_of(self._owner, key).items()]
        found = []
        for entry in api.containers(label=labels):
            with contextlib.suppress(MissingError):
                found.append(api.inspect(entry["Id"]))
        return max((each for each in found if not is_lookalike(api, each)), key=_precedence, default=None)

    def image_volumes(self, api: Client, launch: Launch) -> list[str]:
        image = api.inspect_image(launch.service.pinned_image)["Config"] or {}
        return image_volumes(launch.service, image, self._lenders(api, launch))

    def start(self, api: Client, launch: Launch, handle: WatchdogHandle, grace_s: int) -> Container:
        if api.features.is_rootless:
            launch = replace(launch, hosts={})  # They lead nowhere, and would hide the engine's own names.

        def is_running() -> bool:
            return bool((found := self.find(api, launch.key)) and found["State"]["Running"])

        is_guarded, found = handle.guards(is_running), self.find(api, launch.key)
        if found and found["State"]["Running"]:
            if handle.until and not is_guarded:
                _start_fenced(api, found["Id"], handle)
            return describe(api, found)
        try:
            container_id = self._prepare(api, launch, found, handle, grace_s)
        except (EngineError, OSError):
            Secrets(self._folder, launch.key).remove()
            handle.clear()
            self._networks.remove_unused(api)
            raise
        if handle.until:
            _start_fenced(api, container_id, handle)
        else:
            api.post(f"containers/{container_id}/start")
        if found and found["Id"] == container_id and first_hosts(found) != wanted_hosts(launch):
            write_hosts(api.inspect(container_id), launch.hosts)
        return describe(api, api.inspect(container_id))

    def set_hosts(self, api: Client, key: ContainerKey, hosts: Mapping[str, str]) -> None:
        if not api.features.is_rootless and (found := self.find(api, key)) and found["State"]["Running"]:
            try:
                self._networks.join_mesh(api, found, hosts)
            finally:
                write_hosts(found, hosts)

    def stop(self, api: Client, key: ContainerKey, grace_s: int) -> Json | None:
        if found := self.find(api, key):
            own_grace_s = found["Config"].get("StopTimeout")
            grace_s = grace_s if own_grace_s is None else own_grace_s
            with contextlib.suppress(MissingError):
                path = f"containers/{found['Id']}/stop"
                api.ask("POST", path, {"t": grace_s}, silence_s=CALL_TIMEOUT_S + grace_s).read()
        return found

    def remove(self, api: Client, key: ContainerKey, grace_s: int) -> None:
        found = self.stop(api, key, grace_s)
        # First, since nothing would recall them once the container is gone.
        Secrets(self._folder, key).remove()
        if found:
            self._delete(api, found)
        self._networks.remove_unused(api)

    def _delete(self, api: Client, details: Json) -> None:
        """Podman keeps a container while another is in its namespaces, which must be made anew anyway."""
        ours = api.containers(label=[f"{containers.OWNER}={self._owner}"]) if api.features.podman else ()
        for entry in ours:
            if details["Id"] in entry["Labels"].get(containers.LENDERS, ""):
                with contextlib.suppress(MissingError):
                    self._delete(api, api.inspect(entry["Id"]))
        with contextlib.suppress(MissingError):
            api.delete(f"containers/{details['Id']}", v=1, force=1)

    def _prepare(
        self, api: Client, launch: Launch, found: Json | None, handle: WatchdogHandle, grace_s: int
    ) -> str:
        """Returns the id of a container that is ready to start."""
        check_service(launch.service)
        for objection in unsupported_by_engine(launch.service, api.features):
            raise EngineError(objection)
        secrets = Secrets(self._folder, launch.key)
        lenders, links = self._lenders(api, launch), self._links(api, launch)
        mounts = [self._locate(api, launch.key, mount, secrets) for mount in launch.service.mounts]
        endpoints = self._networks.endpoints(launch, links)
        secrets.write(launch)
        if handle.until:
            handle.clear()
            handle.permit.touch(0o400, exist_ok=False)
            mounts.append(Mount(MountKind.BIND, str(handle.permit), _PERMIT, True, options=_MUST_EXIST))
        with self._networks.hold(api, launch) as network_ids:
            if (
                not found
                or _is_outdated(found, launch, lenders)
                or any("MacAddress" in endpoints[name] for name in unjoined(found, endpoints, network_ids))
            ):
                image = api.inspect_image(launch.service.pinned_image)["Config"] or {}
                score = _oom_score_adj(launch.service, api.features)
                context = CreateContext(
                    image, lenders, endpoints, links, mounts, api.features, grace_s, score
                )
                request = create_request(self._owner, launch, context)
                if found:
                    self._delete(api, found)
                found = self._create(api, launch, request)
                make_mount_point(api, found["Id"], request["HostConfig"])
            for name in unjoined(found, endpoints, network_ids):
                api.post(
                    f"networks/{name}/connect", {"Container": found["Id"], "EndpointConfig": endpoints[name]}
                )
            self._networks.join_mesh(api, found, wanted_hosts(launch))
        return str(found["Id"])

    def _create(self, api: Client, launch: Launch, request: Json) -> Json:
        """The first container shows whether this engine's logs need a cap. If so, it is made again."""
        driver = launch.service.option("logging", {}).get("driver")
        query = {"name": launch.name, "platform": launch.service.option("platform")}
        is_capped = driver in self._uncapped_drivers
        made = api.inspect(
            api.post("containers/create", capped(request) if is_capped else request, **query)["Id"]
        )
        if is_capped or not is_uncapped(made):  # Podman takes the cap, but never shows it.
            return made
        self._uncapped_drivers.add(driver)
        api.delete(f"containers/{made['Id']}", v=1)
        return self._create(api, launch, request)

    def _locate(self, api: Client, key: ContainerKey, mount: Mount, secrets: Secrets) -> Mount:
        """The mount as the engine must be told of it."""
        if mount.kind is MountKind.VOLUME:
            try:
                api.get(f"volumes/{mount.source}")  # the engine would quietly make an empty one
            except MissingError:
                raise EngineError(f"no such volume: {mount.source}") from None
        elif mount.kind is MountKind.SECRET:
            return replace(mount, source=str(secrets.path_of(mount)))
        elif mount.kind is MountKind.BUNDLE:
            return replace(
                mount, kind=MountKind.BIND, source=str(self._bundle_files.path_of(key, mount.source))
            )
        return mount

    def _lenders(self, api: Client, launch: Launch) -> dict[str, Json]:
        lenders = {f"service:{name}": self._sibling(api, launch, name) for name in lenders_of(launch.service)}
        for name, _ in volume_lenders(launch.service):
            if name not in lenders:
                lenders[name] = api.inspect(name.removeprefix("container:"))
        return lenders

    def _links(self, api: Client, launch: Launch) -> list[str]:
        """On a stack's network, a link is one more name for whatever answers to the service's."""
        service, links = launch.service, []
        for key in ("links", "external_links"):
            for name, _, alias in (link.partition(":") for link in service.option(key, ())):
                is_legacy = key == "links" and service.network_mode == "bridge"
                target = self._sibling(api, launch, name)["Name"].removeprefix("/") if is_legacy else name
                links.append(f"{target}:{alias or name}")
        return links

    def _sibling(self, api: Client, launch: Launch, service: str) -> Json:
        if found := self.find(api, launch.key._replace(service=service)):
            return found
        raise EngineError(f"it needs the container of {service}")


def _oom_score_adj(service: Service, features: Features) -> int:
    """An engine that may not give a container its score fails to start it."""
    may_lower = not features.is_rootless and can_lower_oom_scores(Path("/proc/self"))
    score = oom_score_adj(service, total_bytes(None), may_lower=may_lower)
    return max(score, _USER_SERVICES_SCORE) if features.is_rootless else score


def _precedence(details: Json) -> tuple[bool, bool]:
    return containers.precedence(
        details["Config"]["Labels"], details["Name"], running=details["State"]["Running"]
    )


def _is_outdated(details: Json, launch: Launch, lenders: dict[str, Json]) -> bool:
    """Whether a stopped container has to be made anew, which loses what it has written to itself."""
    is_fenced = any(mount["Destination"] == _PERMIT for mount in details["Mounts"])
    if is_fenced != (launch.lease_until is not None):
        return True
    if details["State"]["Status"] == "created" and is_uncapped(details):
        return True
    if containers.lenders_in(details) != containers.lender_ids(lenders):
        return True
    if first_hosts(details) == wanted_hosts(launch):
        return False
    # The names can be put right only just after a start. That is too late for one that gives up at once.
    state = details["State"]
    ran = datetime.fromisoformat(state["FinishedAt"]) - datetime.fromisoformat(state["StartedAt"])
    return (state["ExitCode"] != 0 and ran < _BRIEF_RUN) or not os.access(details["HostsPath"], os.W_OK)


def _start_fenced(api: Client, container_id: str, handle: WatchdogHandle) -> None:
    """The watchdog starts the container. An agent could pause, and then start it with no watchdog left."""
    endpoint = api.endpoint
    listener, lease = handle.listen()
    read_end, write_end = os.pipe()
    with os.fdopen(read_end, errors="replace") as complaints:
        with listener, os.fdopen(write_end), Path(os.devnull).open("w") as nowhere:
            arguments = [
                *lease,
                endpoint.socket_path,
                f"{endpoint.prefix}/containers/{container_id}",
                str(handle.permit),
            ]
            spawn_script(watchdog.__file__, arguments, (listener.fileno(), write_end, nowhere.fileno()))
        answer = select.poll()
        answer.register(complaints, select.POLLIN)
        if not answer.poll(CALL_TIMEOUT_S * 1000):
            raise EngineError("the Docker engine does not answer")
        complaint = complaints.readline()
    if not complaint:
        with contextlib.suppress(RefusedError):
            api.post(f"containers/{container_id}/kill")
        raise EngineError("its watchdog has died")
    if complaint.strip():
        raise EngineError(error_message_in(complaint))
