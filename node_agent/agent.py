"""The agent: every part is built here, and here it says who hears which event and who answers which call.

The daemon and the simulator differ only in the clock, network, disk and runtime that they hand it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from random import Random

from fogorch.errors import FogorchError, ProtocolError, RevokedError
from fogorch.learning import calls as learning_calls
from fogorch.learning.federated import calls as federation_calls
from fogorch.learning.messages import Release
from fogorch.learning.profiles import NodeProfiles
from fogorch.records.assignments import Sighting, ZoneAssignment
from fogorch.records.bindings import Binding
from fogorch.records.invitations import Invitation
from fogorch.records.members import ControllerRecord, NodeLabels, NodeRecord
from fogorch.records.requests import Request, VersionFloor
from fogorch.records.revocations import Revocation
from fogorch.records.rollouts import PastVersion, Rollout
from fogorch.records.taints import TaintOrder
from fogorch.records.tasks import TaskList
from fogorch.records.topology import Pulse, Topology
from fogorch.records.users import Account
from fogorch.records.zone_settings import ZoneSettings
from fogorch.records.zones import HomeRecord, ZoneRecord
from fogorch.rpc import calls
from fogorch.rpc.pipes import Opening, Pipe
from fogorch.rpc.relaying import is_private
from fogorch.rpc.router import Router
from fogorch.security.rotation import Rotation
from fogorch.security.signing import Trust
from fogorch.spec.accelerators import Accelerator
from node_agent.api.advice import Adviser
from node_agent.api.audit import Audit
from node_agent.api.backups import Backups
from node_agent.api.console import Console
from node_agent.api.explain import Explainer
from node_agent.api.fleet_api import FORWARDED, FleetApi
from node_agent.api.fleet_reports import STACK_REPORTS, FleetReports
from node_agent.api.images import ImageInspector
from node_agent.api.intake import Intake
from node_agent.api.join_endpoint import JoinEndpoint
from node_agent.api.learners import LearnerReporter
from node_agent.api.lookups import Lookups
from node_agent.api.protocols import ProtocolCheck
from node_agent.api.provider_filter import filter_for_provider
from node_agent.api.quotas import Quotas
from node_agent.api.renewal import CertificateRenewer
from node_agent.api.signer import Signer
from node_agent.api.signers import Signers
from node_agent.api.status import Status
from node_agent.api.usage import UsageReporter
from node_agent.api.user_calls import UserCalls
from node_agent.blobs.disk import ChunkDisk
from node_agent.blobs.holders import Holders
from node_agent.blobs.image_collector import ImageCollector
from node_agent.blobs.key_exchange import KeyExchange
from node_agent.blobs.key_store import KeyStore
from node_agent.blobs.migration import BlobMigration
from node_agent.blobs.puller import Puller, queue_s
from node_agent.blobs.replication import BlobReplication
from node_agent.blobs.service import BlobService
from node_agent.blobs.store import BlobStore
from node_agent.blobs.transfers import BlobTransfers
from node_agent.blobs.uplink import Uplink
from node_agent.clock import Clock, sleep
from node_agent.detect.anomaly_detector import AnomalyDetector
from node_agent.detect.memory_demand import MemoryDemand
from node_agent.detect.taint_detector import TaintDetector
from node_agent.estimate.calibrator import Calibrator
from node_agent.estimate.controller_client import ControllerClient
from node_agent.estimate.coordinator import Coordinator
from node_agent.estimate.estimator import Estimator
from node_agent.estimate.leader import ZoneLeader
from node_agent.estimate.learner import FederatedLearner
from node_agent.estimate.load_detector import LoadDetector
from node_agent.estimate.model_selector import ModelSelector
from node_agent.estimate.profile_publisher import ProfilePublisher
from node_agent.estimate.profiles import Profiles
from node_agent.estimate.recent_usage import RecentUsage
from node_agent.estimate.reservations import Reservations
from node_agent.estimate.shortages import Shortages
from node_agent.estimate.specs import Specs
from node_agent.federation.cache import Cache
from node_agent.federation.zone_aggregator import ZoneAggregator
from node_agent.gossip.announcer import Announcer
from node_agent.gossip.anti_entropy import AntiEntropy
from node_agent.gossip.broadcast import Gossip
from node_agent.gossip.failure_detector import FailureDetector
from node_agent.gossip.loads import Loads
from node_agent.handlers.cool_downs import CoolDowns
from node_agent.handlers.event_handlers import EventHandlers
from node_agent.handlers.move_planning import MovePlanner
from node_agent.handlers.overload import OverloadRelief
from node_agent.handlers.peaks import PeakRelief
from node_agent.handlers.rebalancer import Rebalancer
from node_agent.handlers.round_trips import RoundTrips
from node_agent.handlers.shedding import Shedder
from node_agent.handlers.webhooks import Post, Webhooks
from node_agent.leases.holder import LeaseHolder
from node_agent.leases.voter import Voter
from node_agent.membership.enrolment import Enrolment
from node_agent.membership.member_records import MemberRecords
from node_agent.membership.members import Membership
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
from node_agent.recovery.restorer import TaskRestorer
from node_agent.rollout.controller import RolloutController
from node_agent.rollout.turns import Turns
from node_agent.routines import Routines
from node_agent.runtime.engine import Engine
from node_agent.runtime.interface import Runtime
from node_agent.scheduler.auctioneer import Auctioneer
from node_agent.scheduler.bidders import Bidders
from node_agent.scheduler.cross_zone import CrossZoneScheduler
from node_agent.scheduler.follower_zone import FollowerZone
from node_agent.scheduler.home_zone import HomeZone
from node_agent.scheduler.openings import Openings
from node_agent.scheduler.planners import Planners
from node_agent.scheduler.sightings import Sightings
from node_agent.scheduler.status_exchange import StatusExchange
from node_agent.scheduler.steward import Steward
from node_agent.settings import Settings
from node_agent.store.event_log import EventLog
from node_agent.store.keyring import Keyring
from node_agent.store.records import RecordStore
from node_agent.store.tables import Store
from node_agent.store.write_buffer import WriteBuffer
from node_agent.task_table.publisher import StatusPublisher
from node_agent.task_table.removed_services import RemovedServices
from node_agent.task_table.table import TaskTable
from node_agent.tasks.admission import Admission
from node_agent.tasks.dependencies import Dependencies
from node_agent.tasks.duplicates import Duplicates
from node_agent.tasks.holds import Holds
from node_agent.tasks.memory_protection import MemoryProtection
from node_agent.tasks.observer import Observer
from node_agent.tasks.obstacles import Obstacles
from node_agent.tasks.offers import Offers
from node_agent.tasks.prefetch import Prefetcher
from node_agent.tasks.receiver import DeploymentReceiver
from node_agent.tasks.reconciler import TaskReconciler
from node_agent.tasks.starter import Starter
from node_agent.tasks.stop_order import StopOrder
from node_agent.tasks.succession import Succession
from node_agent.tasks.supervisor import Supervisor
from node_agent.tasks.trials import Trials
from node_agent.tasks.update_gate import UpdateGate
from node_agent.transport.interface import Transport
from node_agent.transport.peers import Peers
from node_agent.volumes.checks import VolumeChecks
from node_agent.volumes.manager import VolumeManager
from node_agent.volumes.storage_history import StorageHistory
from node_agent.worker import Worker
from node_agent.zones.access import ZoneAccess
from node_agent.zones.client import ZoneClient
from node_agent.zones.distances import Distances
from node_agent.zones.gateway import Gateway
from node_agent.zones.handshakes import Handshakes
from node_agent.zones.homes import HomeLocator
from node_agent.zones.server import ZoneServer
from node_agent.zones.streams import StreamRelay
from node_agent.zones.topology_listener import TopologyListener

_RECORD_KINDS = (
    *(NodeRecord, NodeLabels, TaskList, NodeProfiles, TaintOrder, ZoneRecord, ControllerRecord, Release),
    *(Request, VersionFloor, Rollout, PastVersion, Binding, HomeRecord, ZoneAssignment, Sighting),
    *(Topology, Pulse, Invitation, Account, ZoneSettings, Revocation),
)
"""What nodes store and gossip. A stored record of any other kind counts as damaged."""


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
        chunk_disk: ChunkDisk,
        archive: Archive,
        worker: Worker,
        post: Post,
        keep: Callable[[Enrolment], Awaitable[None]],
        sockets: Sockets | None = None,
        cache: Cache | None = None,
    ) -> None:
        # The parts, from the lowest row of folders to the highest. Each is given only what it uses.
        keyring = self.keyring = Keyring(trust, enrolment.credentials)
        me, zone = self.me, self.zone = keyring.identity.name, keyring.identity.zone
        timing, plugin, step_s = settings.timing, settings.plugin, settings.monitoring.step_s
        routines = self.routines = Routines()
        buffer = self._buffer = WriteBuffer(store)
        events = self.events = EventLog(me, clock, buffer)
        records = self.records = RecordStore(keyring, buffer, _RECORD_KINDS)
        instances, zone_tasks = records.instances, records.instances.zone_tasks

        membership = self.membership = Membership(me, timing)
        member_records = MemberRecords(records, membership)
        records.changes(NodeRecord).subscribe(member_records.on_record)
        records.changes(NodeLabels).subscribe(member_records.on_record)
        records.voided.subscribe(member_records.on_void)
        records.load()

        router = self.router = Router(zone, records.revoked, filter_for_provider)
        router.check_certificate = trust.check_caller
        for_zone, for_stack = (Router(zone, records.revoked, filter_for_provider) for _ in range(2))
        peers = self.peers = Peers(keyring, timing, membership, router, transport)
        engine = self._engine = Engine(clock, events, runtime)
        monitor = self._monitor = Monitor(events, meter, engine.running, settings.monitoring.sample_s)
        history = self._history = History(
            routines, monitor, archive, worker, round(step_s / settings.monitoring.sample_s)
        )

        machine = (meter.capacity, meter.arch, meter.os, runtime.kind)
        node_record = NodeRecord(me, settings.address, *machine, accelerators=settings.accelerators)
        announcer = self._announcer = Announcer(
            me, timing, clock, rng, events, records, membership, peers, node_record, self._fail
        )
        loads = Loads(me, clock, membership, lambda: monitor.used)
        gossip = self._gossip = Gossip(zone, timing, clock, routines, records, membership, peers)
        sync = self._sync = AntiEntropy(timing, clock, rng, routines, records, membership, peers, gossip)
        failures = self._failures = FailureDetector(
            me, timing, clock, rng, routines, events, membership, peers, gossip, sync, loads
        )

        distances = Distances(timing, clock, meter, settings.address)
        gateway = self._gateway = Gateway(zone, timing, clock, rng, records, zone_tasks, membership, peers)
        handshakes = Handshakes(keyring, records)
        zone_client = self._zone_client = ZoneClient(
            zone, keyring, timing, clock, records, membership, peers, gateway, handshakes, for_zone
        )
        access = ZoneAccess(records, for_stack)
        zone_server = ZoneServer(
            me, zone, timing, clock, membership, peers, gateway, handshakes, access, for_zone
        )
        homes = self._homes = HomeLocator(zone, keyring, timing, records, instances, gateway, zone_client)
        streams = StreamRelay(me, zone, timing, membership, peers, gateway, self._accept_stream)
        topology = TopologyListener(records, membership, distances)
        table = self._table = TaskTable(me, buffer, events)
        removed = RemovedServices(timing, clock, instances)

        keys, uplink = KeyStore(keyring, buffer), Uplink(records)
        blob_store = BlobStore(me, queue_s(timing), buffer, chunk_disk, keys, records.provider)
        self._migration = BlobMigration(routines, buffer, blob_store, keys)
        holders = Holders(me, zone, rng, keyring, records, membership, peers, zone_client)
        key_exchange = KeyExchange(me, keyring, rng, buffer, records, membership, peers, zone_client, keys)
        transfers = BlobTransfers(
            me,
            timing,
            clock,
            routines,
            instances,
            membership,
            peers,
            gateway,
            holders,
            Puller(timing, clock, uplink, blob_store),
            key_exchange,
            blob_store,
        )
        blob_service = BlobService(me, zone, clock, buffer, peers, zone_client, holders, uplink, blob_store)
        replication = self._replication = BlobReplication(
            me,
            timing,
            clock,
            routines,
            records,
            zone_client,
            holders,
            key_exchange,
            transfers,
            blob_store,
            keys,
            table,
        )
        images = self._images = ImageCollector(me, buffer, events, instances, engine, table)
        demand = MemoryDemand(clock.now, table, monitor)
        taints = self.taints = TaintDetector(
            me, clock, buffer, events, records, monitor, demand, settings.taints
        )
        anomalies = self.anomalies = AnomalyDetector(
            me, settings.address, events, monitor, history, archive, worker, settings.monitoring
        )

        specs, recent = Specs(records), RecentUsage(routines, buffer, history, clock.wall, step_s)
        profiles = self.profiles = Profiles(me, settings.learning.scope, zone_tasks, recent)
        profile_publisher = ProfilePublisher(me, records, profiles, recent)
        estimator = self.estimator = Estimator(
            plugin, settings.learning, meter.capacity, recent, profiles, profile_publisher
        )
        shortages = Shortages(
            events, settings.monitoring, table, monitor, demand, estimator, profiles, profile_publisher
        )
        calibrator = Calibrator(buffer, estimator)
        reservations = Reservations(me, table, keys, specs, estimator, calibrator)
        selector = self.selector = ModelSelector(buffer, estimator)
        load_detector = LoadDetector(
            me, events, monitor, taints, anomalies, worker, settings.learning.train_below
        )
        learner = FederatedLearner(
            keyring, timing, clock, rng, routines, events, peers, estimator, load_detector, selector
        )
        controller = ControllerClient(me, zone, events, records, peers, selector)
        leader = ZoneLeader(
            me,
            zone,
            keyring,
            timing,
            plugin,
            clock,
            routines,
            events,
            membership,
            peers,
            learner,
            load_detector,
            selector,
            profiles,
            controller,
            settings.learning.scope,
        )
        self._coordinator = Coordinator(
            timing,
            clock,
            membership,
            peers,
            sync,
            learner,
            selector,
            profiles,
            controller,
            settings.learning,
        )
        publisher = self.publisher = StatusPublisher(
            me, timing, buffer, events, records, table, lambda: taints.current, reservations.to_publish
        )
        storage = StorageHistory(buffer, instances.purge_of)
        checks = VolumeChecks(me, events, instances, runtime, storage)
        volumes = VolumeManager(
            me, clock, routines, buffer, events, records, instances, engine, table, storage, checks
        )
        leases = LeaseHolder(timing, clock, rng, routines, buffer, instances, peers, engine)
        voter = Voter(me, clock, routines, buffer, events, instances, peers)

        planners = Planners(membership)
        bidders = Bidders(plugin, rng, records, membership, peers, loads)
        exchange = StatusExchange(timing, clock, records, instances, membership, zone_client)
        openings = Openings(me, clock.now, not len(table))
        cross_zone = CrossZoneScheduler(
            me, zone, timing, clock, rng, membership, bidders, gateway, zone_client, distances, openings
        )
        auctioneer = Auctioneer(zone, timing, records, membership, peers, bidders, cross_zone)
        steward = self._steward = Steward(
            me,
            timing,
            clock,
            rng,
            routines,
            buffer,
            instances,
            membership,
            publisher,
            sync,
            failures,
            planners,
            auctioneer,
        )
        home = HomeZone(
            timing,
            clock,
            routines,
            instances,
            exchange,
            events,
            records,
            steward,
            auctioneer,
            zone_client,
            cross_zone,
            removed,
            planners,
            Sightings(clock, records),
        )
        follower = FollowerZone(timing, clock, routines, instances, exchange, events, records, steward)
        rollouts = RolloutController(
            timing, clock, routines, instances, exchange, events, records, steward, membership, zone_client
        )

        self._outbound = self._inbound = find_hosts = drain = None
        if sockets:
            routes = Routes(
                me, zone, clock, rng, routines, buffer, instances, membership, distances, removed, planners
            )
            outbound = self._outbound = Outbound(
                keyring, clock, routines, events, engine, table, sockets, streams, handshakes, routes, removed
            )
            self._inbound = Inbound(
                me, timing, clock, rng, instances, engine, sockets, outbound, handshakes, removed
            )
            find_hosts, drain = outbound.find_hosts, self._inbound.drain
        restorer = TaskRestorer(me, timing, routines, records, membership, engine, table, transfers, keys)
        recovery = self._recovery = Recovery(
            me,
            timing,
            clock,
            rng,
            routines,
            buffer,
            events,
            instances,
            membership,
            publisher,
            sync,
            engine,
            table,
            volumes,
            restorer,
        )

        obstacles = Obstacles(keyring, clock, buffer, records, engine, volumes)
        admission = Admission(
            me,
            plugin,
            events,
            membership,
            table,
            Offers(membership, instances, planners, specs, profiles, estimator, reservations),
            engine,
            meter,
            demand,
            taints,
            distances,
            obstacles,
        )
        duplicates = Duplicates(me, timing, routines, records, instances, membership, peers, publisher, table)
        succession = Succession(me, events, table, planners, admission)
        holds = Holds(clock.now, events, instances, engine, table)
        starter = Starter(
            me,
            zone,
            buffer,
            instances,
            engine,
            table,
            transfers,
            blob_store,
            keys,
            volumes,
            leases,
            images,
            holds,
            find_hosts,
            drain,
        )
        prefetcher = Prefetcher(me, clock.now, routines, engine, starter)
        trials = Trials(me, buffer, events, engine, table, admission, holds)
        reconciler = self._reconciler = TaskReconciler(
            me,
            timing,
            buffer,
            records,
            instances,
            publisher,
            table,
            planners,
            admission,
            volumes,
            duplicates,
            succession,
            UpdateGate(clock, rng, engine, table, admission, prefetcher, holds),
            trials,
        )
        turns = Turns(gossip, publisher, reconciler)
        receiver = DeploymentReceiver(
            me, buffer, records, publisher, table, planners, volumes, admission, reconciler
        )
        dependencies = Dependencies(me, timing, instances, membership, sync, table)
        stop_order = StopOrder(me, clock, instances, membership, table, removed)
        observer = Observer(clock, events, instances, engine, volumes, leases)
        supervisor = self._supervisor = Supervisor(
            me,
            timing,
            clock,
            routines,
            buffer,
            events,
            publisher,
            engine,
            table,
            starter,
            volumes,
            dependencies,
            stop_order,
            observer,
            recovery.spares,
        )

        rules = settings.responses
        cool_downs = CoolDowns(clock, buffer)
        webhooks = Webhooks(routines, events, post)
        shedder = Shedder(
            me,
            timing,
            clock,
            routines,
            events,
            instances,
            membership,
            planners,
            table,
            monitor,
            demand,
            cool_downs,
            rules,
        )
        relief = OverloadRelief(me, timing, clock.now, table, monitor, demand, taints, shedder, rules)
        peaks = PeakRelief(me, table, reservations, shedder)
        round_trips = self._round_trips = RoundTrips(
            timing.retry_s, clock.now, routines, instances, table, planners, distances
        )
        moves = MovePlanner(plugin, instances, membership, peers, zone_client, planners, cross_zone)
        rebalancer = Rebalancer(
            timing.retry_s, clock.now, routines, events, instances, planners, steward, moves, cool_downs
        )
        handlers = EventHandlers(
            clock, events, rules, anomalies, table, cool_downs, supervisor, shedder, taints, webhooks, keys
        )

        audit = self._audit = Audit(buffer, events, peers)
        console = self._console = Console(
            me, keyring, routines, records, engine, table, starter, trials, audit
        )
        signers = Signers(timing, records, membership, peers, zone_client)
        renewer = self._renewer = CertificateRenewer(
            me,
            keyring,
            timing,
            clock,
            events,
            records,
            membership,
            peers,
            enrolment,
            signers,
            keep,
            self._take_up,
        )
        fleet = FleetApi(zone, records, peers, zone_client, homes, signers)
        reports = FleetReports(zone, instances, zone_client, planners)
        user_calls = UserCalls(zone, keyring, records, peers, zone_client, homes, for_zone, for_stack)
        lookups = Lookups(records, membership, peers, gossip)
        quotas = Quotas(records, instances, membership, zone_client)
        protocols = ProtocolCheck(events, records, membership, zone_client)
        intake = self._intake = Intake(
            keyring, buffer, events, records, membership, peers, homes, quotas, protocols, audit
        )
        backups = Backups(keyring, timing, records, membership, intake)
        inspector = ImageInspector(keyring, peers, runtime)
        learners = LearnerReporter(me, zone, peers, learner, leader, selector, calibrator)
        adviser = Adviser(me, instances, peers, specs, estimator, profiles)
        status = Status(zone, events, instances, membership, peers, gossip, loads, planners)
        explainer = Explainer(
            zone, instances, membership, peers, bidders, planners, status, cross_zone, adviser
        )
        usage = self.usage = UsageReporter(
            me, clock, instances, peers, monitor, history, anomalies, table, estimator, reservations, step_s
        )

        # Who hears which event. Listeners run in this order.
        records.added.subscribe(gossip.queue_record, gateway.on_entry)
        records.voided.subscribe(distances.on_void, controller.on_void)
        records.changes(Request).subscribe(
            keys.on_request,
            *(steward.on_request, removed.on_request, voter.on_request, volumes.on_request),
            *(replication.on_request, reconciler.on_request, images.on_request, supervisor.on_request),
            *(intake.on_request, recovery.on_request),
        )
        records.changes(TaskList).subscribe(publisher.on_task_list, steward.on_tasks, reconciler.on_tasks)
        records.changes(Binding).subscribe(steward.on_decision, volumes.on_binding, reconciler.on_binding)
        records.changes(Rollout).subscribe(steward.on_decision, reconciler.on_decision)
        records.changes(ZoneAssignment).subscribe(steward.on_decision, reconciler.on_decision)
        records.changes(NodeRecord).subscribe(announcer.on_record, steward.on_node, protocols.on_node)
        records.changes(ZoneAssignment).subscribe(replication.on_decision)
        records.changes(Binding).subscribe(replication.on_decision)
        records.changes(NodeRecord).subscribe(renewer.on_node)
        records.changes(NodeLabels).subscribe(renewer.on_labels)
        records.changes(Rotation).subscribe(renewer.on_rotation, router.close_revoked_streams)
        records.changes(NodeProfiles).subscribe(profiles.on_profiles, profile_publisher.on_profiles)
        records.changes(ZoneRecord).subscribe(steward.on_zone)
        records.changes(TaintOrder).subscribe(taints.on_order)
        records.changes(Topology).subscribe(distances.on_graph)
        records.changes(Pulse).subscribe(distances.on_pulse)
        records.changes(Release).subscribe(selector.on_release, profiles.on_release)
        records.changes(ControllerRecord).subscribe(controller.on_controller)
        records.changes(Revocation).subscribe(
            console.on_revocation,
            controller.on_revocation,
            router.close_revoked_streams,
            renewer.on_revocation,
        )
        buffer.gaps_changed.subscribe(steward.review_all, voter.on_gaps, reconciler.mark_all)
        membership.flaps.flapped.subscribe(taints.on_flap)
        membership.rumor_heard.subscribe(gossip.queue_rumor)
        membership.changed.subscribe(
            *(profiles.on_member, failures.on_member, gateway.on_member, steward.on_member),
            *(replication.on_member, duplicates.on_member, reconciler.on_member, leader.on_member),
        )
        peers.revocation_claimed.subscribe(renewer.on_revocation_claimed)
        sync.became_settled.subscribe(steward.review_all)
        sync.caught_up.subscribe(recovery.on_caught_up)
        engine.surveyed.subscribe(self._state_platform)
        monitor.sampled.subscribe(
            *(history.on_sample, demand.on_sample, taints.on_sample, estimator.on_sample),
            *(shortages.on_sample, calibrator.on_sample, reservations.on_sample),
            *(cool_downs.expire, relief.on_sample, load_detector.on_sample),
        )
        history.row_added.subscribe(handlers.on_row, anomalies.on_row, recent.on_row)
        anomalies.detected.subscribe(handlers.on_anomaly)
        taints.changed.subscribe(publisher.touch)
        table.updated.subscribe(publisher.touch)
        table.changed.subscribe(shedder.on_tasks, publisher.touch, reservations.on_tasks, supervisor.replan)
        table.changed.subscribe(round_trips.on_tasks)
        blob_store.wanted.subscribe(replication.on_wanted)
        blob_store.damaged.subscribe(replication.mark)
        keys.added.subscribe(replication.on_wanted, supervisor.replan, reservations.on_key)
        recent.sampled.subscribe(
            calibrator.on_usage, estimator.on_usage, reservations.on_usage, peaks.on_usage
        )
        recent.recalled.subscribe(estimator.on_recalled)
        profiles.changed.subscribe(estimator.on_profile)
        estimator.changed.subscribe(reservations.on_forecasts)
        shortages.raised.subscribe(reservations.republish)
        reservations.changed.subscribe(publisher.touch)
        leases.lease_lost.subscribe(supervisor.restart)
        steward.reviewed.subscribe(home.review, follower.review, rollouts.review, rebalancer.review)
        membership.changed.subscribe(openings.on_member)
        records.changes(TaskList).subscribe(openings.on_tasks)
        exchange.polled.subscribe(rollouts.review)
        records.changes(TaskList).subscribe(duplicates.on_tasks)
        duplicates.review_due.subscribe(reconciler.mark)
        prefetcher.progressed.subscribe(reconciler.mark)
        observer.out_of_memory.subscribe(shortages.on_out_of_memory, demand.on_out_of_memory)
        supervisor.gave_up.subscribe(obstacles.back_off)
        recovery.tasks_restored.subscribe(supervisor.resurvey)
        if self._outbound:
            records.changes(Request).subscribe(self._outbound.on_request)
            engine.surveyed.subscribe(self._outbound.on_survey)
            table.changed.subscribe(self._outbound.refresh)

        records.replay(NodeProfiles, profiles.on_profiles)
        records.replay(NodeProfiles, profile_publisher.on_profiles)
        records.replay(Release, profiles.on_release)
        records.replay(Topology, distances.on_graph)
        records.replay(Request, keys.on_request)
        records.replay(Request, replication.on_request)
        records.replay(Release, selector.on_release)
        records.replay(ControllerRecord, controller.on_controller)

        # Who answers which call of a peer or a user.
        router.add(calls.IDENTIFY, announcer.on_identify)
        router.add(calls.PUSH, gossip.on_push)
        router.add(calls.COMPARE, sync.on_compare)
        router.add(calls.FETCH, sync.on_fetch)
        router.add(calls.PROBE, failures.on_probe)
        router.add(calls.PROBE_FOR, failures.on_probe_for)
        router.add(calls.SYNC_DIRECTORY, gateway.on_sync_directory)
        router.add(calls.FORWARD, zone_server.on_forward)
        router.add(calls.DELIVER, zone_server.on_deliver)
        router.add(calls.LIST_ZONES, zone_client.on_list_zones)
        router.add(calls.LOCATE, homes.on_locate)
        router.add(calls.REGISTER, homes.on_register)
        router.add(calls.PUBLISH, topology.on_publish)
        router.add(calls.READ_TOPOLOGY, topology.on_read_topology)
        router.add(calls.READ_BLOB_STATUS, blob_store.on_status)
        router.add(calls.READ_CHUNKS, blob_store.on_read)
        router.add(calls.FETCH_BLOB, transfers.on_fetch)
        router.add(calls.STORE_CHUNKS, blob_service.on_store)
        router.add(calls.UPLOAD_CHUNKS, blob_service.on_upload_anywhere)
        router.add(calls.LOCATE_BLOB, blob_service.on_locate)
        router.add(calls.PULL_CHUNKS, blob_service.on_download)
        router.add(calls.READ_KEYS, key_exchange.on_read)
        router.add(calls.STORE_KEYS, key_exchange.on_store)
        router.add(calls.FIND_HOLDERS, holders.on_find_anywhere)
        router.add(learning_calls.TRAIN, learner.on_train)
        router.add(learning_calls.EVALUATE, learner.on_evaluate)
        router.add(learning_calls.END_ROUND, learner.on_end_round)
        router.add(learning_calls.READ_CANDIDACY, leader.on_read_candidacy)
        router.add(learning_calls.LEAD, leader.on_lead)
        router.add(learning_calls.SEND_UPDATE, leader.on_update)
        router.add(calls.REQUEST_LEASE, voter.on_lease_request)
        router.add(calls.REQUEST_ZONE_BIDS, cross_zone.on_request_bids)
        router.add(calls.ASK, receiver.on_ask)
        router.add(calls.READ_TASKS, duplicates.on_read_tasks)
        router.add(calls.ADMIT, receiver.on_award)
        router.add(calls.TAKE_TURN, turns.on_take)
        router.add(calls.OFFER, shedder.on_offer)
        router.add(calls.READ_SLOT_AWARDS, receiver.on_read_slot_awards)
        router.add(calls.SURVEY_TASKS, supervisor.on_survey_tasks)
        router.add(calls.READ_AUDIT, audit.on_read)
        router.add(calls.CERTIFY, signers.on_certify_anywhere)
        router.add_identified(calls.READ_REVOCATION, renewer.on_read_revocation)
        router.add(calls.SUBMIT, fleet.on_submit)
        router.add(calls.RELAY, user_calls.on_relay)
        router.add(calls.STORE_RECORDS, intake.on_store)
        router.add(calls.READ_STACK, lookups.on_read_stack)
        router.add(calls.INSPECT, inspector.on_inspect)
        router.add(learning_calls.READ_LEARNER, learners.on_read_learner)
        router.add(learning_calls.READ_PROFILES, adviser.on_read_profiles)
        router.add(calls.LIST_CONTACTS, status.on_list_contacts)
        router.add(calls.READ_EVENTS, status.on_read_events)
        router.add(calls.READ_USAGE, usage.on_read_usage)
        router.add_streams(streams.open)
        router.add_each(FORWARDED, fleet.on_forward)
        for_stack.add_each(STACK_REPORTS, reports.on_stack_report)
        if cache:
            aggregator = ZoneAggregator(zone, keyring, routines, records, peers, cache, worker)
            router.add_identified(federation_calls.DOWNLOAD_VIA_ZONE, aggregator.on_download)
            router.add_identified(federation_calls.UPLOAD_VIA_ZONE, aggregator.on_upload)
            router.add_identified(federation_calls.SUBMIT_VIA_ZONE, aggregator.on_submit)

        # Who answers for this zone alone, when this node or another zone asks.
        for_zone.add(calls.ANSWER_USER, user_calls.on_answer_user)
        for_zone.add(calls.READ_HOME_RECORD, homes.on_read_home_record)
        for_zone.add(calls.FIND_HOLDERS, holders.on_find)
        for_zone.add(calls.UPLOAD_CHUNKS, blob_service.on_upload)
        for_zone.add(calls.FIND_BLOB, blob_service.on_locate)
        for_zone.add(calls.DOWNLOAD_CHUNKS, blob_service.on_download)
        for_zone.add(calls.UPLOAD_KEYS, key_exchange.on_upload)
        for_zone.add(calls.FIND_KEYS, key_exchange.on_find)
        for_zone.add(calls.LIST_BLOBS, replication.on_list)
        for_zone.add(calls.EXCHANGE_STATUS, exchange.on_exchange)
        for_zone.add(calls.GIVE_TURN, turns.on_give)
        for_zone.add(calls.ASK_ZONE, cross_zone.on_ask_zone)
        for_zone.add(calls.LIST_AUDIT, audit.on_list)
        for_zone.add(calls.CERTIFY, signers.on_certify)
        for_zone.add(calls.FIND_CERTIFICATES, signers.on_find_certificates)
        for_zone.add(calls.FIND_ENDPOINTS, lookups.on_find_endpoints)
        for_zone.add(calls.LIST_ACCOUNTS, quotas.on_list_accounts)
        for_zone.add(calls.SUBMIT, intake.on_submit)
        for_zone.add(calls.LOOK_UP, lookups.on_look_up)
        for_zone.add(calls.FIND, lookups.on_find)
        for_zone.add(calls.DUMP, backups.on_dump)
        for_zone.add(calls.RESTORE, backups.on_restore)
        for_zone.add(calls.CUT_OFF, backups.on_cut_off)
        for_zone.add(calls.RESOLVE, inspector.on_resolve)
        for_zone.add(learning_calls.LIST_LEARNERS, learners.on_list_learners)
        for_zone.add(learning_calls.ADVISE, adviser.on_advise)
        for_zone.add(calls.LIST_NODES, status.on_list_nodes)
        for_zone.add(calls.LIST_TASKS, status.on_list_tasks)
        for_zone.add(calls.LIST_EVENTS, status.on_list_events)
        for_zone.add(calls.EXPLAIN, explainer.on_explain)
        for_zone.add(calls.PREVIEW, explainer.on_preview)
        for_zone.add(calls.PLAN_MOVES, moves.on_plan_moves)
        for_zone.add(calls.REBALANCE, moves.on_rebalance)
        for_zone.add(calls.GATHER_BIDS, explainer.on_gather_bids)
        for_zone.add(calls.LIST_USAGE, usage.on_list_usage)
        router.add_each_identified(list(filter(is_private, for_zone.handlers)), user_calls.on_unsigned)

        self._settings, self._enrolment, self._clock, self._transport = settings, enrolment, clock, transport
        self._failure: asyncio.Future[FogorchError] = asyncio.get_running_loop().create_future()

    @property
    def is_settled(self) -> bool:
        return self._sync.settled

    @property
    def is_removed(self) -> bool:
        return self.keyring.identity.key in self.records.revoked

    @property
    def zones_known(self) -> int:
        """A gateway comes to know all."""
        return len(self._gateway.directory.zone_records) if self.membership.is_gateway else 0

    async def start(self) -> None:
        self.records.receive(self._enrolment.first_contacts, source="")
        await self._announcer.announce()
        await self._migration.begin()
        await self._replication.begin()
        await self._recovery.begin()
        await self._supervisor.adopt()
        if self._outbound:
            self._outbound.refresh()
        self._round_trips.on_tasks()
        await self._monitor.measure()
        await self._transport.serve(self.router)
        await self._accept_joins()
        for loop in (
            self._buffer.run,
            self.publisher.run,
            self._announcer.run,
            self._run_until_removed,
            self._gossip.run,
            self._sync.settle,
            self._failures.watch,
            self._failures.judge,
            self._monitor.run,
            self.anomalies.run,
            lambda: self._engine.scan_disks(5 * self._settings.monitoring.step_s),
            lambda: self._images.run(5 * self._settings.monitoring.step_s),
            lambda: self._gateway.run(self._homes.register_all),
            self._steward.run,
            self._coordinator.run,
            self._reconciler.run,
            self._supervisor.run,
            lambda: self._engine.watch(self._supervisor.resurvey),
            lambda: self._engine.keep_pinging(
                self._settings.timing.engine_grace_s, self._supervisor.resurvey
            ),
        ):
            self.routines.keep(loop)

    def look_for_accelerators(self, find: Callable[[], tuple[Accelerator, ...]]) -> None:
        def offer(found: tuple[Accelerator, ...]) -> None:
            self._announcer.amend(lambda node_record: replace(node_record, accelerators=found))

        self.routines.keep(lambda: rediscover(self._settings.accelerators, find, offer, sleep))

    def protect_reservations(self) -> None:
        """For a real host. A simulated kernel reads them from the launches."""
        protection = MemoryProtection(self._table, self._engine)
        self._engine.surveyed.subscribe(protection.mark)
        self._monitor.sampled.subscribe(protection.mark)
        self.routines.keep(protection.run)

    async def failure(self) -> Exception:
        """Returns if the agent finds that it must not go on."""
        return await self._failure

    async def stop(self, *, farewell: bool = True) -> None:
        """Containers keep running. After a farewell, the others leave this node's work alone for a while."""
        await self.routines.close()
        await self._transport.stop_serving()
        if farewell:
            await self._failures.say_farewell(self.publisher.publish().signed)
        await self._buffer.try_flush()
        await self._history.flush()
        await self._transport.close()

    def _fail(self, error: FogorchError) -> None:
        if not self._failure.done():
            self._failure.set_result(error)

    def _state_platform(self) -> None:
        if own := self._engine.survey.platform:
            self._announcer.amend(
                lambda node_record: replace(node_record, os=own.os, arch=own.arch, variant=own.variant)
            )

    async def _accept_stream(self, opening: Opening) -> Pipe:
        if opening.dial and self._inbound:
            return await self._inbound.answer(opening.dial, opening.hello, is_for_zone=not opening.node)
        if opening.session:
            return await self._console.attach(opening.session)
        raise ProtocolError(f"{self.me} takes no such stream")

    async def _accept_joins(self) -> None:
        authority = self._enrolment.authority
        if authority and calls.JOIN not in self.router.handlers:
            signer = Signer(
                self.keyring,
                self._clock,
                self._buffer,
                self.records,
                self.membership,
                lambda: self._enrolment.authority,
                self._settings.certificate_life_s,
                self._sync,
                self._audit,
                self._intake,
            )
            joins = JoinEndpoint(
                self._clock,
                self._buffer,
                self.events,
                self.records,
                self.membership,
                signer,
                self._gateway,
                self._zone_client,
            )
            self.records.changes(Account).subscribe(signer.on_account)
            self.router.add(calls.SIGN, signer.on_sign)
            self.router.add(calls.RENEW, signer.on_renew)
            self.router.add(calls.JOIN, joins.on_join)
            self.router.add(calls.ANNOUNCE, joins.on_announce)
            self.router.add(calls.READ_ENROLMENT, joins.on_read_enrolment)
            await self._transport.accept_joins(self.router)

    async def _take_up(self, enrolment: Enrolment) -> None:
        self._enrolment = enrolment
        self.keyring.renew(enrolment.credentials)
        self._transport.renew(enrolment.credentials)
        await self._accept_joins()
        await self._announcer.announce()

    async def _run_until_removed(self) -> None:
        """Until this node is removed. Its work has been started elsewhere then, so it ends its own."""
        await self._renewer.run()
        while held := list(self._table):
            for local in held:
                self._table.stop(local.task.slot, "this node was removed")
            await sleep(self._settings.timing.retry_s)
        self._fail(
            RevokedError(f"{self.me} has been removed from the cluster; to join anew, empty its data folder")
        )
