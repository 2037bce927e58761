"""Surveys an engine with one list call, plus a closer look at whatever has changed since the last survey."""

import contextlib
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import docker
import docker.errors

from node_agent.execute.docker.containers import REVISION, Json, key_of, read_container
from node_agent.execute.docker.images import image_name
from node_agent.execute.runtime import Container, ContainerKey, Survey

IMAGES = "image"
VOLUMES = "volume"

Subject = str | ContainerKey
"""What a change can be about: `IMAGES`, `VOLUMES`, or a container by its id or its key."""

EVENTS = {
    "type": ["container", IMAGES, VOLUMES],
    "event": [
        *("create", "start", "die", "oom", "rename", "destroy"),
        *("pull", "import", "load", "tag", "untag", "delete"),
    ],
}
"""A filter for the events that can alter a survey."""


def subject_of(event: Json) -> Subject:
    return str(event["Actor"]["ID"] if event["Type"] == "container" else event["Type"])


class _Seen(NamedTuple):
    key: ContainerKey | None
    state: str
    container: Container


@dataclass(frozen=True, slots=True)
class Inventory:
    """What is known of an engine. What is left out, or None, has to be looked up."""

    by_id: Mapping[str, _Seen] = field(default_factory=dict)
    images: frozenset[str] | None = None
    volumes: frozenset[str] | None = None

    def without(self, changed: Set[Subject]) -> "Inventory":
        return Inventory(
            {id_: seen for id_, seen in self.by_id.items() if changed.isdisjoint((id_, seen.key))},
            None if IMAGES in changed else self.images,
            None if VOLUMES in changed else self.volumes,
        )

    def completed(self, api: docker.APIClient, owner: str) -> "Inventory":
        by_id = {}
        for entry in api.containers(all=True):
            known = self.by_id.get(entry["Id"])
            if known and known.state == entry["State"]:
                by_id[entry["Id"]] = known
            else:
                with contextlib.suppress(docker.errors.NotFound):  # removed since it was listed
                    by_id[entry["Id"]] = _look(api, owner, entry)
        return Inventory(
            by_id,
            _list_images(api) if self.images is None else self.images,
            _list_volumes(api) if self.volumes is None else self.volumes,
        )

    def survey(self) -> Survey:
        foreign = [seen.container for seen in self.by_id.values() if not seen.key]
        return Survey(
            containers={seen.key: seen.container for seen in self.by_id.values() if seen.key},
            foreign_names=frozenset(container.name for container in foreign),
            foreign_ports=tuple(port for container in foreign for port in container.ports),
            images=self.images or frozenset(),
            volumes=self.volumes or frozenset(),
        )


def _look(api: docker.APIClient, owner: str, entry: Json) -> _Seen:
    # The list lags behind the event that tells of an exit; an inspection does not. But inspecting a
    # container that is being started waits until it has, so the list must do for those.
    key, state = key_of(owner, entry["Labels"]), entry["State"]
    if state != "created" and (key or entry["Ports"]):
        return _Seen(key, state, read_container(api.inspect_container(entry["Id"])))
    name = min(entry["Names"] or [""], key=lambda name: name.count("/"))  # the others are legacy links
    revision = entry["Labels"].get(REVISION, "") if key else ""
    return _Seen(key, state, Container(revision, name.removeprefix("/"), running=state == "running"))


def _list_images(api: docker.APIClient) -> frozenset[str]:
    return frozenset(
        image_name(name)
        for image in api.images()
        for name in (image["Id"], *(image["RepoTags"] or ()), *(image["RepoDigests"] or ()))
        if not name.startswith("<none>")
    )


def _list_volumes(api: docker.APIClient) -> frozenset[str]:
    return frozenset(volume["Name"] for volume in api.volumes()["Volumes"] or ())
