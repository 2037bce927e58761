"""Checks what users submit against the zone's caps, and what providers submit against grants and quotas.

A quota is counted over the zones that answer. So two zones that cannot reach each other can both hand out
what is left of it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from fogorch.errors import DeniedError, InputError
from fogorch.records.bindings import Binding
from fogorch.records.requests import ChangeKind, Request
from fogorch.records.revocations import Revocation
from fogorch.records.rollouts import PastVersion
from fogorch.records.users import Account, AccountReport, Footprint, Quota, UserQuery, total
from fogorch.records.zones import HomeRecord
from fogorch.rpc import calls
from fogorch.security.grants import lacking
from fogorch.security.identity import Role
from fogorch.spec.names import owner_of
from fogorch.spec.stack import Group
from node_agent.membership.members import Membership
from node_agent.store.instances import Instance, Instances
from node_agent.store.records import Entry, RecordStore
from node_agent.zones.client import ZoneClient

MAX_KEYS = 10_000
"""The cap on each kind of record that users could add without end, such as stacks, tokens and taints."""
MAX_NAMES_OF_PROVIDER = 1000

_LARGEST_LEAP = 1000
_UNCAPPED = (Revocation, PastVersion, Binding)


@dataclass(eq=False, repr=False)
class Quotas:
    _records: RecordStore
    _instances: Instances
    _membership: Membership
    _zone_client: ZoneClient

    async def check(self, entries: Sequence[Entry]) -> None:
        held = self._records.entries
        fresh = [entry for entry in entries if entry.key not in held or entry.order > held[entry.key].order]
        self._check_caps([entry for entry in fresh if entry.key not in held])
        provided = [entry for entry in fresh if entry.author.role is Role.PROVIDER]
        requests = [entry.record for entry in provided if isinstance(entry.record, Request)]
        if len(requests) > 1:
            raise InputError("a provider changes one stack at a time")
        for entry in provided:
            self._check_belongs(entry.record, requests)
        for entry in fresh:
            self._check_grants(entry)
        for request in requests:
            await self._check_request(request)

    async def on_list_accounts(self, caller: str, query: UserQuery) -> AccountReport:
        return self._report(query)

    def _check_grants(self, entry: Entry) -> None:
        """An administrator vouches for a spec by deploying its file, but not by `scale` or `rollback`."""
        record, is_admin = entry.record, entry.author.role is Role.ADMIN
        if not isinstance(record, Request | PastVersion):
            return
        owner, held = owner_of(record.stack.name), self._instances.get(record.stack.name)
        is_exempt = isinstance(record, PastVersion) or ChangeKind.of(record.note) is ChangeKind.DEPLOY
        if is_admin and (is_exempt or not self._records.provider(owner)):
            return
        known = {group.revision for group in (*held.stack.groups, *held.request.earlier)} if held else set()
        is_vouched = is_admin and held and held.entry.author.role is Role.ADMIN
        if isinstance(record, Request) and not is_vouched:
            groups = [*record.stack.groups, *_other_than(known, record.earlier)]
        else:
            groups = _other_than(known, record.stack.groups)
        if missing := lacking(owner, groups, self._records.grants_of(owner)):
            raise DeniedError(missing)

    def _check_caps(self, new: Sequence[Entry]) -> None:
        """It counts only once the record store is large enough for a cap to be near."""
        if not new or len(self._records.entries) + len(new) <= MAX_KEYS:
            return
        counts = Counter(type(entry.record) for entry in (*self._records.entries.values(), *new))
        for kind in (type(entry.record) for entry in new if not isinstance(entry.record, _UNCAPPED)):
            if counts[kind] > MAX_KEYS:
                what = "names of stacks; use an old one again" if kind is Request else f"of {kind.__name__}"
                raise InputError(f"zone {self._records.zone} keeps {MAX_KEYS:,} {what}")

    def _check_belongs(self, record: object, requests: Sequence[Request]) -> None:
        """Otherwise a provider could fill the zone with records of stacks and data that never were."""
        if not isinstance(record, PastVersion | Binding):
            return
        stack = record.stack.name if isinstance(record, PastVersion) else record.stack
        held = self._instances.get(stack)
        known = [*requests, held.request] if held else requests
        groups = [group for request in known if request.stack.name == stack for group in request.stack.groups]
        if isinstance(record, PastVersion):
            is_known = any(request.stack.name == stack for request in known)
        else:
            is_claimed = any(record.claim in g.claims and record.replica < g.replicas for g in groups)
            is_known = is_claimed or record.key in self._records.entries
        if not is_known:
            raise InputError(f"{record.key[:120]} belongs to no request")

    async def _check_request(self, request: Request) -> None:
        name, owner = request.stack.name, owner_of(request.stack.name)
        held, account = self._instances.get(name), self._records.provider(owner)
        if not account:
            raise DeniedError(
                f"zone {self._records.zone} has not heard of the provider {owner} yet; try again in a moment"
            )
        if request.counter > (held.request.counter if held else 0) + _LARGEST_LEAP:
            raise InputError(f"version {request.counter} is too far ahead of the last one of {name}")
        if not held and sum(owner_of(stack) == owner for stack in self._instances) >= MAX_NAMES_OF_PROVIDER:
            raise InputError(
                f"{owner} has used {MAX_NAMES_OF_PROVIDER:,} names of stacks; use an old one again"
            )
        home = request.home_record
        if home and self._records.verify(home).record != HomeRecord(name, request.home):
            raise InputError(f"the request for {name} has another's home record")
        if account.quota != Quota() and not request.deleted:
            running = {group.revision for group in held.stack.groups} if held else set()
            _check_limits([*request.stack.groups, *_other_than(running, request.earlier)], account)
            await self._check_quota(request, account)

    async def _check_quota(self, request: Request, account: Account) -> None:
        """A change that takes no more than before is always allowed."""
        query, new = UserQuery(account.name), Footprint.of(request.stack, request.earlier)
        zones = await self._zone_client.other_zones()
        others, _ = await self._zone_client.ask_each(zones, calls.LIST_ACCOUNTS, query)
        reports = [*others.values(), self._report(query)]
        nodes = sum(count for report in reports for count in report.nodes)
        before = [footprint for report in reports for footprint in report.footprints]
        after = total([new, *(each for each in before if each.stack != new.stack)], nodes)
        amounts = zip(*map(astuple, (account.quota, total(before, nodes), after)), strict=True)
        for axis, (limit, used, wanted) in enumerate(amounts):
            if limit and wanted > max(limit, used):
                raise DeniedError(
                    f"with this, {account.name} would have {after.in_words()[axis]}, "
                    f"and its quota is {account.quota.in_words()[axis]}"
                )

    def _report(self, query: UserQuery) -> AccountReport:
        accounts = [entry for entry in self._records.all(Account) if query.name in ("", entry.record.name)]
        providers = {entry.record.name for entry in accounts if entry.record.role is Role.PROVIDER}
        homed = (each for each in self._instances.values() if each.is_home and not each.request.deleted)
        return AccountReport(
            tuple(entry.signed for entry in accounts),
            tuple(key for entry in accounts if (key := entry.record.fingerprint) in self._records.revoked),
            tuple(_footprint(each) for each in homed if owner_of(each.name) in providers),
            (len(self._membership.members),),
        )


def _footprint(instance: Instance) -> Footprint:
    updating = {update.group for update in instance.updates if not update.is_over}
    return Footprint.of(instance.stack, [g for g in instance.request.earlier if g.name in updating])


def _other_than(revisions: set[str], groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if group.revision not in revisions]


def _check_limits(groups: Sequence[Group], account: Account) -> None:
    """A quota of cores or memory means nothing for a service that may use any amount."""
    for service in (service for group in groups for service in group.services):
        has_cores = service.limits.cpu_millis and not {"cpu_quota", "cpu_period"} & service.options.keys()
        if account.quota.cpu_millis and not has_cores:
            key = "cpus, and no cpu_quota or cpu_period"
        elif account.quota.memory_bytes and not service.limits.memory_bytes:
            key = "memory"
        else:
            continue
        raise DeniedError(f"under {account.name}'s quota, {service.name} needs deploy.resources.limits.{key}")
