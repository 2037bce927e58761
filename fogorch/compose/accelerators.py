"""The accelerators that a service asks for, in each of the ways that Compose and Swarm have."""

import re
from collections.abc import Iterator
from dataclasses import replace

from fogorch.compose.node import Node
from fogorch.spec.accelerators import NVIDIA_CDI_NAME, PREFIX, Comparison, Demand

MAX_COUNT = 1024

_FEATURES = ("compat32", "compute", "display", "graphics", "ngx", "nvidia", "utility", "video")
"""Capabilities that NVIDIA's driver offers. Any other names a type of accelerator."""
_COMPARISON = re.compile(rf"{re.escape(PREFIX)}(\w+)\s*(==|!=|>=|<=|>|<)\s*([^\s=<>].*)")
_CDI_NAME = re.compile(r"([\w-]+)[\w.-]*/([\w.-]+)=(.+)")


def read_demands(service: Node) -> tuple[Demand, ...]:
    """Constraints on `node.accelerator` narrow every request. By themselves they ask for one device."""
    reservations = service["deploy"]["resources"]["reservations"]
    demands = [
        *(demand for request in reservations["devices"].items() for demand in _requested(request, ())),
        *(demand for request in service["gpus"].items() for demand in _requested(request, ("gpu",))),
        *(demand for resource in reservations["generic_resources"].items() for demand in _generic(resource)),
    ] or list(_named(service["devices"]))
    constraints = filter(is_on_accelerator, service["deploy"]["placement"]["constraints"].items())
    narrowing = tuple(sorted(set(map(_comparison, constraints)), key=str))
    if narrowing and not demands:
        return (Demand(narrowing),)
    return tuple(replace(demand, comparisons=demand.comparisons + narrowing) for demand in demands)


def is_on_accelerator(constraint: Node) -> bool:
    return constraint.text().lstrip().startswith(PREFIX)


def _requested(request: Node, implied: tuple[str, ...]) -> Iterator[Demand]:
    capabilities = tuple(dict.fromkeys((*request["capabilities"].texts(), *implied)))
    kind = next((word for word in capabilities if word not in _FEATURES), "")
    driver, count = request["driver"].text(""), request["count"]
    if count:
        wanted = 0 if count.value == -1 else count.integer(MAX_COUNT)
        yield Demand(_equal(type=kind, driver=driver), wanted, capabilities)
    for name in (name.strip() for names in request["device_ids"].texts() for name in names.split(",")):
        if driver == "cdi" and (parts := _CDI_NAME.fullmatch(name)):
            traits, name = _equal(type=parts[2], driver=parts[1]), parts[3]
        else:
            traits = _equal(type=kind, driver=driver)
        if name == "all":
            yield Demand(traits, 0, capabilities)
        else:
            yield Demand(traits + _equal(id=name), 1, capabilities)


def _named(devices: Node) -> Iterator[Demand]:
    for device in devices.items():
        if found := NVIDIA_CDI_NAME.fullmatch(device["source"].text("")):
            traits = _equal(type="gpu", driver="nvidia")
            yield Demand(traits, 0) if found[1] == "all" else Demand(traits + _equal(id=found[1]))


def _generic(resource: Node) -> Iterator[Demand]:
    spec = resource["discrete_resource_spec"]
    kind = spec["kind"].text("").lower()
    if count := spec["value"].integer(MAX_COUNT):
        yield Demand(_equal(type="gpu" if "gpu" in kind else kind), count)


def _equal(**traits: str) -> tuple[Comparison, ...]:
    return tuple(Comparison(trait, "==", value) for trait, value in traits.items() if value)


def _comparison(constraint: Node) -> Comparison:
    found = _COMPARISON.fullmatch(constraint.text().strip())
    if not found:
        raise constraint.must_be(f"a comparison such as {PREFIX}memory >= 8G")
    with constraint.place.blamed():
        return Comparison(*found.groups())
