"""Completes the merged documents, and checks their parts against each other as Docker Compose does."""

from collections.abc import Collection, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from fogorch.compose.envfiles import with_service_files
from fogorch.compose.loader import with_build_contexts
from fogorch.compose.node import Node
from fogorch.compose.schema import PROJECT
from fogorch.compose.shapes import Scope
from fogorch.compose.source import quote
from fogorch.spec.names import suggestion

NAMESPACES = ("network_mode", "ipc", "pid", "uts")

_SECTIONS = ("networks", "volumes", "secrets", "configs")
_ALSO_UNDER_DEPLOY = {
    "cpus": ("limits", "cpus"),
    "mem_limit": ("limits", "memory"),
    "pids_limit": ("limits", "pids"),
    "mem_reservation": ("reservations", "memory"),
}


def complete(merged: Node, name: str, profiles: Collection[str], scope: Scope) -> Node:
    """Keeps only the services that run, and the networks, volumes, secrets and configs that they use."""
    model = PROJECT.finish(with_build_contexts(merged, scope.folder))
    if model["version"]:
        scope.warn(model["version"], "version is obsolete and is ignored")
    everything = model["services"].mapping()
    services = {
        key: _with_implied(with_service_files(service, scope.variables))
        for key, service in sorted(everything.items())
        if _is_active(service, profiles)
    }
    for key, service in services.items():
        _check_service(key, service)
        _check_dependencies(service, services, everything)
    _check_cycles(services)
    _check_container_names(services)
    model = model.with_keys(networks=model["networks"].with_defaults(default={}))
    sections = {section: _used(section, model, services, name) for section in _SECTIONS}
    return model.without("version", "models", *_SECTIONS).with_keys(
        name=name,
        services=model["services"].with_value(services),
        **{section: used for section, used in sections.items() if used},
    )


def shared_with(service: Node) -> Iterator[tuple[str, str, Node]]:
    """Each `service` or `container` whose namespace or volumes it takes, with its name and the mention."""
    for key in NAMESPACES:
        kind, _, name = service[key].text("").partition(":")
        if kind in ("service", "container"):
            yield kind, name, service[key]
    for item in service["volumes_from"].items():
        first, second, *_ = *item.text().split(":"), ""
        yield ("container", second, item) if first == "container" else ("service", first, item)


def _is_active(service: Node, profiles: Collection[str]) -> bool:
    own = service["profiles"].texts()
    return not own or "*" in profiles or any(profile in profiles for profile in own)


def _with_implied(service: Node) -> Node:
    started = {"condition": "service_started", "required": True}
    implied = {item.text().partition(":")[0]: (item, True) for item in service["links"].items()}
    for kind, name, mention in shared_with(service):
        if kind == "service":
            implied.setdefault(name, (mention, mention.text().startswith("service:")))
    if implied:
        entries = {
            name: mention.with_value({}).with_defaults(**started, **({"restart": True} if restarts else {}))
            for name, (mention, restarts) in implied.items()
        }
        service = service.with_keys(depends_on=entries | service["depends_on"].mapping())
    if service["scale"] and service["deploy"]:
        service = service.with_keys(deploy=service["deploy"].with_defaults(replicas=service["scale"]))
    if service["pre_start"] and service["image"]:
        hooks = [hook.with_defaults(image=service["image"]) for hook in service["pre_start"].items()]
        service = service.with_keys(pre_start=service["pre_start"].with_value(hooks))
    if service["network_mode"] or service["provider"]:
        return service
    return service.with_defaults(networks={"default": None})


def _check_service(name: str, service: Node) -> None:
    if service["image"].value == "" and not service["build"]:
        raise service["image"].must_be("the name of an image")
    if not any(service[key].value for key in ("image", "build", "provider", "command")):
        raise service.error(f"the service {quote(name)} needs an 'image', or a 'command' to run as a process")
    if service["network_mode"].value and service["networks"]:
        raise service["networks"].error(
            "a service with a 'network_mode' joins no 'networks'; keep one of them"
        )
    for key, (section, twin) in _ALSO_UNDER_DEPLOY.items():
        amounts = service["deploy"]["resources"][section]
        if service[key] and amounts and amounts[twin].value != service[key].value:
            raise service[key].error(
                f"{key} differs from deploy.resources.{section}.{twin}; state it only there"
            )
    replicas = service["deploy"]["replicas"] or service["scale"]
    if service["scale"] and service["scale"].value != replicas.value:
        raise service["scale"].error("scale differs from deploy.replicas; keep one of them")
    if service["container_name"] and replicas and replicas.plain() > 1:
        raise service["container_name"].error("replicas cannot share a 'container_name'; leave it out")
    targets = {mount["target"].text() for mount in service["volumes"].items()}
    for item in service["tmpfs"].items():
        if (target := item.text().partition(":")[0]) in targets:
            raise item.error(f"something else is mounted on {quote(target)} too; keep one of them")
        targets.add(target)
    platforms = service["build"]["platforms"].texts()
    if platforms and service["platform"] and service["platform"].text() not in platforms:
        raise service["platform"].error("the 'platform' is not among build.platforms")


def _check_dependencies(service: Node, active: Collection[str], everything: Mapping[str, Node]) -> None:
    for name, entry in service["depends_on"].mapping().items():
        if name not in everything:
            raise entry.error(f"there is no service {quote(name)}{suggestion(name, everything)}")
        if name not in active and entry["required"].value:
            profile = everything[name]["profiles"].texts()[0]
            raise entry.error(f"{quote(name)} is needed, but its profile is off; add --profile {profile}")


def _check_cycles(services: Mapping[str, Node]) -> None:
    try:
        TopologicalSorter({name: node["depends_on"].mapping() for name, node in services.items()}).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        mention = services[cycle[0]]["depends_on"][cycle[1]]
        raise mention.error(f"services depend on each other in a cycle: {' -> '.join(cycle)}") from None


def _check_container_names(services: Mapping[str, Node]) -> None:
    owners: dict[str, str] = {}
    for owner, service in services.items():
        name = service["container_name"].text("")
        if name and owners.setdefault(name, owner) != owner:
            cause = f"{owners[name]!r} and {owner!r} both have the container_name {name!r}"
            raise service["container_name"].error(cause)


def _mentions(section: str, service: Node) -> Iterator[Node]:
    if section == "networks":
        yield from (entry.with_value(key) for key, entry in service[section].mapping().items())
        return
    for entry in (*service[section].items(), *service["build"][section].items()):
        if entry["source"] and entry["type"].text("volume") == "volume":
            yield entry["source"]


def _used(section: str, model: Node, services: Mapping[str, Node], stack: str) -> dict[str, Node]:
    declared, used = model[section].mapping(), {}
    for mention in (mention for service in services.values() for mention in _mentions(section, service)):
        key = mention.text()
        if key not in declared:
            hint = suggestion(key, declared) or (
                "; a path starts with '/' or './'" if section == "volumes" else ""
            )
            raise mention.error(f"the top-level {section!r} does not declare {quote(key)}{hint}")
        used[key] = declared[key].with_defaults(name=key if declared[key]["external"] else f"{stack}_{key}")
    return dict(sorted(used.items()))
