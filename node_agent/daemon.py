"""Runs an agent in the real world: real clock, network, disk, meter and runtime."""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from random import Random

from fogorch.daemon.manager import Manager
from fogorch.errors import RevokedError
from fogorch.security.identity import Credentials
from fogorch.security.signing import Trust
from fogorch.spec.accelerators import Accelerator
from fogorch.spec.addresses import Address
from node_agent.agent import Agent
from node_agent.blobs.disk import FileChunkDisk
from node_agent.clock import Clock
from node_agent.docker.api import call_on_loop
from node_agent.doctor.agent_process import AgentProcess
from node_agent.doctor.checks import check_machine
from node_agent.doctor.findings import Level
from node_agent.federation.cache import Cache
from node_agent.folder import DataFolder
from node_agent.handlers.webhooks import http_post
from node_agent.membership.enrolment import Enrolment
from node_agent.monitor.archive_repair import open_archive
from node_agent.monitor.meter import HostMeter
from node_agent.network.sockets import HostSockets
from node_agent.runtime.interface import Runtime
from node_agent.settings import Settings
from node_agent.store.event_log import EventLog
from node_agent.store.tables import SqliteStore
from node_agent.transport.grpc_transport import GrpcTransport
from node_agent.worker import ProcessWorker

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Machine:
    """What the agent is to use of the machine. Zero stands for all the CPU or memory that there is."""

    listen: Address
    runtime: str
    cpu_millis: int = 0
    memory_bytes: int = 0
    metrics: Address | None = None
    find_accelerators: Callable[[], tuple[Accelerator, ...]] = tuple


async def serve(
    settings: Settings, machine: Machine, folder: DataFolder, enrolment: Enrolment, manager: Manager
) -> None:
    """Returns when `manager` has had a signal."""
    ended = manager.run()
    credentials, clock = enrolment.credentials, Clock()
    trust = Trust(credentials.authority)
    runtime = open_runtime(machine.runtime, owner_of(credentials), folder)
    worker = ProcessWorker(beside_containers=machine.runtime == "docker")
    transport = GrpcTransport(credentials, machine.listen, clock, 2 * settings.timing.call_timeout_s)
    with ExitStack() as cleanup:
        store = cleanup.enter_context(closing(SqliteStore(folder.state)))
        archive, damage = open_archive(folder.samples, settings.monitoring.samples_bytes)
        agent = Agent(
            settings,
            enrolment,
            trust=trust,
            clock=clock,
            rng=Random(),
            transport=transport,
            runtime=runtime,
            meter=HostMeter(folder.path, machine.cpu_millis, machine.memory_bytes),
            store=store,
            chunk_disk=cleanup.enter_context(closing(FileChunkDisk(folder.path / "blobs"))),
            archive=cleanup.enter_context(closing(archive)),
            worker=worker,
            post=http_post,
            keep=lambda renewed: asyncio.to_thread(folder.write, renewed),
            sockets=HostSockets(),
            cache=Cache(folder.models),
        )
        if damage:
            agent.events.record("samples-damaged", damage)
        is_orderly = False
        try:
            if machine.metrics:
                from node_agent.api.metrics import Exporter

                exporter = Exporter(
                    agent.me,
                    agent.events,
                    agent.membership,
                    agent.usage,
                    agent.anomalies,
                    agent.taints,
                    transport.calls,
                )
                cleanup.enter_context(exporter.serving(machine.metrics))
            await agent.start()
            agent.protect_reservations()
            agent.look_for_accelerators(machine.find_accelerators)
            manager.ready(f"{credentials.identity.name} is listening on {machine.listen}")
            _tell_of_setup(agent.events, machine.runtime, folder, settings.accelerators)
            failure = asyncio.create_task(agent.failure())
            await asyncio.wait([failure, ended], return_when=asyncio.FIRST_COMPLETED)
            if failure.done():
                if not (isinstance(failure.result(), RevokedError) and manager.is_managed):
                    raise failure.result()
                manager.ready(str(failure.result()))
            is_orderly = not failure.done()
        finally:
            await agent.stop(farewell=is_orderly)
            await runtime.close()
            await worker.close()
    await ended  # The manager would start a removed node's agent again and again.


def owner_of(credentials: Credentials) -> str:
    """What a node labels its containers, networks and volumes with."""
    return f"{Trust(credentials.authority).cluster}/{credentials.identity.name}"


def open_runtime(kind: str, owner: str, folder: DataFolder) -> Runtime:
    # Each costs memory, so only the one in use is loaded.
    if kind == "process":
        from node_agent.runtime.process import ProcessRuntime

        return ProcessRuntime(folder.processes)
    from node_agent.docker.runtime import DockerRuntime

    return DockerRuntime(owner, folder.files)


def _tell_of_setup(
    events: EventLog, runtime: str, folder: DataFolder, accelerators: tuple[Accelerator, ...]
) -> None:
    """In a thread that nothing waits for, since the engine may hang."""
    loop = asyncio.get_running_loop()

    def record(message: str) -> None:
        events.record("setup", message)

    def check() -> None:
        for finding in check_machine(AgentProcess(), runtime, folder.path, accelerators):
            if finding.level is not Level.OK:
                call_on_loop(loop, record, f"{finding.text}; {finding.remedy}")

    threading.Thread(target=check, daemon=True).start()
