"""Reads records for a user. Gossip may still be under way, so it first asks the nodes that store them."""

from dataclasses import dataclass

from fogorch.records.members import ControllerRecord
from fogorch.records.requests import VERSION_FLOOR_KEY, Request, VersionFloor, request_key
from fogorch.records.rollouts import Rollout, rollout_key
from fogorch.records.tasks import SOUND
from fogorch.rpc import calls
from fogorch.rpc.messages import LearningEndpoints, News, Nothing, Query, StackRecords, Wanted
from node_agent.api.intake import COPIES, holders_of
from node_agent.gossip.broadcast import Gossip
from node_agent.membership.members import Membership
from node_agent.store.records import RecordStore
from node_agent.transport.peers import Peers


@dataclass(eq=False, repr=False)
class Lookups:
    _records: RecordStore
    _membership: Membership
    _peers: Peers
    _gossip: Gossip

    async def on_look_up(self, caller: str, query: Query) -> StackRecords:
        replies = await self._peers.try_each(self._holders(query.stack), calls.READ_STACK, query)
        for node, reply in replies.items():
            self._records.receive(
                filter(None, (*reply.bindings, reply.request, reply.rollout, reply.version_floor)), node
            )
        return await self.on_read_stack(caller, query)

    async def on_find(self, caller: str, wanted: Wanted) -> News:
        holders = dict.fromkeys(node for key in wanted.keys for node in self._holders(key))
        for node, news in (await self._peers.try_each(list(holders), calls.FETCH, wanted)).items():
            self._records.receive(news.records, node)
        entries = self._records.entries
        return News(tuple(entries[key].signed for key in wanted.keys if key in entries))

    async def on_read_stack(self, caller: str, query: Query) -> StackRecords:
        broken = await self._broken(query.stack)
        request = self._records.get(Request, request_key(query.stack))
        rollout = self._records.get(Rollout, rollout_key(query.stack))
        floor = self._records.get(VersionFloor, VERSION_FLOOR_KEY)
        bindings = self._records.instances.bindings.get(query.stack, {})
        return StackRecords(
            self._membership.me,
            request.signed if request else None,
            tuple(entry.signed for entry in bindings.values()),
            self._records.zone,
            rollout=rollout.signed if rollout else None,
            broken=broken,
            protocol=self._membership.own.record.protocol,
            version_floor=floor.signed if floor else None,
        )

    async def on_find_endpoints(self, caller: str, _: Query) -> LearningEndpoints:
        membership = self._membership
        gateway = next(filter(membership.is_alive, membership.gateways), membership.me)
        controllers = tuple(entry.signed for entry in self._records.all(ControllerRecord))
        return LearningEndpoints(controllers, membership.address_of(gateway))

    def _holders(self, key: str) -> list[str]:
        return holders_of(key, self._membership)[: COPIES - 1]

    async def _broken(self, stack: str) -> tuple[str, ...]:
        """Returns the services with no sound copy. Their update is unguarded, so their hosts must confirm."""
        doubted = {node for hosts in self._unsound(stack).values() for node in hosts}
        heard = await self._gossip.pull(doubted, calls.READ_TASKS, Nothing())
        return tuple(sorted(service for service, hosts in self._unsound(stack).items() if hosts <= heard))

    def _unsound(self, stack: str) -> dict[str, set[str]]:
        """Returns the hosts of each service that has no sound copy."""
        hosts, sound = dict[str, set[str]](), set()
        for node, tasks in self._records.instances.zone_tasks.of(stack).items():
            for status in (status for task in tasks if not task.stopping for status in task.services):
                hosts.setdefault(status.service, set()).add(node)
                if status.state in SOUND:
                    sound.add(status.service)
        return {service: nodes for service, nodes in hosts.items() if service not in sound}
