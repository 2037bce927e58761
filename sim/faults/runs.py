"""The kinds of fault run: which steps each draws from, and what must hold at its end."""

import contextlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random

from sim import recovery
from sim.checks.violations import ViolationError
from sim.faults.injector import FaultInjector
from sim.faults.user import STACKS, RandomUser
from sim.pauses import PausableWorld
from sim.releases import OlderRelease
from sim.safety import Safety
from sim.stacks import FAILS_AFTER_S, MIB, compose_of, group_of_one, run_image
from sim.world import SMALL_BOX, World

Steps = dict[Callable[[], object], float]
"""Each with its weight."""

_QUIET_S = 10
_USED = {"cpu": 0, "memory": 32 * MIB}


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
    lease. Otherwise every third seed is about updates, and one in thirty about a restore. With `amnesia`, one
    node also loses its state from time to time.
    """
    with contextlib.closing(PausableWorld(seed, encoded=not fence)) as world:
        watch(world)
        try:
            kind = (
                _FenceRun
                if fence
                else _UpdateRun
                if seed % 3 == 2
                else _RestoreRun
                if seed % 30 == 7
                else _Run
            )
            return kind(world, seed, zones).play(amnesia=amnesia)
        except Exception as failure:
            cause = failure if isinstance(failure, ViolationError) else repr(failure)
            given = {f" --zones {zones}": zones > 1, " --fence": fence, " --amnesia": amnesia}
            flags = "".join(flag for flag, is_given in given.items() if is_given)
            replay = f"fogorch sim faults --seed {seed}{flags} --verbose"
            message = f"seed {seed} at {world.now:.3f} s: {cause}; replay it with `{replay}`"
            raise ViolationError(message) from failure


class _Run:
    most_nodes, step_count = 7, 50
    pauses_s: tuple[float, ...] = (0.001, 0.01, 0.05, 0.3, 1, 3, 8)
    older_nodes = 0.15
    """The share of runs in which a node of the older release may join."""

    def __init__(self, world: PausableWorld, seed: int, zones: int) -> None:
        self._world = world
        self._seed = seed
        rng = self._rng = Random(f"faults {seed}")
        self._zones, images = [f"z{number}" for number in range(zones)], ["app:0"]
        for number in range(rng.randint(3, self.most_nodes) + zones - 1):
            capacity = replace(SMALL_BOX, memory_bytes=rng.choice((512, 1024, 2048)) * MIB)
            machine = world.add(f"n{number}", capacity, zone=self._zones[number % zones])
            machine.engine.behaviour, machine.meter.behaviour = (
                partial(run_image, machine.engine),
                lambda _: _USED,
            )
        if rng.random() < self.older_nodes and len(world.machines) > zones + 2:
            machine.release = OlderRelease
        self._faults = FaultInjector(world, rng, images)
        self._user = RandomUser(world, rng, self._faults, self._zones, images)
        self._safety = Safety(world, is_fault_run=True)

    def play(self, *, amnesia: bool) -> Outcome:
        world, faults = self._world, self._faults
        world.start(
            *(name for name, machine in world.machines.items() if machine.release is not OlderRelease)
        )
        world.run_for(_QUIET_S if len(self._zones) > 1 else 0)
        recovery.settle(world)
        steps = self._begin()
        if amnesia:
            victim = faults.machine()
            steps[partial(faults.damage_state, victim, [victim.store.copy()])] = 3
        self._take(steps, self.step_count)
        faults.stop()
        recovery_s = recovery.settle(world)
        # A bad version may have only just started, and zones may yet act on what they last heard.
        world.run_for(_QUIET_S if len(self._zones) > 1 else 2 * FAILS_AFTER_S)
        recovery.settle(world)
        recovery.stay_quiet(self._safety, _QUIET_S)
        recovery.settle(world)
        counts = (len(world.machines), faults.count, self._user.acknowledged, self._safety.fencing.handovers)
        return Outcome(self._seed, *counts, round(world.now, 3), round(recovery_s, 3), world.history_digest)

    def _take(self, steps: Steps, count: int) -> None:
        for step in self._rng.choices(list(steps), list(steps.values()), k=count):
            step()
            self._world.run_for(self._rng.choice(self.pauses_s))

    def _begin(self) -> Steps:
        user, faults = self._user, self._faults
        return {
            user.deploy: 6,
            user.scale: 2,
            user.move: 3,
            user.remove: 1.5,
            user.accept_loss: 0.5,
            faults.crash: 3,
            faults.restart: 5,
            faults.pause: 2,
            faults.partition: 2,
            faults.heal: 4,
            faults.change_conditions: 1.5,
            faults.break_machine: 2,
            faults.lose_volume: 0.5,
            faults.fill_all_disks: 0.2,
            faults.upgrade: 0.5,
        } | self._bad_links(0.4)

    def _bad_links(self, weight: float) -> Steps:
        faults = self._faults
        usual = (faults.slow_link, faults.meter_link, faults.flap_link, faults.spoil_pulls, faults.hold)
        return {**dict.fromkeys(usual, weight), faults.stay_away_for_days: weight / 3}


class _UpdateRun(_Run):
    """One stack is updated again and again, with time to finish and with few faults."""

    most_nodes, step_count, pauses_s = 5, 16, (0.3, 2, 5, 10, 20, 40)

    def _begin(self) -> Steps:
        user, faults = self._user, self._faults
        user.ports, user.timed_faults = (0, 0, 0, 0, 8080, 8081), 0.05
        self._groups = {kind: user.group(kind) for kind in ("web", "db", "probe", "log", "shop")}
        user.submit(STACKS[0], list(self._groups.values()))
        self._world.run_for(_QUIET_S)
        return {
            self._update: 10,
            user.scale: 1,
            user.accept_loss: 1,
            faults.crash: 0.5,
            faults.restart: 2,
            faults.isolate: 0.5,
            faults.heal: 3,
            faults.break_machine: 0.5,
            faults.lose_volume: 0.5,
            faults.upgrade: 0.5,
        } | self._bad_links(0.4)

    def _update(self) -> None:
        kind = self._rng.choice(("web", *self._groups))
        self._groups[kind] = self._user.group(kind)
        self._user.submit(STACKS[0], list(self._groups.values()))


class _RestoreRun(_Run):
    """All disks but one are lost some time after a backup. The survivor returns after the restore.

    Its stacks have no data, since a restore promises nothing of volumes.
    """

    step_count, older_nodes = 20, 0

    def _begin(self) -> Steps:
        world, user, faults = self._world, self._user, self._faults
        steps: Steps = {
            self._deploy: 6,
            faults.crash: 1,
            faults.restart: 3,
            faults.isolate: 1,
            faults.heal: 2,
        }
        with tempfile.TemporaryDirectory() as folder:
            path, user.timed_faults = Path(folder, "backup"), 0
            self._take({self._deploy: 1}, 3)
            if not user.back_up(path):
                raise ViolationError("a fleet without faults could not be backed up")
            self._take(steps, self.step_count)
            faults.stop()
            faults.destroy_all_but_one()
            self._safety.users.note_disaster()
            world.run_for(2 * world.settings.timing.settle_s)
            if not user.restore(path):
                raise ViolationError("the backup could not be restored")
        for stack in STACKS:  # From a laptop that remembers none of the versions that the backup lacks.
            self._deploy(stack, by_owner=False)
        return steps

    def _deploy(self, stack: str = "", *, by_owner: bool = True) -> None:
        groups = [self._user.group(kind) for kind in ("web", "probe")]
        self._user.submit(stack or self._rng.choice(STACKS), groups, by_owner=by_owner)


class _FenceRun(_Run):
    most_nodes, step_count, pauses_s, older_nodes = 5, 14, (0.01, 0.3, 2, 5, 8, 11), 0

    def _begin(self) -> Steps:
        user, faults, client = self._user, self._faults, self._world.client()
        client.wait(client.deploy(compose_of(STACKS[0], group_of_one("solo", is_fenced=True)), pin=False))
        faults.aims_at_hosts = True
        return {
            lambda: user.submit(STACKS[0], [user.group("solo")]): 1,
            user.move: 1,
            faults.crash: 3,
            faults.restart: 5,
            faults.pause: 3,
            faults.partition: 2,
            faults.isolate: 1,
            faults.heal: 3,
            faults.change_conditions: 1,
            faults.break_machine: 1,
            faults.slow_link: 0.5,
            faults.flap_link: 0.5,
        }
