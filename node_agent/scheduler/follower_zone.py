"""A stack's steward away from its home: it pulls changes, and may stand in for a home that is lost.

The zone's own auctions heal its slots whether or not the home answers. It never passes work on.
"""

from contextlib import suppress
from dataclasses import replace

from fogorch.errors import StoreError
from fogorch.records.assignments import Posting
from node_agent.membership.knowledge import Knowledge
from node_agent.scheduler.instance import Territory
from node_agent.scheduler.loops import Liaison, Liaisons
from node_agent.scheduler.status_exchange import Dossiers
from node_agent.scheduler.steward import Steward
from node_agent.scheduler.zone_snapshot import Survey


class Follower:
    def __init__(self, knowledge: Knowledge, steward: Steward, dossiers: Dossiers) -> None:
        self._k = knowledge
        self._steward = steward
        self._liaisons = Liaisons(knowledge, dossiers, self._is_needed, self._tend)
        steward.on_review.append(self._liaisons.review)

    def _is_needed(self, stack: str) -> bool:
        k, request = self._k, self._k.ledger.requests[stack].record
        return (
            request.home != k.zone
            and bool(k.ledger.other_zones)
            and self._steward.is_in_charge(stack)
            and Territory(k.ledger, request).takes_part
        )

    async def _tend(self, liaison: Liaison) -> bool:
        k = self._k
        current, lost = await self._liaisons.confer(liaison, [k.ledger.requests[liaison.stack].record.home])
        request = k.ledger.requests[liaison.stack].record
        territory, survey = Territory(k.ledger, request), Survey(request, liaison.dossiers, current, lost)
        groups = request.stack.groups if territory.allotment.standby == k.zone else ()
        postings = []
        for group in (group for group in groups if group.outlives_zone and not group.claims):
            for slot in ((group.name, replica) for replica in range(group.replicas)):
                posting = territory.allotment.by_slot.get(slot, Posting(*slot, request.home))
                covering = territory.own.by_slot.get(slot)
                if posting.zone != request.home or survey.has_healthy_copy(
                    request.home, group, posting.replica
                ):
                    continue
                if covering or (lost and survey.needs_zone(group, posting)):
                    postings.append(covering or replace(survey.reposted(posting, k.zone), former=""))
        if tuple(postings) == territory.own.postings:
            return False
        with suppress(StoreError):
            await k.ledger.promise(
                [replace(territory.own, epoch=territory.own.epoch + 1, postings=tuple(postings))]
            )
            message = f"zone {k.zone} runs {len(postings)} of {liaison.stack} for zone {request.home}"
            k.events.record("standing-in", message, liaison.stack)
            return True
        return False
