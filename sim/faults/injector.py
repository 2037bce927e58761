"""The faults that a run draws from. Each method is one step, and chooses its own victims."""

import contextlib
import logging
from random import Random

from fogorch.errors import FogorchError
from fogorch.spec.resources import Resources
from node_agent.runtime.interface import ContainerKey
from node_agent.store.records import RECORDS
from sim.engine import SimEngine
from sim.hardware import Tables
from sim.machine import Machine
from sim.network import NetworkConditions, SlowLink
from sim.pauses import PausableWorld
from sim.releases import NewerRelease, OlderRelease, Release
from sim.stacks import MIB

_FREEZES_S = (1, 6, 9, 15)
_SLOW_BYTES_PER_S = (10_000, 30_000, 200_000)
_ALLOWANCES_BYTES = (20_000, 200_000)
_METER_READ_EVERY_S = 1.0
_DAY_S = 86400

log = logging.getLogger(__name__)


class FaultInjector:
    """`images` are all that users have named so far."""

    def __init__(self, world: PausableWorld, rng: Random, images: list[str]) -> None:
        self.count = 0
        self.lost_volumes: list[tuple[str, ContainerKey]] = []
        self.aims_at_hosts = False
        self._world = world
        self._rng = rng
        self._images = images
        self._heals = 0
        """A fault that goes on by itself ends when this changes."""

    def machine(self) -> Machine:
        machines = list(self._world.machines.values())
        hosts = [
            m for m in machines if self.aims_at_hosts and any(c.running for c in m.engine.containers.values())
        ]
        return self._rng.choice(hosts if hosts and self._rng.random() < 0.6 else machines)

    def strike_soon(self) -> None:
        """Times a fault to hit while a change is being stored, awarded or started."""
        fault = self._rng.choice((self._crash_now, self.isolate))
        self._world.loop.call_later(self._rng.uniform(0, 0.06), fault, self.machine())

    def heal(self) -> None:
        log.info("links, disks, memory, engines and registries are well again, and holds end")
        self._heals += 1
        self._world.heal()
        self._world.network.slow_links.clear()
        if self._rng.random() < 0.5:  # Few commands get through heavy loss, so it must not last a whole run.
            self._world.network.conditions = NetworkConditions()
        for machine in self._world.machines.values():
            machine.store.is_full, machine.meter.load = False, Resources()
            engine = machine.engine
            engine.unpullable.clear()
            engine.pull_delay_s = SimEngine.pull_delay_s
            if engine.frozen:
                engine.resume()
            for key in engine.containers:
                engine.hold(key, is_held=False)

    def stop(self) -> None:
        world = self._world
        world.run_for(0.1)  # A timed crash may still be due.
        self.heal()
        world.network.conditions = NetworkConditions()
        world.thaw()
        for machine in (m for m in world.machines.values() if m.release is OlderRelease):
            self._install(machine, Release)
        world.start()
        log.info("all faults have stopped")

    # Agents and machines.

    def crash(self) -> None:
        machine = self.machine()
        if self._rng.random() < 0.15:
            self._note(f"the agent of {machine.name} stops")
            self._world.stop_agent(machine.name)
        else:
            self._crash_now(machine)

    def restart(self) -> None:
        if down := [m for m in self._world.machines.values() if not m.agent or m.engine.halted]:
            machine = self._rng.choice(down)
            log.info("%s starts", machine.name)
            self._world.start(machine.name)

    def pause(self) -> None:
        machine, duration_s = self.machine(), self._rng.choice(_FREEZES_S)
        self._note(f"the agent of {machine.name} is frozen for {duration_s} s")
        self._world.pause(machine.name, duration_s)

    def upgrade(self) -> None:
        """A node of the older release gets this one. Failing that, some node gets a newer one."""
        old = [machine for machine in self._world.machines.values() if machine.release is OlderRelease]
        machine = old[0] if old else self.machine()
        self._install(machine, Release if old else NewerRelease)
        self._world.start(machine.name)

    def break_machine(self) -> None:
        machine = self.machine()
        engine = machine.engine
        match self._rng.choice(("disk", "engine", "frozen", "registry", "memory", "container")):
            case "disk":
                self._note(f"the disk of {machine.name} fills up")
                machine.store.is_full = True
            case "engine":
                self._note(f"the engine of {machine.name} dies")
                engine.halt()
            case "frozen":
                self._note(f"the engine of {machine.name} is frozen")
                engine.freeze()
            case "registry":
                self._note(f"{machine.name} cannot pull")
                engine.unpullable.update(self._images)
            case "memory":
                self._note(f"other programs take the memory of {machine.name}")
                free_bytes = self._rng.choice((16, 48)) * MIB
                machine.meter.load = Resources(memory_bytes=machine.meter.capacity.memory_bytes - free_bytes)
            case _ if engine.containers:
                key = self._rng.choice(sorted(engine.containers))
                self._note(f"{key} crashes on {machine.name}")
                engine.exit(key, 1)

    def fill_all_disks(self) -> None:
        self._note("every disk fills up")
        for machine in self._world.machines.values():
            machine.store.is_full = True

    def spoil_pulls(self) -> None:
        for machine in self._some_machines():
            if self._rng.random() < 0.5:
                self._note(f"{machine.name} cannot pull")
                machine.engine.unpullable.update(self._images)
            else:
                self._note(f"{machine.name} pulls slowly")
                machine.engine.pull_delay_s = (5, 60)

    def hold(self) -> None:
        machine = self.machine()
        if keys := sorted(key for key, container in machine.engine.containers.items() if container.running):
            key = self._rng.choice(keys)
            self._note(f"{key} holds updates on {machine.name}")
            machine.engine.hold(key)

    def lose_volume(self) -> None:
        """As `docker rm --force` and `docker volume rm` would."""
        machine = self.machine()
        engine = machine.engine
        keys = sorted(
            key for key, container in engine.containers.items() if container.running and container.volumes
        )
        if keys and not engine.frozen:
            key = self._rng.choice(keys)
            (volume,) = engine.containers[key].volumes.values()
            self._note(f"the volume {volume} vanishes from {machine.name}")
            with contextlib.suppress(FogorchError):  # A timed fault may take the engine down.
                self._world.complete(engine.remove(key))
                engine.volumes.discard(volume)
                self.lost_volumes.append((machine.name, key))

    def damage_state(self, machine: Machine, copies: list[Tables]) -> None:
        """It spares each record that a peer lacks, since a promise that rests on one disk goes with that."""
        rng, now = self._rng, machine.store.copy()
        how = rng.choice(("all", "some", "the latest"))
        self._note(f"{machine.name} loses {how} of its state")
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

    def destroy_all_but_one(self) -> None:
        """The others get new disks. The survivor is left switched off."""
        world, survivor = self._world, self._rng.choice(list(self._world.machines.values())[1:])
        self._note(f"every disk is lost, but for that of {survivor.name}, which is off")
        for machine in world.machines.values():
            machine.power_off()
            if machine is not survivor:
                machine.replace_disk()
        world.start(*(name for name in world.machines if name != survivor.name))

    # Links.

    def isolate(self, machine: Machine | None = None) -> None:
        name = (machine or self.machine()).name
        self._note(f"{name} is cut from all others")
        self._world.partition([name], self._world.machines.keys() - {name})

    def partition(self) -> None:
        names = self._rng.sample(list(self._world.machines), len(self._world.machines))
        size = self._rng.randint(1, len(names) - 1)
        one, other = names[:size], names[size:]
        self._world.heal()
        match self._rng.choice(("clean", "clean", "one way", "partial")):
            case "clean":
                self._note(f"{one} are cut from {other}")
                self._world.partition(one, other)
            case "one way":
                self._note(f"{one} cannot send to {other}")
                self._world.network.cuts.update((source, target) for source in one for target in other)
            case _:
                self._note(f"{one} are cut from {other[1:]}, and {other[0]} reaches all")
                self._world.partition(one, other[1:])

    def change_conditions(self) -> None:
        rng = self._rng
        delay_s = (0.0005, rng.choice((0.003, 0.003, 0.1, 1.0)))
        conditions = NetworkConditions(delay_s, rng.choice((0, 0.05, 0.3)), rng.choice((0, 0.2)))
        self._world.network.conditions = conditions
        self._note(str(conditions))

    def slow_link(self) -> None:
        site, bytes_per_s = self._site(), self._rng.choice(_SLOW_BYTES_PER_S)
        self._note(f"the link of {site} carries {bytes_per_s} bytes a second")
        self._world.network.slow_down(site, bytes_per_s)

    def meter_link(self) -> None:
        """Once its allowance is used up, the link is cut."""
        site, allowance, heals = self._site(), self._rng.choice(_ALLOWANCES_BYTES), self._heals
        self._note(f"the link of {site} may carry {allowance} more bytes")

        def read_meter(link: SlowLink) -> None:
            if heals == self._heals and link.carried_bytes < allowance:
                self._world.loop.call_later(_METER_READ_EVERY_S, read_meter, link)
            elif heals == self._heals:
                self._set_link(site, is_up=False)

        read_meter(self._world.network.slow_down(site, max(_SLOW_BYTES_PER_S)))

    def flap_link(self) -> None:
        site, heals = self._site(), self._heals
        down_s, up_s = self._rng.choice((1, 4, 10)), self._rng.choice((2, 10))
        self._note(f"the link of {site} is down for {down_s} s of every {down_s + up_s}")

        def flip(is_up: bool) -> None:
            if heals == self._heals:
                self._set_link(site, is_up=is_up)
                self._world.loop.call_later(up_s if is_up else down_s, flip, not is_up)

        flip(False)

    def stay_away_for_days(self) -> None:
        """Days take too long to simulate, so every agent is frozen through them while the clocks go on."""
        world, site, days = self._world, self._site(), self._rng.choice((2, 9))
        self._note(f"{site} are cut off for {days} days")
        self._set_link(site, is_up=False)
        world.run_for(1.2 * world.settings.timing.zone_grace_s)
        self._heals += 1
        for name in world.machines:
            world.pause(name, days * _DAY_S)
        world.thaw()

    def _site(self) -> list[str]:
        """A whole zone, or one node if there is only one zone."""
        machines, chosen = self._world.machines.values(), self.machine()
        zone = [machine.name for machine in machines if machine.identity.zone == chosen.identity.zone]
        return zone if len(zone) < len(machines) else [chosen.name]

    def _set_link(self, site: list[str], *, is_up: bool) -> None:
        world, others = self._world, self._world.machines.keys() - {*site}
        assert world.safety
        world.safety.outages.look()
        cuts = {pair for one in site for other in others for pair in ((one, other), (other, one))}
        (world.network.cuts.difference_update if is_up else world.network.cuts.update)(cuts)

    def _some_machines(self) -> list[Machine]:
        machines = list(self._world.machines.values())
        return self._rng.sample(machines, self._rng.randint(1, len(machines) - 1))

    def _crash_now(self, machine: Machine) -> None:
        if self._rng.random() < 0.5:
            self._note(f"the agent of {machine.name} is killed")
            machine.kill_agent()
        else:
            self._note(f"{machine.name} loses power")
            machine.power_off()

    def _install(self, machine: Machine, release: type[Release]) -> None:
        self._note(f"{machine.name} gets {'a newer' if release is NewerRelease else 'this'} release")
        machine.kill_agent()
        machine.release = release

    def _note(self, what: str) -> None:
        self.count += 1
        log.info("%s", what)
