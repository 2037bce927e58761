"""The reference: Docker Compose, and by hand each thing that fogorch does differently on purpose."""

import json
import os
import shutil
import time
from collections import Counter
from pathlib import Path

from benchmarks import differential_files as files
from benchmarks.differential_files import File
from benchmarks.differential_hosts import POLL_S, Container, Facts, Slot, Stack
from benchmarks.differential_intended import Intended, dropped_sources, made_anew
from benchmarks.differential_steps import Docker, Down, Prune, Reboot, Restart, Scale, Step, Up
from tests.support import compose, hosts
from tests.support.fleet import PATIENCE_S, eventually

_LABEL = "com.docker.compose."


class ComposeStack(Stack):
    def __init__(self, site: hosts.Lan, name: str, used: Counter[Intended]) -> None:
        super().__init__(site, name)
        self.file = File()
        """The latest whose data has not been deleted."""
        self._used = used
        self._replicas: dict[str, int] = {}
        self._stopped: set[Slot] = set()
        self._waiting: set[Slot] = set()
        self._named: set[str] = set()
        self._anonymous: dict[tuple[Slot, str], Path] = {}
        self._run_again: set[Slot] = set()

    def slot_of(self, labels: dict[str, str]) -> Slot:
        return Slot(labels[f"{_LABEL}service"], int(labels[f"{_LABEL}container-number"]) - 1)

    def apply(self, step: Step) -> None:
        """Returns once nothing changes any more."""
        self._run_again = set()
        match step:
            case Up(file):
                self._up(file)
            case Down(volumes):
                self._down(volumes)
            case Scale(service, replicas):
                self._scale(service, replicas)
            case Restart(services):
                self._restart(services)
            case Prune():
                self._prune(step)
            case Reboot() | Docker():
                self._interrupt(step)
        self._start_waiting()
        self._follow_networks()
        containers = self._settle()
        self._stopped -= self._running()
        self._keep_anonymous_volumes(containers)
        if isinstance(step, Up):
            self._check_against_file(containers)

    def has_lost_volume(self, file: File) -> bool:
        """Whether a prune has taken one that the file needs."""
        present = {volume.name.removeprefix(f"{self.name}_") for volume in self.host.docker.volumes.list()}
        return bool(self._named & file.sources - present) or any(
            not folder.exists() and service.storage.get(target) == files.ANONYMOUS
            for (slot, target), folder in self._anonymous.items()
            if (service := file.services.get(slot.service)) and slot.replica < (service.replicas or 1)
        )

    def facts(self, since: float) -> Facts:
        facts = super().facts(since)
        for slot in self._run_again | self._waiting:
            facts.pop((slot, "started"), None)
        facts |= {(slot, "ps"): "stopped" for slot in self._stopped}
        for slot in [slot for slot, fact in facts if fact == "state"]:
            facts[slot, "ps"] = "stopped" if facts[slot, "state"] == "paused" else "running"
            for target, source in self.file.services[slot.service].mounts.items():
                marks = facts[slot, target]
                own = [mark for mark in marks if mark.endswith(f".{slot.replica}")]
                if source in files.VOLUMES and own != marks:
                    self._used[Intended.VOLUME_PER_REPLICA] += 1
                    facts[slot, target] = own
        return facts

    def _run(self, *words: str) -> None:
        done = self.host.run(
            [compose.program(), "--progress=plain", *words],
            cwd=self.project,
            env={"PATH": os.environ["PATH"], "HOME": str(self.root)},
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        if done.returncode:
            raise RuntimeError(f"Compose's own `{' '.join(words)}` failed: {done.stderr.splitlines()[-1]}")

    def _up(self, file: File) -> None:
        document = file.document(self.name, self.root)
        for name, entry in document["services"].items():
            entry.setdefault("restart", "always")
            if "network_mode" in entry:
                entry["network_mode"] = f"service:{file.services[name].network_of}"
        (self.project / "compose.yaml").write_text(json.dumps(document))
        self.build(file)
        self.check_out(files.READ_ONLY, file.checkout)
        if files.RELATIVE in file.sources:
            self._used[Intended.RELATIVE_MOUNT_COPIED] += file.checkout != self.file.checkout
            self.check_out(files.RELATIVE, file.checkout, keeps_files=True)
        # Compose fails if a container name passes from one service to another.
        owners = {service.container_name: name for name, service in file.services.items()}
        for slot, container in self.containers().items():
            if owners.get(container.name, slot.service) != slot.service:
                self._command("rename", container)
        for name in sorted(file.services.keys() & self._replicas.keys()):
            if dropped_sources(self.file, file, name):
                self._used[Intended.SOURCE_NOT_INHERITED] += 1
                followers = {each for each, service in file.services.items() if name in service.follows}
                for slot, container in self.containers().items():
                    if slot.service == name:
                        self.api.remove_container(container.id, force=True)
                    elif slot.service in followers:  # As Compose does when it removes that one itself.
                        self.api.stop(container.id)
        self._run("up", "--detach", "--remove-orphans", "--pull=never")
        for name in file.services.keys() - made_anew(self.file, file):
            if file.services[name].is_one_shot and self._replicas.get(name):
                self._used[Intended.ONE_SHOT_STAYS_DONE] += 1
                self._run_again.add(Slot(name, 0))
        self.file, self._stopped, self._waiting = file, set(), set()
        self._named |= file.sources.intersection(files.VOLUMES)
        self._replicas = {name: service.replicas or 1 for name, service in file.services.items()}

    def _down(self, volumes: bool) -> None:
        self._run("down", "--remove-orphans", *(["--volumes"] if volumes else []))
        self._stopped, self._waiting, self._replicas = set(), set(), {}
        if volumes:
            if self.api.prune_volumes()["VolumesDeleted"] or (self.project / files.RELATIVE).exists():
                self._used[Intended.ALL_DATA_DELETED] += 1
            shutil.rmtree(self.project / files.RELATIVE, ignore_errors=True)
            self.file, self._named, self._anonymous = File(), set(), {}

    def _scale(self, service: str, replicas: int) -> None:
        group = self.file.group(service)
        self._used[Intended.GROUP_SCALED] += len(group) > 1
        added = {Slot(name, number) for name in group for number in range(self._replicas[name], replicas)}
        self._replicas |= dict.fromkeys(group, replicas)
        self._stopped = {slot for slot in self._stopped if slot.replica < self._replicas[slot.service]}
        self._create(group, "--no-recreate")
        self._waiting |= added

    def _restart(self, services: tuple[str, ...]) -> None:
        present = {slot.service for slot in self.containers()}
        if pruned := [name for name, count in self._replicas.items() if count and name not in present]:
            self._used[Intended.PRUNED_CONTAINER_REMADE] += 1
            pruned += [name for name in present if self.file.services[name].network_of in pruned]
            self._create(pruned, "--force-recreate")
        self._run("restart", *services)
        for slot, container in self.containers().items():
            if slot.service in pruned and container.state["Status"] == "created":
                self.api.remove_container(container.id)

    def _prune(self, step: Prune) -> None:
        self.disturb(step)
        # Compose fails on a stopped container whose network has gone, so a user must remove that too.
        if not self.api.networks(filters={"type": "custom"}):
            self.api.prune_containers()

    def _interrupt(self, step: Reboot | Docker) -> None:
        began_at, before = time.time(), self._running()
        self.disturb(step)
        containers = self._settle()
        lost = before - self._running()
        match step:
            case Docker("stop"):
                self._stopped |= lost
            case Docker("kill" | "rm") | Reboot():
                self._used[Intended.HEALED] += bool(lost)
                self._waiting |= lost
            case Docker("crash", service):
                self._used[Intended.KEPT_RUNNING] += not self.file.services[service].restart
            case _:
                return
        if isinstance(step, Reboot):
            for slot in self._stopped:
                if self.file.services[slot.service].restart in ("", "always"):
                    self._used[Intended.PRUNED_CONTAINER_REMADE] += slot not in containers
                    self._waiting.add(slot)
            self._stopped -= self._waiting
        for slot in self._in_order(self._running()):
            if containers[slot].started_at > began_at and self._must_wait(slot):
                self.api.stop(containers[slot].id)
                self._waiting.add(slot)

    def _running(self) -> set[Slot]:
        return {slot for slot, container in self.containers().items() if container.is_up}

    def _in_order(self, slots: set[Slot]) -> list[Slot]:
        return sorted(slots, key=lambda slot: self.file.start_order.index(slot.service))

    def _must_wait(self, slot: Slot) -> bool:
        service, running = self.file.services[slot.service], self._running()
        for name, dependency in service.depends_on.items():
            is_beside = name in self.file.group(slot.service)
            copies = {Slot(name, n) for n in ([slot.replica] if is_beside else range(self._replicas[name]))}
            has_ended = dependency.condition != "healthy" and not copies <= self._stopped | self._waiting
            is_needed = name == service.network_of or (dependency.required and not has_ended)
            if is_needed and copies and copies.isdisjoint(running):
                self._used[Intended.DEPENDENCY_AWAITED] += 1
                return True
        return False

    def _create(self, services: list[str], flag: str) -> None:
        scales = (f"--scale={name}={self._replicas[name]}" for name in services)
        self._run("up", "--no-start", "--no-deps", "--pull=never", flag, *scales, *services)

    def _start_waiting(self) -> None:
        for slot in self._in_order(self._waiting):
            if not self._must_wait(slot):
                self._waiting.remove(slot)
                if slot not in self._running():
                    is_borrower = self.file.services[slot.service].network_of
                    if is_borrower or slot not in self.containers():
                        self._create([slot.service], "--force-recreate" if is_borrower else "--no-recreate")
                    self.api.start(self.containers()[slot].id)

    def _follow_networks(self) -> None:
        containers = self.containers()
        for slot, container in containers.items():
            lender = containers.get(Slot(self.file.services[slot.service].network_of, slot.replica))
            is_running = container.state["Status"] == "running"
            if is_running and lender and lender.is_up and lender.network != container.network:
                self._used[Intended.NETWORK_FOLLOWED] += 1
                self.api.stop(container.id)
                self._waiting.add(slot)
                self._start_waiting()

    def _keep_anonymous_volumes(self, containers: dict[Slot, Container]) -> None:
        for slot, container in containers.items():
            for target, source in self.file.services[slot.service].storage.items():
                if source == files.ANONYMOUS:
                    new = Path(container.mounts[target]["Source"])
                    old, self._anonymous[slot, target] = self._anonymous.get((slot, target), new), new
                    if old != new and old.exists():
                        self._used[Intended.ANONYMOUS_VOLUME_KEPT] += 1
                        shutil.copytree(old, new, dirs_exist_ok=True)

    def _settle(self) -> dict[Slot, Container]:
        def is_steady(slot: Slot, container: Container) -> bool:
            service, status = self.file.services[slot.service], container.state["Status"]
            if status != "running":
                return status != "restarting"
            health = {"true": "healthy", "false": "unhealthy"}.get(service.healthcheck)
            return bool(container.identity) and container.state.get("Health", {}).get("Status") == health

        def steady() -> list[dict[Slot, Container]]:
            containers = self.containers()
            return [containers] if all(is_steady(*each) for each in containers.items()) else []

        return eventually(steady, "Compose's containers to settle", POLL_S)[0]

    def _check_against_file(self, containers: dict[Slot, Container]) -> None:
        """So that the two cannot agree by both running nothing."""
        wanted: dict[Slot | int, str] = {
            Slot(name, replica): self.file.identity(name)
            for name, count in self._replicas.items()
            for replica in range(count)
            if not self.file.services[name].is_one_shot
        }
        found = {slot: container.identity for slot, container in containers.items() if container.is_up}
        for name, service in self.file.services.items():
            if service.port:
                wanted[service.port] = self.file.identity(name)
                found[service.port] = self._answer(service.port)
        if found != wanted:
            raise RuntimeError(f"Compose itself runs {found}, and not {wanted}")
