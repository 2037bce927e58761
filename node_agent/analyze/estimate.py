"""From a radar chart and declared figures to what a node sets aside."""

from fogorch.core.resources import AXES, Resources
from fogorch.core.stack import Group, Service

_LEVEL_0 = (1000 / 128, 16 * 2**20, 64 * 2**20, 8000, 8000)
_STEP = 4
_DEFAULT_LEVEL = 1


def reservation(group: Group) -> Resources:
    return sum(map(service_reservation, group.services), Resources())


def service_reservation(service: Service) -> Resources:
    amounts = []
    for axis, unit, declared, limit in zip(AXES, _LEVEL_0, service.reservations, service.limits, strict=True):
        # The default level is a guess for when the provider says nothing, and a declared figure says more.
        guess = (
            0
            if declared and axis not in service.radar
            else unit * _STEP ** service.radar.get(axis, _DEFAULT_LEVEL)
        )
        amounts.append(max(declared, int(min(guess, limit or guess))))
    return Resources(*amounts)
