"""The steps that a seed stands for."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from random import Random

from benchmarks import differential_files as files
from benchmarks.differential_files import Dependency, File, Service
from benchmarks.differential_intended import Intended, refusal
from benchmarks.differential_steps import Docker, Down, Prune, Reboot, Restart, Scale, Step, Up

_STEPS = 7
_MOST_SERVICES = 4
_SOURCES = (files.ANONYMOUS, files.ABSOLUTE, files.RELATIVE, files.READ_ONLY, *files.VOLUMES)
_POLICIES = ("", "no", "always", "unless-stopped", "on-failure", "on-failure:3")
_PRUNED = ("containers", "networks", "volumes", "images")

Edit = Callable[[File, str, Random], None]
"""Changes the file, mostly at that service. The result need not be valid."""


def sequence(seed: int) -> list[Step]:
    """It ends with the stack removed, and its data."""
    rng, file = Random(seed), File({"web": Service()})
    for edit in (_add, _add, *rng.choices(_FEATURES, k=10)):
        if not refusal(Up(edited := _edited(file, edit, rng)), File()):
            file = edited
    steps: list[Step] = [Up(file)]
    while len(steps) < _STEPS:
        for step in _episode(file, rng):
            steps.append(step)
            if isinstance(step, Up) and not refusal(step, file):
                file = step.file
    return [*steps, Down(volumes=True)]


def _episode(file: File, rng: Random) -> Iterator[Step]:
    name = rng.choice(list(file.services))
    server = rng.choice([name for name, service in file.services.items() if not service.is_one_shot])
    prune = Prune(rng.choice([_PRUNED, *((kind,) for kind in _PRUNED)]))
    meanwhile = rng.choice([[], [], [prune], [Reboot(only_engine=rng.random() < 0.3)]])
    match rng.choices(*zip(*_EPISODES.items(), strict=True))[0]:
        case "deploy":
            yield from _deploy(file, rng)
        case "down":
            yield Down(volumes := rng.random() < 0.3)
            yield from meanwhile
            yield from [Up(file)] if volumes or rng.random() < 0.5 else _deploy(file, rng, must_run=True)
        case "scale":
            yield from _scale(file, server, rng)
        case "restart":
            yield Restart(rng.choice([(), (name,), (name,)]))
        case "reboot":
            yield Reboot(only_engine=rng.random() < 0.3)
        case "prune":
            yield prune
        case "stop" | "crash" as command:
            yield Docker(command, server)
            dependants = [n for n, s in file.services.items() if server in s.depends_on]
            yield from meanwhile or [
                Docker("kill", n) for n in dependants if not file.services[n].is_one_shot
            ]
            if dependants or rng.random() < 0.6:  # An update of a dependant would wait for it.
                by_docker = [] if dependants and prune in meanwhile else [Docker("start", server)]
                yield rng.choice([*by_docker, Restart((server,)), Up(file)])
        case "pause":  # Compose cannot bring a stack up while a container is paused.
            yield from [Docker("pause", server), *meanwhile, Docker("unpause", server)]
        case command if command != "rename" or not file.services[server].container_name:
            yield Docker(command, server)


def _deploy(file: File, rng: Random, *, must_run: bool = False) -> Iterator[Step]:
    edited = file
    for edit in rng.choices(_EDITS, k=rng.choice((1, 1, 2, 3))):
        edited = _edited(edited, edit, rng)
    if _outlasts_its_image(file, edited):
        edited = file
    if rng.random() < 0.05 and (volumes := sorted(file.sources.intersection(files.VOLUMES))):
        edited = replace(file, tmpfs_volume=rng.choice(volumes))
    yield Up(edited)
    reason = refusal(Up(edited), file)
    if reason is Intended.EMPTY_START_REFUSED:
        yield Up(edited, allow_empty=True)
    elif reason and must_run:
        yield Up(file)


def _outlasts_its_image(last: File, file: File) -> bool:
    """Whether an anonymous volume stands where the image no longer declares one.

    fogorch refuses that if the image made the volume, and two files alone do not show who did.
    """
    had = (name for name, service in last.services.items() if service.image == files.VOLUME_IMAGE)
    return any(
        new.image != files.VOLUME_IMAGE
        and new.mounts.get(files.IMAGE_TARGET)
        == last.services[name].storage.get(files.IMAGE_TARGET)
        == files.ANONYMOUS
        for name in had
        if (new := file.services.get(name))
    )


def _scale(file: File, name: str, rng: Random) -> Iterator[Step]:
    if rng.random() < 0.2:
        yield from [Scale(name, 0), rng.choice([Scale(name, 1), Up(file)])]
    elif refusal(Scale(name, 2), file) and rng.random() < 0.4:
        yield Scale(name, 2)
    else:
        edited = copy.deepcopy(file)
        edited.services[name].replicas = rng.choice((0, 1, 1, 2))
        for each in map(edited.services.__getitem__, edited.group(name)):
            each.port, each.container_name, each.network_of = 0, "", ""
        if edited.is_valid and edited.can_replicate(name):
            yield from [Up(edited)] if edited != file else []
            yield from [] if refusal(Up(edited), file) else [Scale(name, rng.choice((2, 3)))]


def _edited(file: File, edit: Edit, rng: Random) -> File:
    for _ in range(10):
        edited = copy.deepcopy(file)
        edit(edited, rng.choice(list(file.services)), rng)
        if edited != file and edited.is_valid:
            return edited
    return file


def _unused_name(file: File, rng: Random) -> str:
    return rng.choice([name for name in files.SERVICES if name not in file.services])


def _add(file: File, name: str, rng: Random) -> None:
    if len(file.services) < _MOST_SERVICES:
        added = _unused_name(file, rng)
        is_one_shot = rng.random() < 0.25
        file.services[added] = Service(is_one_shot=is_one_shot, restart="no" if is_one_shot else "")
        rng.choice((_mount, _publish, _change_image))(file, added, rng)


def _remove(file: File, name: str, rng: Random) -> None:
    del file.services[name]
    for service in file.services.values():
        service.depends_on.pop(name, None)
        if service.network_of == name:
            service.network_of = ""


def _rename(file: File, name: str, rng: Random) -> None:
    new = _unused_name(file, rng)
    file.services[new] = file.services.pop(name)
    for service in file.services.values():
        if name in service.depends_on:
            service.depends_on[new] = service.depends_on.pop(name)
        if service.network_of == name:
            service.network_of = new


def _release(file: File, name: str, rng: Random) -> None:
    file.services[name].version += 1


def _change_image(file: File, name: str, rng: Random) -> None:
    file.services[name].image = rng.choice(list(file.builds))


def _rebuild(file: File, name: str, rng: Random) -> None:
    file.builds[file.services[name].image] += 1


def _check_out(file: File, name: str, rng: Random) -> None:
    if file.sources & {files.RELATIVE, files.READ_ONLY}:
        file.checkout = rng.choice((0, rng.randrange(2, 10**6)))


def _publish(file: File, name: str, rng: Random) -> None:
    file.services[name].port = rng.choice((0, *files.PORTS))


def _name_container(file: File, name: str, rng: Random) -> None:
    file.services[name].container_name = rng.choice(("", *files.CONTAINER_NAMES))


def _swap_ports(file: File, name: str, rng: Random) -> None:
    one, other = file.services[name], rng.choice(list(file.services.values()))
    one.port, other.port = other.port, one.port


def _swap_container_names(file: File, name: str, rng: Random) -> None:
    one, other = file.services[name], rng.choice(list(file.services.values()))
    one.container_name, other.container_name = other.container_name, one.container_name


def _mount(file: File, name: str, rng: Random) -> None:
    file.services[name].mounts[rng.choice(files.TARGETS)] = rng.choice(_SOURCES)


def _unmount(file: File, name: str, rng: Random) -> None:
    file.services[name].mounts.pop(rng.choice(files.TARGETS), None)


def _depend(file: File, name: str, rng: Random) -> None:
    other = rng.choice(list(file.services))
    conditions = ["completed_successfully"] if file.services[other].is_one_shot else ["started", "healthy"]
    dependency = Dependency(rng.choice(conditions), restart=rng.random() < 0.5, required=rng.random() < 0.7)
    if dependency.condition == "healthy":
        file.services[other].healthcheck = "true" if dependency.required else rng.choice(("true", "false"))
    file.services[name].depends_on[other] = dependency


def _drop_dependencies(file: File, name: str, rng: Random) -> None:
    file.services[name].depends_on, file.services[name].network_of = {}, ""


def _share_network(file: File, name: str, rng: Random) -> None:
    other = file.services[name].network_of = rng.choice(list(file.services))
    file.services[name].depends_on[other] = Dependency(restart=True)


def _set_policy(file: File, name: str, rng: Random) -> None:
    file.services[name].restart = rng.choice(_POLICIES)


def _set_replicas(file: File, name: str, rng: Random) -> None:
    file.services[name].replicas = rng.choice((0, 1, 1, 2))


_FEATURES: tuple[Edit, ...] = (
    *(_mount, _mount, _publish, _publish, _depend, _depend, _set_policy, _set_policy),
    *(_change_image, _name_container, _share_network, _set_replicas),
)
_EDITS: tuple[Edit, ...] = (
    *dict.fromkeys(_FEATURES),
    *(_release, _release, _release, _rename, _rename, _swap_ports, _swap_ports, _swap_container_names),
    *(_add, _remove, _rebuild, _check_out, _mount, _unmount, _drop_dependencies, _set_replicas),
)
_EPISODES = {
    "deploy": 18,
    "down": 3,
    "scale": 5,
    "restart": 2,
    "reboot": 2,
    "prune": 1,
    "stop": 3,
    "crash": 2,
    "pause": 1,
    "kill": 2,
    "rm": 2,
    "docker restart": 1,
    "rename": 1,
}
"""With their weights."""
