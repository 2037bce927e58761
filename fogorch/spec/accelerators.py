"""GPUs and the like: what nodes have, what services ask for, and which goes to which."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from fogorch.errors import InputError
from fogorch.spec.names import suggestion
from fogorch.spec.resources import parse_size

PREFIX = "node.accelerator."
NVIDIA_CDI_NAME = re.compile(r"nvidia\.com/gpu=(all|[0-9]+|GPU-[\w-]+)")
"""For whole GPUs, which nodes find and share out."""
TRAITS = ("type", "name", "memory", "driver", "driver_version", "id")
ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}


@dataclass(frozen=True, slots=True)
class Accelerator:
    """One with `paths` is handed over as those device files, and any other through the engine's driver."""

    id: str
    type: str
    name: str = ""
    memory_bytes: int = 0
    driver: str = ""
    driver_version: str = ""
    paths: tuple[str, ...] = ()
    index: int = 0
    """Among those of its driver."""


@dataclass(frozen=True, slots=True)
class Comparison:
    """Such as `memory >= 8G`. Text is compared without case, and may have `*` in it."""

    trait: str
    operator: str
    value: str

    def __post_init__(self) -> None:
        if self.trait not in TRAITS:
            hint = suggestion(self.trait, TRAITS) or f"; it has {', '.join(TRAITS)}"
            raise InputError(f"an accelerator has no {self.trait[:40]!r}{hint}")
        if self.operator not in ("==", "!=", *(ORDERS if self.trait in ("memory", "driver_version") else ())):
            raise InputError(f"an accelerator's {self.trait} cannot be compared with {self.operator[:8]}")
        if self.trait == "memory":
            parse_size(self.value)

    def __str__(self) -> str:
        return f"{self.trait} {self.operator} {self.value}"

    def holds_for(self, device: Accelerator) -> bool:
        if self.trait == "memory":
            compare = {**ORDERS, "==": operator.eq, "!=": operator.ne}
            return bool(compare[self.operator](device.memory_bytes, parse_size(self.value)))
        found: str = getattr(device, self.trait)
        if self.operator in ORDERS:
            wanted = _numbers(self.value)
            return bool(found) and ORDERS[self.operator](_numbers(found)[: len(wanted)], wanted)
        names = (found, str(device.index)) if self.trait == "id" else (found,)
        return any(fnmatchcase(name.lower(), self.value.lower()) for name in names) == (self.operator == "==")


@dataclass(frozen=True, slots=True)
class Demand:
    """A `count` of 0 asks for all of the node's that fit. `capabilities` are passed on to the driver."""

    comparisons: tuple[Comparison, ...]
    count: int = 1
    capabilities: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " and ".join(map(str, self.comparisons)) or "any kind"

    def suits(self, device: Accelerator) -> bool:
        return all(comparison.holds_for(device) for comparison in self.comparisons)


def assign(
    demands: Sequence[Demand], devices: Iterable[Accelerator], taken: Iterable[str]
) -> list[tuple[Accelerator, ...]] | Demand:
    """Returns the devices for each demand, or else a demand that cannot be met.

    Demands with the fewest suitable devices choose first, and each takes the smallest that suit it.
    """
    devices, busy = sorted(devices, key=lambda device: device.memory_bytes), set(taken)
    fitting = [[device for device in devices if demand.suits(device)] for demand in demands]
    chosen: list[tuple[Accelerator, ...]] = [()] * len(demands)
    for number in sorted(range(len(demands)), key=lambda number: len(fitting[number])):
        wanted = demands[number].count or max(1, len(fitting[number]))
        chosen[number] = tuple(device for device in fitting[number] if device.id not in busy)[:wanted]
        if len(chosen[number]) < wanted:
            return demands[number]
        busy.update(device.id for device in chosen[number])
    return chosen


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"[0-9]{1,9}", version)]
