"""A service as the estimator sees it: its chart, and the three names under which its use is remembered."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from fogorch.codec import wire
from fogorch.learning.arrays import Mask
from fogorch.learning.estimator.charts import Chart
from fogorch.learning.profiles import Profile
from fogorch.records.requests import Request, request_key
from fogorch.security.identity import Role
from fogorch.spec.names import owner_of
from fogorch.spec.stack import Group, Service
from node_agent.store.records import RecordStore

_MAX_CACHED = 1024


@dataclass(frozen=True, slots=True, eq=False)
class ServiceSpec:
    """`names` is a profile with no figures."""

    group: str
    service: Service
    chart: Chart
    names: Profile
    is_charted_by_limits: bool
    is_on_trial: bool = False
    """It starts although its few peers say that it does not fit, so their word does not count."""

    def without_limits_as_chart(self, axes: Mask) -> "ServiceSpec":
        levels = np.where(axes, Chart.as_written(self.service).levels, self.chart.levels)
        return replace(self, chart=self.chart._replace(levels=levels))


def spec_of(stack: str, owner: str, group: str, service: Service) -> ServiceSpec:
    """Another tag or environment is still the same service. Another command, chart or limit is not."""
    repository, _, name = service.image.partition("@")[0].rpartition("/")
    image = f"{repository}/{name.partition(':')[0]}"
    identifying = Service(
        service.name, image, service.command, service.entrypoint, limits=service.limits, radar=service.radar
    )
    identity = hashlib.sha256(
        f"{owner}/".encode() + wire.encode(replace(identifying, name="any"))
    ).hexdigest()
    names = Profile(
        stack, service.name, wire.digest(identifying), identity=identity[:32], version=wire.digest(service)
    )
    chart = Chart.of(service)
    return ServiceSpec(
        group, service, chart, names, bool(np.isfinite(chart.levels).sum() > len(service.radar))
    )


class Specs:
    """The owner is part of an identity, so that no decoy changes what is expected of another's image."""

    def __init__(self, records: RecordStore) -> None:
        self._records = records
        self._cached: dict[tuple[str, str, str], tuple[ServiceSpec, ...]] = {}

    def of(self, stack: str, group: Group) -> tuple[ServiceSpec, ...]:
        key = (stack, owner := self._owner(stack), group.revision)
        if key not in self._cached:
            if len(self._cached) >= _MAX_CACHED:
                self._cached.clear()
            self._cached[key] = tuple(spec_of(stack, owner, group.name, each) for each in group.services)
        return self._cached[key]

    def forget(self) -> None:
        self._cached = {}

    def _owner(self, stack: str) -> str:
        """The provider that may change the stack. All stacks that only administrators may have one owner."""
        name, request = owner_of(stack), self._records.get(Request, request_key(stack))
        is_providers = self._records.provider(name) or (request and request.author.role is Role.PROVIDER)
        return name if is_providers else ""
