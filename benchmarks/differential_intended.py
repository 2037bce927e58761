"""Where fogorch differs from Docker Compose on purpose. Each use of one of these is counted."""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum

from benchmarks.differential_files import ANONYMOUS, IMAGE_TARGET, READ_ONLY, RELATIVE, VOLUME_IMAGE, File
from benchmarks.differential_steps import Scale, Step, Up


class Intended(Enum):
    KEPT_RUNNING = "A service with no `restart` is kept running."
    HEALED = "What a reboot, an engine restart, `docker kill` or `docker rm -f` stopped is started again."
    ONE_SHOT_STAYS_DONE = "An unchanged deploy does not run a completed one-shot again."
    ANONYMOUS_VOLUME_KEPT = "Anonymous and image-declared volumes are found again by their service's name."
    ALL_DATA_DELETED = "`rm --volumes` also deletes volumes that the file has dropped, and relative mounts."
    EMPTY_START_REFUSED = (
        "Empty storage in place of an anonymous volume, or the reverse, takes `--allow-empty`."
    )
    SOURCE_NOT_INHERITED = "A volume with no name does not take over what was mounted at its path."
    VOLUME_CHANGE_REFUSED = "A change of an existing volume's driver or options is refused."
    GROUP_SCALED = "`scale` applies to the service's whole group."
    CLONE_REFUSED = "`scale` or `replicas` is refused if it would clone another service's data."
    VOLUME_PER_REPLICA = "Each replica has its own named volumes."
    RELATIVE_MOUNT_COPIED = "A relative mount is a copy, and a deploy never deletes from a writable one."
    NETWORK_FOLLOWED = "A container in another's network is restarted with it, by `container:` too."
    DEPENDANT_MADE_ANEW = "A dependant with `restart: true` is made anew, and so takes its own along."
    RESTART_LEFT_OPEN = "A change that leaves a container as it is may restart it, or not."
    DEPENDENCY_AWAITED = "`depends_on` holds at every start."
    PRUNED_CONTAINER_REMADE = "What would start a stopped container also does so after a prune."
    MISSING_VOLUME_REPORTED = "A service whose volume was pruned waits for `move --allow-empty`."


def refusal(step: Step, last: File) -> Intended | None:
    """Why fogorch must refuse the step. `last` is the latest file whose data has not been deleted."""
    match step:
        case Scale(service, replicas) if replicas > 1:
            if any(last.services[name].storage for name in last.group(service) if name != service):
                return Intended.CLONE_REFUSED
        case Up(file, allow_empty):
            if any(_is_cloned(file, name) for name in file.services):
                return Intended.CLONE_REFUSED
            if file.tmpfs_volume in last.sources - {last.tmpfs_volume}:
                return Intended.VOLUME_CHANGE_REFUSED
            if not allow_empty and any(_starts_empty(last, file, name) for name in last.services):
                return Intended.EMPTY_START_REFUSED
    return None


def dropped_sources(last: File, file: File, name: str) -> set[str]:
    """The paths of a service that had a source, and now have a volume with no name."""
    before = last.services[name].mounts
    unnamed = (target for target, source in file.services[name].storage.items() if source == ANONYMOUS)
    return {target for target in unnamed if before.get(target, ANONYMOUS) != ANONYMOUS}


def made_anew(last: File, file: File) -> set[str]:
    return _with_followers(file, _differing(last, file, _container))


def may_restart(last: File, file: File) -> dict[str, Intended]:
    """The services of which it is not compared whether the deploy restarts them."""
    changed = _differing(last, file, _container)
    indirect = {name for name in made_anew(last, file) - changed if not file.services[name].follows & changed}
    unsure = _with_followers(file, _differing(last, file, _surroundings))
    return dict.fromkeys(indirect, Intended.DEPENDANT_MADE_ANEW) | dict.fromkeys(
        unsure, Intended.RESTART_LEFT_OPEN
    )


def _container(file: File, name: str) -> object:
    service = file.services[name]
    return replace(service, depends_on={}, replicas=0), file.builds[service.image]


def _surroundings(file: File, name: str) -> object:
    service = file.services[name]
    return (
        (service.restart, service.depends_on, service.replicas),
        next((each for each in file.group(name) if file.services[each].replicas), None),
        file.checkout if {RELATIVE, READ_ONLY} & {*service.mounts.values()} else None,
        service.network_of and file.services[service.network_of].container_name,
        service.image == VOLUME_IMAGE and service.mounts.get(IMAGE_TARGET) == ANONYMOUS,
    )


def _differing(last: File, file: File, aspect: Callable[[File, str], object]) -> set[str]:
    kept = last.services.keys() & file.services.keys()
    return {name for name in kept if aspect(last, name) != aspect(file, name)}


def _with_followers(file: File, names: set[str]) -> set[str]:
    for name in file.start_order:
        if file.services[name].follows & names:
            names = names | {name}
    return names


def _is_cloned(file: File, name: str) -> bool:
    service, group = file.services[name], file.group(name)
    return (
        bool(service.storage) and not service.replicas and any(file.services[n].replicas > 1 for n in group)
    )


def _starts_empty(last: File, file: File, name: str) -> bool:
    targets = [target for target, source in last.services[name].storage.items() if source == ANONYMOUS]
    if name in file.services:
        return not dropped_sources(last, file, name).isdisjoint(last.services[name].storage) or any(
            file.services[name].storage.get(target, ANONYMOUS) != ANONYMOUS for target in targets
        )
    added = (service for other, service in file.services.items() if other not in last.services)
    return any(target in service.storage for service in added for target in targets)
