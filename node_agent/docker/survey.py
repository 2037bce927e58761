"""Surveys an engine with one list call, plus a closer look at whatever has changed since the last survey."""

import contextlib
import re
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

from fogorch.spec.platforms import Platform
from node_agent.docker.client import Client, MissingError
from node_agent.docker.containers import (
    OWNER,
    REVISION,
    has_other_image,
    key_of,
    lenders_in,
    precedence,
    read_container,
)
from node_agent.docker.exit_causes import engine_boot, who_ended
from node_agent.docker.options import Json
from node_agent.runtime.image_names import image_name
from node_agent.runtime.interface import ComposeContainer, Container, ContainerKey, Ending, Survey
from node_agent.runtime.oom_kills import OomKills, as_killed

IMAGES = "image"
VOLUMES = "volume"
_COMPOSE = "com.docker.compose"
_UNNAMED = re.compile("[0-9a-f]{64}")

Subject = str | ContainerKey
"""What a change can be about: `IMAGES`, `VOLUMES`, or a container by its id or its key."""

EVENTS = {
    "type": ["container", IMAGES, VOLUMES],
    "event": [
        *("create", "start", "die", "stop", "oom", "pause", "unpause", "rename", "destroy", "health_status"),
        *("pull", "import", "load", "tag", "untag", "delete", "prune"),
        *("died", "remove", "commit", "build"),  # Podman's.
    ],
}
"""A filter for the events that can alter a survey."""


def subject_of(event: Json) -> Subject:
    return str(event["Actor"]["ID"] if event["Type"] == "container" else event["Type"])


def describe(api: Client, details: Json) -> Container:
    kind, _, holder = details["HostConfig"]["NetworkMode"].partition(":")
    if kind == "container" and details["State"]["Running"]:
        with contextlib.suppress(MissingError):
            return read_container(details, api.inspect(holder), api.features)
    return read_container(details, details, api.features)


def is_lookalike(api: Client, details: Json) -> bool:
    """`docker commit` puts a container's labels into an image, from which somebody else's then get them."""
    if not has_other_image(details["Config"]["Labels"] or {}, details["Config"]["Image"]):
        return False
    if not api.features.podman:
        return True
    # It spells the image's name in its own way, so only the image can tell.
    return OWNER in (api.inspect_image(details["Image"])["Config"].get("Labels") or ())


class _Loan(NamedTuple):
    service: str
    container_id: str
    is_namespace: bool


class _Seen(NamedTuple):
    key: ContainerKey | None
    state: str
    container: Container
    started_at: datetime | None = None
    loans: tuple[_Loan, ...] = ()
    precedence: tuple[bool, bool] = (False, False)
    of_compose: ComposeContainer | None = None
    memory_limit_bytes: int = 0

    def among(self, ours: Mapping[ContainerKey, "_Seen"]) -> Container:
        """Returns the container, marked `is_orphaned` if a lender has since been restarted or replaced."""
        for loan in self.loans if self.container.running else ():
            lender = self.key and ours.get(self.key._replace(service=loan.service))
            if lender and lender.started_at and self.started_at:
                is_restarted = loan.is_namespace and lender.started_at > self.started_at
                if is_restarted or lender.container.id != loan.container_id:
                    return replace(self.container, is_orphaned=True)
        return self.container


@dataclass(frozen=True, slots=True)
class Inventory:
    """What is known of an engine. What is left out, or None, has to be looked up."""

    by_id: Mapping[str, _Seen] = field(default_factory=dict)
    images: Mapping[str, str] | None = None
    volumes: frozenset[str] | None = None
    boot: str | None = None
    platform: Platform | None = None

    def without(self, changed: Set[Subject]) -> "Inventory":
        return Inventory(
            {id_: seen for id_, seen in self.by_id.items() if changed.isdisjoint((id_, seen.key))},
            None if IMAGES in changed else self.images,
            None if VOLUMES in changed else self.volumes,
            self.boot,
            self.platform,
        )

    def completed(self, api: Client, owner: str, pulled: Set[str]) -> "Inventory":
        """`pulled` has the names of images that should be here."""
        by_id = {}
        for entry in api.containers():
            known = self.by_id.get(entry["Id"])
            if known and known.state == entry["State"]:
                by_id[entry["Id"]] = known
            else:
                with contextlib.suppress(MissingError):  # removed since it was listed
                    by_id[entry["Id"]] = _look(api, owner, entry)._replace(of_compose=_of_compose(entry))
        # An engine that has started anew may answer before anyone has noticed that it was away.
        has_ended = any(
            seen.state == "exited" and self.by_id.get(id_) is not seen for id_, seen in by_id.items()
        )
        return Inventory(
            by_id,
            _list_images(api, pulled) if self.images is None else self.images,
            _list_volumes(api) if self.volumes is None else self.volumes,
            engine_boot(api) if self.boot is None or has_ended else self.boot,
            api.features.platform,
        )

    def with_kills(self, kills: OomKills) -> "Inventory":
        """Adds the kills for want of memory that the engine has missed, and the cause of each."""
        by_id = dict(self.by_id)
        runs = {(id_, seen.started_at): seen for id_, seen in by_id.items() if seen.started_at}
        causes = kills.review(
            {run: seen.container for run, seen in runs.items()},
            {run: seen.memory_limit_bytes for run, seen in runs.items()},
        )
        for run, seen in runs.items():
            if run in causes and (seen.container.ending is Ending.OWN or seen.container.oom_killed):
                by_id[run[0]] = seen._replace(container=as_killed(seen.container, causes[run]))
        return replace(self, by_id=by_id)

    def survey(self) -> Survey:
        ranked = sorted(self.by_id.values(), key=lambda seen: seen.precedence, reverse=True)
        ours = {seen.key: seen for seen in reversed(ranked) if seen.key}
        foreign = [seen.container for seen in ranked if not seen.key or ours[seen.key] is not seen]
        return Survey(
            containers={key: seen.among(ours) for key, seen in ours.items()},
            foreign_names=frozenset(container.name for container in foreign),
            foreign_ports=tuple(port for container in foreign for port in container.ports),
            images=self.images or {},
            volumes=self.volumes or frozenset(),
            boot=self.boot or "",
            platform=self.platform,
            of_compose=tuple(seen.of_compose for seen in ranked if seen.of_compose and not seen.key),
        )


def _look(api: Client, owner: str, entry: Json) -> _Seen:
    # The list lags behind the event that tells of an exit; an inspection does not. But inspecting a
    # container that is being started waits until it has, so the list must do for those.
    labels, state = entry["Labels"] or {}, entry["State"]
    key = key_of(owner, labels)
    if (state != "created" and (key or entry["Ports"])) or (key and has_other_image(labels, entry["Image"])):
        details = api.inspect(entry["Id"])
        key, container = None if key and is_lookalike(api, details) else key, describe(api, details)
        if key and container.exit_code is not None:
            container, state = replace(container, ending=who_ended(api, details)), "exited"
        modes = [details["HostConfig"][mode] for mode in ("NetworkMode", "IpcMode", "PidMode")]
        lenders = lenders_in(details) if key else {}
        loans = tuple(_Loan(name, id_, f"container:{id_}" in modes) for name, id_ in lenders.items())
        started_at = datetime.fromisoformat(details["State"]["StartedAt"])
        rank = precedence(labels, container.name, running=container.running)
        return _Seen(
            key, state, container, started_at, loans, rank, None, details["HostConfig"].get("Memory") or 0
        )
    name = min(entry["Names"] or [""], key=lambda name: name.count("/"))  # the others are legacy links
    container = Container(labels.get(REVISION, "") if key else "", name.removeprefix("/"), state == "running")
    return _Seen(key, state, container, precedence=precedence(labels, name, running=container.running))


def _of_compose(entry: Json) -> ComposeContainer | None:
    """Recognises a container from `compose up`. An image that Compose built has only some of its labels."""
    labels = entry["Labels"] or {}
    if labels.get(f"{_COMPOSE}.oneoff") != "False":
        return None
    mounts = (mount for mount in entry["Mounts"] or () if _UNNAMED.fullmatch(mount.get("Name", "")))
    return ComposeContainer(
        labels.get(f"{_COMPOSE}.project", ""),
        labels.get(f"{_COMPOSE}.service", ""),
        tuple(sorted(mount["Destination"] for mount in mounts)),
    )


def _list_images(api: Client, pulled: Set[str]) -> dict[str, str]:
    ids = {
        image_name(name): image["Id"]
        for image in api.get("images/json")
        for name in (image["Id"], *(image["RepoTags"] or ()), *(image["RepoDigests"] or ()))
        if not name.startswith("<none>")
    }
    # containerd fetches no layer that it has unpacked already, and Docker 26 lists no image that lacks one.
    for name in pulled - ids.keys() if api.features.has_containerd_store else ():
        with contextlib.suppress(MissingError):
            ids[name] = api.inspect_image(name)["Id"]
    # What Podman builds as `app` it calls `localhost/app`, and it takes that before any other `app`.
    built = (name for name in ids if api.features.podman and name.startswith("localhost/"))
    return ids | {name.removeprefix("localhost/"): ids[name] for name in built}


def _list_volumes(api: Client) -> frozenset[str]:
    return frozenset(volume["Name"] for volume in api.get("volumes")["Volumes"] or ())
