"""The changes that users make in a fault run. Each method is one step."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

from fogorch.client import Client, FogorchError
from fogorch.spec.stack import Group, Mount, MountKind, OnFailure, Pace, Service
from sim.faults.injector import FaultInjector
from sim.stacks import compose_of, group_of_one
from sim.world import World

STACKS = ("alpha", "beta", "gamma")
_GLOBAL = ("probe", "log")
_WITH_DATA = ("db", "log", "shop")
_PROGRAMS = {"app": 8, "crashes": 1, "sickens": 1}
_HEALTH_CHECK = {"healthcheck": '{"test": ["CMD", "true"]}'}
_SECRET_SIZES_BYTES = (20, 100_000)
_PASSPHRASE = "not a secret"

log = logging.getLogger(__name__)


class RandomUser:
    """`timed_faults` is the share of changes that a fault is timed to hit."""

    ports: Sequence[int] = (0, 0, 8080, 8081)
    timed_faults = 0.4

    def __init__(
        self, world: World, rng: Random, faults: FaultInjector, zones: Sequence[str], images: list[str]
    ) -> None:
        self.acknowledged = 0
        self._world = world
        self._rng = rng
        self._faults = faults
        self._zones = zones
        self._images = images
        self._secrets: dict[str, bytes] = {}

    def deploy(self) -> None:
        rng = self._rng
        groups = [self.group(kind) for kind in ("web", "db", "probe") if rng.random() < 0.6]
        groups = groups or [self.group("web")]
        groups += [self.group(kind) for kind in ("solo", "log", "shop") if rng.random() < 0.2]
        self.submit(rng.choice(STACKS), groups)

    def submit(self, stack: str, groups: Sequence[Group], *, by_owner: bool = True) -> bool:
        compose = replace(compose_of(stack, *groups), blobs=self._secrets)
        shape = ", ".join(f"{g.name} x{g.replicas} {g.services[0].image}" for g in groups)
        home = self._zones[STACKS.index(stack) % len(self._zones)]
        what = f"deploy {stack} ({shape})"
        return self._act(what, lambda client: client.deploy(compose, zone=home, pin=False), not by_owner)

    def group(self, kind: str) -> Group:
        """A `shop` has a second service, which may take over its port."""
        rng = self._rng
        group = group_of_one(
            kind,
            replicas=1 if kind in _GLOBAL else rng.randint(1, 4 if kind == "web" else 2),
            image=self._image(),
            memory_mib=rng.choice((0, 64, 128, 400)),
            port=rng.choice(self.ports),
            has_data=kind in _WITH_DATA,
            everywhere=kind in _GLOBAL,
            is_fenced=kind == "solo",
        )
        services = [self._with_secrets(replace(group.services[0], options=rng.choice(({}, _HEALTH_CHECK))))]
        if kind == "shop":
            services.append(Service("proxy", self._images[0]))
            if rng.random() < 0.5:
                services = [replace(services[0], ports=()), replace(services[1], ports=services[0].ports)]
        update = replace(
            self._pace(),
            on_failure=rng.choice((OnFailure.ROLLBACK, *OnFailure)),
            starts_first=kind == "web" and rng.random() < 0.3,
        )
        group = replace(group, services=tuple(services), update=update, rollback=self._pace())
        if len(self._zones) == 1 or group.everywhere or group.is_fenced:
            return group
        return replace(group, spreads=rng.random() < 0.5, outlives_zone=kind == "web" and rng.random() < 0.5)

    def scale(self) -> None:
        stack, service = self._target()
        wish = {service: self._rng.randint(0, 4)}
        self._as_anyone(f"scale {stack} {wish}", lambda client: client.scale(stack, wish))

    def move(self) -> None:
        (stack, service), to = self._target(), self._rng.choice((None, self._faults.machine().name))
        back = self._rng.random() < 0.5
        self._as_anyone(
            f"move {stack} {service} to {to or 'any node'}{' --use-existing' if back else ''}",
            lambda client: client.move(stack, service, replica=0, to=to, allow_empty=True, use_existing=back),
        )

    def remove(self) -> None:
        (stack, _), volumes = self._target(), self._rng.random() < 0.5
        what = f"rm {stack}{' --volumes' if volumes else ''}"
        self._as_anyone(what, lambda client: client.remove(stack, volumes=volumes))

    def accept_loss(self) -> None:
        if self._faults.lost_volumes:
            node, (stack, service, replica) = self._faults.lost_volumes.pop()
            self._as_anyone(
                f"accept the loss of {stack}/{service}/{replica} on {node}",
                lambda client: client.move(stack, service, replica=replica, to=node, allow_empty=True),
            )

    def back_up(self, path: Path) -> bool:
        return self._act("back up", lambda client: client.back_up(path, _PASSPHRASE))

    def restore(self, path: Path) -> bool:
        return self._act("restore", lambda client: client.restore(path, _PASSPHRASE))

    def _image(self) -> str:
        """Mostly returns a new image, which is then also missing for nodes that cannot pull."""
        if self._rng.random() < 0.2:
            return self._rng.choice(self._images)
        (program,) = self._rng.choices(list(_PROGRAMS), list(_PROGRAMS.values()))
        self._images.append(f"{program}:{len(self._images)}")
        for machine in self._world.machines.values():
            if machine.engine.unpullable:
                machine.engine.unpullable.add(self._images[-1])
        return self._images[-1]

    def _with_secrets(self, service: Service) -> Service:
        """They go by the image, since the checks tell versions apart by that."""
        own = Random(service.image)
        if own.random() < 0.5:
            service = replace(service, environment={"PASSWORD": own.randbytes(8).hex()})
        if own.random() < 0.2:
            self._secrets[service.image] = own.randbytes(own.choice(_SECRET_SIZES_BYTES))
            secret = Mount(MountKind.SECRET, "key", "/run/secrets/key", True, service.image)
            service = replace(service, mounts=(*service.mounts, secret))
        return service

    def _pace(self) -> Pace:
        return Pace(self._rng.choice((1, 1, 2, 0)), self._rng.choice((0, 0, 4)), monitor_s=1)

    def _target(self) -> tuple[str, str]:
        """A stack and a service: one that has a container somewhere, if there is any."""
        keys = sorted(key for machine in self._world.machines.values() for key in machine.engine.containers)
        return self._rng.choice(
            [key[:2] for key in keys if key.service not in _GLOBAL] or [(STACKS[0], "web")]
        )

    def _as_anyone(self, what: str, act: Callable[[Client], object]) -> None:
        self._act(what, act, self._rng.random() < 0.3)

    def _act(self, what: str, act: Callable[[Client], object], is_second_user: bool = False) -> bool:
        """Returns whether it was acknowledged. A second user knows only what its node knows."""
        running = [name for name, machine in self._world.machines.items() if machine.agent]
        if not running:
            return False
        via = self._rng.choice(running)
        if self._rng.random() < self.timed_faults:
            self._faults.strike_soon()
        log.info("%s through %s%s", what, via, ", by a second user" if is_second_user else "")
        try:
            answer = act(self._world.client(via, forgetful=is_second_user))
        except FogorchError as error:
            log.info("refused: %s", error)
            return False
        log.info("acknowledged: %s", answer)
        self.acknowledged += 1
        return True
