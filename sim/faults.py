"""A fault run: users change stacks while machines and the network fail at random. Then the faults stop."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from fogorch.client import Client, FogorchError, Receipt
from fogorch.spec.stack import Group, OnFailure, Pace, Service
from node_agent.runtime.interface import ContainerKey
from node_agent.store.records import RECORDS
from sim import recovery
from sim.checks.violations import ViolationError
from sim.hardware import Tables
from sim.machine import Machine
from sim.network import NetworkConditions
from sim.pauses import PausableWorld
from sim.safety import Safety
from sim.stacks import FAILS_AFTER_S, MIB, compose_of, group_of_one, run_image
from sim.world import SMALL_BOX, World

STEPS = 50
_STACKS = ("alpha", "beta", "gamma")
_GLOBAL = ("probe", "log")
_WITH_DATA = ("db", "log", "shop")
_PROGRAMS = {"app": 8, "crashes": 1, "sickens": 1}
_HEALTH_CHECK = {"healthcheck": '{"test": ["CMD", "true"]}'}
_PAUSES_S: tuple[float, ...] = (0.001, 0.01, 0.05, 0.3, 1, 3, 8)
_FREEZES_S = (1, 6, 9, 15)
_QUIET_S = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Outcome:
    seed: int
    nodes: int
    faults: int
    acknowledged: int
    handovers: int
    """How often a fenced replica started on another node than before."""
    simulated_s: float
    recovery_s: float
    history_digest: str


def run_faults(
    seed: int,
    zones: int = 1,
    watch: Callable[[World], None] = lambda _: None,
    *,
    fence: bool = False,
    amnesia: bool = False,
) -> Outcome:
    """Raises `ViolationError`, with the command that replays the run, at the first breach.

    With `fence` there is one fenced stack, and faults are aimed at its hosts and last about as long as a
    lease. Otherwise every third seed is about updates. With `amnesia`, one node also loses its state from
    time to time.
    """
    with contextlib.closing(PausableWorld(seed, encoded=not fence)) as world:
        watch(world)
        try:
            kind = _FenceRun if fence else _UpdateRun if seed % 3 == 2 else _Run
            return kind(world, seed, zones).play(amnesia=amnesia)
        except Exception as failure:
            cause = failure if isinstance(failure, ViolationError) else repr(failure)
            given = {f" --zones {zones}": zones > 1, " --fence": fence, " --amnesia": amnesia}
            flags = "".join(flag for flag, is_given in given.items() if is_given)
            replay = f"fogorch sim faults --seed {seed}{flags} --verbose"
            message = f"seed {seed} at {world.now:.3f} s: {cause}; replay it with `{replay}`"
            raise ViolationError(message) from failure


class _Run:
    most_nodes, step_count, pauses_s = 7, STEPS, _PAUSES_S
    ports: tuple[int, ...] = (0, 0, 8080, 8081)
    timed_faults = 0.4
    """The share of changes that a fault is timed to hit."""

    def __init__(self, world: PausableWorld, seed: int, zones: int) -> None:
        self._world = world
        self._seed = seed
        self._rng = Random(f"faults {seed}")
        self._faults = self._acknowledged = 0
        self._zones = [f"z{number}" for number in range(zones)]
        for number in range(self._rng.randint(3, self.most_nodes) + zones - 1):
            capacity = replace(SMALL_BOX, memory_bytes=self._rng.choice((512, 1024, 2048)) * MIB)
            engine = world.add(f"n{number}", capacity, zone=self._zones[number % zones]).engine
            engine.behaviour = partial(run_image, engine)
        self._images = ["app:0"]
        self._lost: list[tuple[str, ContainerKey]] = []
        self._safety = Safety(world, is_fault_run=True)

    def play(self, *, amnesia: bool) -> Outcome:
        world, rng = self._world, self._rng
        world.start()
        world.run_for(_QUIET_S if len(self._zones) > 1 else 0)
        recovery.settle(world)
        steps = self._begin()
        if amnesia:
            victim = self._machine()
            steps[partial(self._damage_state, victim, [victim.store.copy()])] = 3
        for step in rng.choices(list(steps), list(steps.values()), k=self.step_count):
            step()
            world.run_for(rng.choice(self.pauses_s))
        self._stop_faults()
        recovery_s = recovery.settle(world)
        # A bad version may have only just started, and zones may yet act on what they last heard.
        world.run_for(_QUIET_S if len(self._zones) > 1 else 2 * FAILS_AFTER_S)
        recovery.settle(world)
        recovery.stay_quiet(self._safety, _QUIET_S)
        recovery.settle(world)
        counts = (len(world.machines), self._faults, self._acknowledged, self._safety.fencing.handovers)
        times_s = (round(world.now, 3), round(recovery_s, 3))
        return Outcome(self._seed, *counts, *times_s, world.history_digest)

    def _begin(self) -> dict[Callable[[], None], float]:
        """Returns the steps to draw from, with their weights."""
        return {
            self._deploy: 6,
            self._scale: 2,
            self._move: 3,
            self._remove: 1.5,
            self._crash: 3,
            self._restart: 5,
            self._pause: 2,
            self._partition: 2,
            self._heal: 3,
            self._change_conditions: 1.5,
            self._break_machine: 1.5,
            self._lose_volume: 0.5,
            self._accept_loss: 0.5,
        }

    def _deploy(self) -> None:
        rng = self._rng
        groups = [self._group(kind) for kind in ("web", "db", "probe") if rng.random() < 0.6]
        groups = groups or [self._group("web")]
        groups += [self._group(kind) for kind in ("solo", "log", "shop") if rng.random() < 0.2]
        self._submit(rng.choice(_STACKS), groups)

    def _submit(self, stack: str, groups: list[Group]) -> None:
        compose = compose_of(stack, *groups)
        shape = ", ".join(f"{g.name} x{g.replicas} {g.services[0].image} {g.revision[:4]}" for g in groups)
        home = self._zones[_STACKS.index(stack) % len(self._zones)]
        what = f"deploy {compose.stack.name} ({shape})"
        self._as_user(what, lambda client: client.deploy(compose, zone=home, pin=False), by_owner=True)

    def _group(self, kind: str) -> Group:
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
        services = [replace(group.services[0], options=rng.choice(({}, _HEALTH_CHECK)))]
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

    def _pace(self) -> Pace:
        return Pace(self._rng.choice((1, 1, 2, 0)), self._rng.choice((0, 0, 4)), monitor_s=1)

    def _scale(self) -> None:
        stack, service = self._target()
        wish = {service: self._rng.randint(0, 4)}
        self._as_user(f"scale {stack} {wish}", lambda client: client.scale(stack, wish))

    def _move(self) -> None:
        (stack, service), to = self._target(), self._rng.choice((None, self._machine().name))
        back = self._rng.random() < 0.5
        self._as_user(
            f"move {stack} {service} to {to or 'any node'}{' --use-existing' if back else ''}",
            lambda client: client.move(stack, service, replica=0, to=to, allow_empty=True, use_existing=back),
        )

    def _remove(self) -> None:
        (stack, _), volumes = self._target(), self._rng.random() < 0.5
        self._as_user(
            f"rm {stack}{' --volumes' if volumes else ''}",
            lambda client: client.remove(stack, volumes=volumes),
        )

    def _target(self) -> tuple[str, str]:
        """A stack and a service: one that has a container somewhere, if there is any."""
        keys = sorted(key for machine in self._world.machines.values() for key in machine.engine.containers)
        return self._rng.choice(
            [key[:2] for key in keys if key.service not in _GLOBAL] or [(_STACKS[0], "web")]
        )

    def _as_user(self, what: str, act: Callable[[Client], Receipt], *, by_owner: bool = False) -> None:
        """Often a fault is timed to hit while the change is being stored, awarded or started.

        Unless it is `by_owner`, it may come from a second user, who knows only what its node knows.
        """
        rng = self._rng
        running = [name for name, machine in self._world.machines.items() if machine.agent]
        if not running:
            return
        via, is_second_user = rng.choice(running), not by_owner and rng.random() < 0.3
        if rng.random() < self.timed_faults:
            fault = rng.choice((self._crash_now, self._isolate))
            self._world.loop.call_later(rng.uniform(0, 0.06), fault, self._machine())
        log.info("%s through %s%s", what, via, ", by a second user" if is_second_user else "")
        try:
            receipt = act(self._world.client(via, forgetful=is_second_user))
        except FogorchError as error:
            log.info("refused: %s", error)
        else:
            log.info("acknowledged: %s", receipt)
            self._acknowledged += 1

    def _isolate(self, machine: Machine) -> None:
        self._fault(f"{machine.name} is cut from all others")
        self._world.partition([machine.name], self._world.machines.keys() - {machine.name})

    def _crash(self) -> None:
        machine = self._machine()
        if self._rng.random() < 0.15:
            self._fault(f"the agent of {machine.name} stops")
            self._world.stop_agent(machine.name)
        else:
            self._crash_now(machine)

    def _crash_now(self, machine: Machine) -> None:
        if self._rng.random() < 0.5:
            self._fault(f"the agent of {machine.name} is killed")
            machine.kill_agent()
        else:
            self._fault(f"{machine.name} loses power")
            machine.power_off()

    def _damage_state(self, machine: Machine, copies: list[Tables]) -> None:
        """It spares each record that a peer lacks, since a promise that rests on one disk goes with that."""
        rng, now = self._rng, machine.store.copy()
        how = rng.choice(("all", "some", "the latest"))
        self._fault(f"{machine.name} loses {how} of its state")
        self._crash_now(machine)
        left = {} if how == "all" else rng.choice(copies)
        if how == "some":
            left = {
                table: {k: v for k, v in rows.items() if rng.random() < 0.7} for table, rows in now.items()
            }
        peers = [m.store for m in self._world.machines.values() if m.identity.zone == machine.identity.zone]
        rare = {
            key: signed
            for key, signed in now.get(RECORDS, {}).items()
            if not key.startswith("tasks/")
            and (len(peers) == 1 or any(peer.table(RECORDS).get(key) != signed for peer in peers))
        }
        machine.store.damage(left | {RECORDS: left.get(RECORDS, {}) | rare})
        copies.append(now)
        if rng.random() < 0.7:
            self._world.start(machine.name)

    def _pause(self) -> None:
        machine, duration_s = self._machine(), self._rng.choice(_FREEZES_S)
        self._fault(f"the agent of {machine.name} is frozen for {duration_s} s")
        self._world.pause(machine.name, duration_s)

    def _restart(self) -> None:
        down = [
            machine for machine in self._world.machines.values() if not machine.agent or machine.engine.halted
        ]
        if down:
            machine = self._rng.choice(down)
            log.info("%s starts", machine.name)
            self._world.start(machine.name)

    def _partition(self) -> None:
        names = self._rng.sample(list(self._world.machines), len(self._world.machines))
        size = self._rng.randint(1, len(names) - 1)
        one, other = names[:size], names[size:]
        self._world.heal()
        match self._rng.choice(("clean", "clean", "one way", "partial")):
            case "clean":
                self._fault(f"{one} are cut from {other}")
                self._world.partition(one, other)
            case "one way":
                self._fault(f"{one} cannot send to {other}")
                self._world.network.cuts.update((source, target) for source in one for target in other)
            case _:
                self._fault(f"{one} are cut from {other[1:]}, and {other[0]} reaches all")
                self._world.partition(one, other[1:])

    def _heal(self) -> None:
        log.info("partitions heal, disks have room and registries answer")
        self._world.heal()
        for machine in self._world.machines.values():
            machine.store.is_full = False
            machine.engine.unpullable.clear()

    def _change_conditions(self) -> None:
        rng = self._rng
        delay_s = (0.0005, rng.choice((0.003, 0.003, 0.1, 1.0)))
        self._world.network.conditions = NetworkConditions(
            delay_s, rng.choice((0, 0.05, 0.3)), rng.choice((0, 0.2))
        )
        self._fault(str(self._world.network.conditions))

    def _break_machine(self) -> None:
        machine = self._machine()
        match self._rng.choice(("disk", "engine", "registry", "container")):
            case "disk":
                self._fault(f"the disk of {machine.name} fills up")
                machine.store.is_full = True
            case "engine":
                self._fault(f"the engine of {machine.name} dies")
                machine.engine.halt()
            case "registry":
                self._fault(f"{machine.name} cannot pull")
                machine.engine.unpullable.update(self._images)
            case _ if machine.engine.containers:
                key = self._rng.choice(sorted(machine.engine.containers))
                self._fault(f"{key} crashes on {machine.name}")
                machine.engine.exit(key, 1)

    def _lose_volume(self) -> None:
        """As `docker rm --force` and `docker volume rm` would."""
        machine = self._machine()
        engine = machine.engine
        keys = sorted(key for key, c in engine.containers.items() if c.running and key.service in _WITH_DATA)
        if keys:
            key = self._rng.choice(keys)
            (mount,) = engine.launches[key].service.mounts
            self._fault(f"the volume {mount.source} vanishes from {machine.name}")
            with contextlib.suppress(FogorchError):  # A timed fault may take the engine down.
                self._world.complete(engine.remove(key))
                engine.volumes.discard(mount.source)
                self._lost.append((machine.name, key))

    def _accept_loss(self) -> None:
        if self._lost:
            node, (stack, service, replica) = self._lost.pop()
            self._as_user(
                f"accept the loss of {stack}/{service}/{replica} on {node}",
                lambda client: client.move(stack, service, replica=replica, to=node, allow_empty=True),
            )

    def _stop_faults(self) -> None:
        self._world.run_for(0.1)  # A timed crash may still be due.
        self._heal()
        self._world.network.conditions = NetworkConditions()
        self._world.thaw()
        self._world.start()
        log.info("all faults have stopped")

    def _machine(self) -> Machine:
        return self._rng.choice(list(self._world.machines.values()))

    def _fault(self, what: str) -> None:
        self._faults += 1
        log.info("%s", what)


class _UpdateRun(_Run):
    """One stack is updated again and again, with time to finish and with few faults."""

    most_nodes, step_count, pauses_s = 5, 16, (0.3, 2, 5, 10, 20, 40)
    ports = (0, 0, 0, 0, 8080, 8081)
    timed_faults = 0.05

    def _begin(self) -> dict[Callable[[], None], float]:
        self._groups = {kind: self._group(kind) for kind in ("web", "db", "probe", "log", "shop")}
        self._submit(_STACKS[0], list(self._groups.values()))
        self._world.run_for(_QUIET_S)
        return {
            self._update: 10,
            self._scale: 1,
            self._crash: 0.5,
            self._restart: 2,
            lambda: self._isolate(self._machine()): 0.5,
            self._heal: 3,
            self._break_machine: 0.5,
            self._lose_volume: 0.5,
            self._accept_loss: 1,
        }

    def _update(self) -> None:
        kind = self._rng.choice(("web", *self._groups))
        self._groups[kind] = self._group(kind)
        self._submit(_STACKS[0], list(self._groups.values()))


class _FenceRun(_Run):
    most_nodes, step_count, pauses_s = 5, 14, (0.01, 0.3, 2, 5, 8, 11)

    def _begin(self) -> dict[Callable[[], None], float]:
        client = self._world.client()
        client.wait(client.deploy(compose_of(_STACKS[0], group_of_one("solo", is_fenced=True)), pin=False))
        return {
            lambda: self._submit(_STACKS[0], [self._group("solo")]): 1,
            self._move: 1,
            self._crash: 3,
            self._restart: 5,
            self._pause: 3,
            self._partition: 2,
            lambda: self._isolate(self._machine()): 1,
            self._heal: 3,
            self._change_conditions: 1,
            self._break_machine: 1,
        }

    def _machine(self) -> Machine:
        hosts = [
            m for m in self._world.machines.values() if any(c.running for c in m.engine.containers.values())
        ]
        return self._rng.choice(hosts) if hosts and self._rng.random() < 0.6 else super()._machine()
