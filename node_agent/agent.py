"""The agent: all parts wired together. The daemon and the simulator differ only in what they hand it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from random import Random

from fogorch.errors import FogorchError, RevokedError
from fogorch.records.members import NodeRecord
from fogorch.rpc import calls
from fogorch.security.signing import Trust
from fogorch.spec.accelerators import Accelerator
from node_agent.api.advice import Adviser
from node_agent.api.audit import Audit
from node_agent.api.backups import Backups
from node_agent.api.console import Console
from node_agent.api.explain import Explainer
from node_agent.api.fleet_api import FleetApi
from node_agent.api.images import ImageResolver
from node_agent.api.intake import Intake
from node_agent.api.join_endpoint import JoinEndpoint
from node_agent.api.learners import LearnerReporter
from node_agent.api.quotas import Quotas
from node_agent.api.renewal import CertificateRenewer
from node_agent.api.signer import Signer
from node_agent.api.signers import Signers
from node_agent.api.status import Status
from node_agent.api.usage import UsageReporter
from node_agent.blobs.image_collector import ImageCollector
from node_agent.blobs.replication import BlobReplication
from node_agent.blobs.store import BlobStore
from node_agent.blobs.transfers import BlobTransfers
from node_agent.clock import Clock
from node_agent.detect.anomaly_detector import AnomalyDetector
from node_agent.detect.taint_detector import TaintDetector
from node_agent.estimate.controller_client import ControllerClient
from node_agent.estimate.coordinator import Coordinator
from node_agent.estimate.estimator import Estimator
from node_agent.estimate.leader import ZoneLeader
from node_agent.estimate.learner import FederatedLearner
from node_agent.estimate.load_detector import LoadDetector
from node_agent.estimate.model_selector import ModelSelector
from node_agent.estimate.reservations import Reservations
from node_agent.federation.cache import Cache
from node_agent.federation.zone_aggregator import ZoneAggregator
from node_agent.gossip.announcer import Announcer
from node_agent.gossip.anti_entropy import AntiEntropy
from node_agent.gossip.broadcast import Gossip
from node_agent.gossip.failure_detector import FailureDetector
from node_agent.gossip.loads import Loads
from node_agent.handlers.cool_downs import CoolDowns
from node_agent.handlers.event_handlers import EventHandlers
from node_agent.handlers.shedding import Shedder
from node_agent.handlers.webhooks import Post, Webhooks
from node_agent.leases.holder import LeaseHolder
from node_agent.leases.voter import Voter
from node_agent.membership.enrolment import Enrolment
from node_agent.membership.knowledge import Knowledge
from node_agent.monitor.accelerators import rediscover
from node_agent.monitor.archive import Archive
from node_agent.monitor.history import History
from node_agent.monitor.meter import Meter
from node_agent.monitor.monitor import Monitor
from node_agent.network.inbound import Inbound
from node_agent.network.outbound import Outbound
from node_agent.network.routes import Routes
from node_agent.network.sockets import Sockets
from node_agent.recovery.recovery import Recovery
from node_agent.rollout.controller import RolloutController
from node_agent.runtime.engine import Engine
from node_agent.runtime.interface import Runtime
from node_agent.scheduler.follower_zone import FollowerZone
from node_agent.scheduler.home_zone import HomeZone
from node_agent.scheduler.status_exchange import StatusExchange
from node_agent.scheduler.steward import Steward
from node_agent.scheduler.zone_scheduler import ZoneScheduler
from node_agent.settings import Settings
from node_agent.store.tables import Store
from node_agent.task_table.removed_services import RemovedServices
from node_agent.task_table.table import TaskTable
from node_agent.tasks.admission import Admission
from node_agent.tasks.dependencies import Dependencies
from node_agent.tasks.reconciler import TaskReconciler
from node_agent.tasks.starter import Starter
from node_agent.tasks.stop_order import StopOrder
from node_agent.tasks.supervisor import Supervisor
from node_agent.transport.interface import Transport
from node_agent.volumes.manager import VolumeManager
from node_agent.worker import Worker
from node_agent.zones.client import ZoneClient
from node_agent.zones.distances import Distances
from node_agent.zones.gateway import Gateway
from node_agent.zones.homes import HomeLocator
from node_agent.zones.streams import StreamRelay
from node_agent.zones.topology_listener import TopologyListener


class Agent:
    def __init__(
        self,
        settings: Settings,
        enrolment: Enrolment,
        *,
        trust: Trust,
        clock: Clock,
        rng: Random,
        transport: Transport,
        runtime: Runtime,
        meter: Meter,
        store: Store,
        archive: Archive,
        worker: Worker,
        post: Post,
        keep: Callable[[Enrolment], Awaitable[None]],
        sockets: Sockets | None = None,
        cache: Cache | None = None,
    ) -> None:
        k = self.knowledge = Knowledge(enrolment.credentials, trust, settings, clock, rng, transport, store)
        self._enrolment = enrolment
        self._accelerators = settings.accelerators
        self._certificate_life_s = settings.certificate_life_s
        self._failure: asyncio.Future[FogorchError] = asyncio.get_running_loop().create_future()
        self._engine = Engine(k, runtime)
        machine = (meter.capacity, meter.arch, meter.os, runtime.kind)
        self._announcer = Announcer(
            k, NodeRecord(k.me, settings.address, *machine, accelerators=settings.accelerators), self._fail
        )
        self._engine.on_survey.append(self._state_platform)

        watching, responses = settings.monitoring, settings.responses
        self._step_s = watching.step_s
        self._monitor = Monitor(k, meter, self._engine.running, watching.sample_s)
        self._history = History(k, self._monitor, archive, worker, round(watching.step_s / watching.sample_s))
        self.taints = TaintDetector(k, self._monitor, settings.taints)
        self.watch = AnomalyDetector(k, self._monitor, self._history, archive, worker, watching)
        self.estimator = Estimator(k, self._monitor, self._history, settings)

        distances = Distances(k, meter, settings.address)
        loads = Loads(k, lambda: self._monitor.used)
        self._gossip = Gossip(k)
        self._sync = AntiEntropy(k)
        self._detector = FailureDetector(k, self._sync, loads)
        self._gateway = Gateway(k)
        zone_client = self._zone_client = ZoneClient(k, self._gateway)
        homes, exchange = HomeLocator(k, self._gateway, zone_client), StatusExchange(k, zone_client)
        zone_scheduler = ZoneScheduler(k, loads, self._gateway, zone_client, distances)
        self._steward = Steward(k, self._sync, self._detector, loads, zone_scheduler)
        removed = RemovedServices(k.records, clock, k.timing.absence_s)
        HomeZone(k, self._steward, zone_client, zone_scheduler, exchange, removed)
        FollowerZone(k, self._steward, exchange)
        RolloutController(k, self._steward, exchange)
        Voter(k)

        table = self._table = TaskTable(k)
        data, fence = VolumeManager(k, self._engine, table), LeaseHolder(k, self._engine)
        transfers = BlobTransfers(k, BlobStore(k), zone_client)
        BlobReplication(k, transfers, zone_client, table.blobs)
        reservations = Reservations(k, table, self.estimator)
        admission = Admission(
            k, table, reservations, self._engine, meter, self._monitor, self.taints, distances, data
        )
        self._host = TaskReconciler(k, table, admission, data)
        self._images = ImageCollector(k, self._engine, table)
        starter = Starter(k, self._engine, table, transfers, data, fence, self._images)
        order = (Dependencies(k, self._sync, table), StopOrder(k, table, removed))
        self._supervisor = Supervisor(k, self._engine, table, starter, data, fence, *order)
        self._recovery = Recovery(k, self._sync, self._engine, table, self._supervisor, data, transfers)
        self._supervisor.on_given_up.append(admission.shun)
        self._supervisor.on_out_of_memory.append(self.estimator.notice_kill)

        tunnels, self._audit = StreamRelay(k, self._gateway), Audit(k)
        tunnels.on_session = Console(k, self._engine, table, starter, self._audit).attach
        self._outbound = None
        if sockets:
            routes = Routes(k, distances, removed)
            self._outbound = Outbound(k, self._engine, table, sockets, tunnels, routes, removed)
            inbound = Inbound(k, self._engine, sockets, self._outbound, removed)
            tunnels.on_dial, starter.drain = inbound.answer, inbound.drain
            starter.find_hosts = self._outbound.find_hosts

        cool_downs = CoolDowns(k)
        shedder = Shedder(k, table, self._monitor, self.taints, cool_downs, responses)
        means = (self._supervisor, shedder, self.taints, Webhooks(k, post))
        EventHandlers(k, responses, self._monitor, self.watch, table, cool_downs, *means)

        self.selector = ModelSelector(k, self.estimator)
        load_detector = LoadDetector(
            k, self._monitor, self.taints, self.watch, worker, settings.learning.train_below
        )
        learner, controller = (
            FederatedLearner(k, self.estimator, load_detector, self.selector),
            ControllerClient(k, self.selector),
        )
        leader = ZoneLeader(k, learner, load_detector, self.selector, controller)
        self._coordinator = Coordinator(
            k, self._sync, learner, self.selector, controller, settings.learning.round_every_s
        )
        if cache:
            ZoneAggregator(k, cache, worker)

        signers = Signers(k, zone_client)
        self._renewer = CertificateRenewer(k, enrolment, signers, keep, self._take_up)
        FleetApi(k, zone_client, homes, signers)
        self._intake = Intake(k, homes, Quotas(k, zone_client), self._audit)
        Backups(k, self._intake)
        ImageResolver(k, zone_client, runtime)
        TopologyListener(k, distances)
        LearnerReporter(k, learner, leader, self.selector)
        Adviser(k, self.estimator, watching.step_s)
        Explainer(k, Status(k, loads), zone_scheduler)
        self.usage = UsageReporter(
            k,
            self._monitor,
            self._history,
            self.watch,
            table,
            self.estimator,
            reservations,
            watching.step_s,
        )

    @property
    def is_settled(self) -> bool:
        return self._sync.settled

    @property
    def is_removed(self) -> bool:
        return self.knowledge.identity.key in self.knowledge.records.revoked

    @property
    def zones_known(self) -> int:
        """A gateway comes to know all."""
        return len(self._gateway.directory.zone_records) if self.knowledge.membership.is_gateway else 0

    async def start(self) -> None:
        k = self.knowledge
        k.records.receive(self._enrolment.first_contacts, source="")
        await self._announcer.announce()
        await self._recovery.begin()
        await self._supervisor.adopt()
        if self._outbound:
            self._outbound.refresh()
        await self._monitor.measure()
        await k.transport.serve(k.router)
        await self._accept_joins()
        for loop in (
            k.buffer.run,
            k.publisher.run,
            self._announcer.run,
            self._last,
            self._gossip.run,
            self._sync.settle,
            self._detector.watch,
            self._detector.judge,
            self._monitor.run,
            self.watch.run,
            lambda: self._engine.scan_disks(5 * self._step_s),
            lambda: self._images.run(5 * self._step_s),
            self._gateway.run,
            self._steward.run,
            self._coordinator.run,
            self._host.run,
            self._supervisor.run,
            lambda: self._engine.watch(self._supervisor.resurvey),
        ):
            k.routines.keep(loop)

    def look_for_accelerators(self, find: Callable[[], tuple[Accelerator, ...]]) -> None:
        def offer(found: tuple[Accelerator, ...]) -> None:
            self._announcer.amend(lambda node_record: replace(node_record, accelerators=found))

        k = self.knowledge
        k.routines.keep(lambda: rediscover(self._accelerators, find, offer, k.clock.sleep))

    async def failure(self) -> Exception:
        """Returns if the agent finds that it must not go on."""
        return await self._failure

    async def stop(self, *, farewell: bool = True) -> None:
        """Containers keep running. After a farewell, the others leave this node's work alone for a while."""
        k = self.knowledge
        await k.routines.close()
        await k.transport.stop_serving()
        if farewell:
            await self._detector.say_farewell()
        await k.buffer.try_flush()
        await self._history.flush()
        await k.transport.close()

    def _fail(self, error: FogorchError) -> None:
        if not self._failure.done():
            self._failure.set_result(error)

    def _state_platform(self) -> None:
        if own := self._engine.survey.platform:
            self._announcer.amend(
                lambda node_record: replace(node_record, os=own.os, arch=own.arch, variant=own.variant)
            )

    async def _accept_joins(self) -> None:
        k, authority = self.knowledge, self._enrolment.authority
        if authority and calls.JOIN not in k.router.handlers:
            signer = Signer(k, authority, self._certificate_life_s, self._sync, self._audit, self._intake)
            JoinEndpoint(k, signer, self._gateway, self._zone_client)
            await k.transport.accept_joins(k.router)

    async def _take_up(self, enrolment: Enrolment) -> None:
        k, self._enrolment = self.knowledge, enrolment
        k.credentials = k.records.credentials = enrolment.credentials
        k.identity = enrolment.credentials.identity
        k.transport.renew(enrolment.credentials)
        await self._accept_joins()
        await self._announcer.announce()

    async def _last(self) -> None:
        """Until this node is removed. Its work has been started elsewhere then, so it ends its own."""
        k = self.knowledge
        await self._renewer.run()
        while held := list(self._table):
            for local in held:
                self._table.stop(local.task.slot, "this node was removed")
            await k.clock.sleep(k.timing.retry_s)
        self._fail(
            RevokedError(f"{k.me} has been removed from the cluster; to join anew, empty its data folder")
        )
