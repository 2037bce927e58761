"""What a node of another zone may learn here, unless it asks for a user: only what concerns its own zone."""

from dataclasses import dataclass
from typing import Any

from fogorch.errors import DeniedError, NotFoundError
from fogorch.records.assignments import ZoneAssignment, ZoneStatus
from fogorch.records.members import node_key
from fogorch.records.requests import Request
from fogorch.rpc import calls
from fogorch.rpc.calls import Call
from fogorch.rpc.relaying import is_private
from fogorch.rpc.router import Router
from fogorch.security.identity import Identity
from fogorch.spec.names import NO_STACK
from node_agent.store.instances import Instance
from node_agent.store.records import RecordStore


@dataclass(eq=False, repr=False)
class ZoneAccess:
    """The calls of `for_stack` are the reports on one stack, for which its zones ask each other."""

    _records: RecordStore
    _for_stack: Router

    def screen(self, caller: Identity, call: Call[Any, Any], argument: Any) -> object:
        """Raises if the call is refused. Returns a reply if it is not to reach its handler."""
        if call is calls.EXCHANGE_STATUS:
            return None if self._may_exchange(caller.zone, argument) else ZoneStatus(argument.stack)
        is_guarded = is_private(call) or call is calls.GIVE_TURN
        if is_guarded and not self._may_ask(caller.zone, call, argument):
            raise DeniedError(f"{caller.name} may not call {call.name}: that does not concern its zone")
        return None

    def _may_ask(self, zone: str, call: Call[Any, Any], argument: Any) -> bool:
        instances = self._records.instances
        if call is calls.FIND:
            return all(key.startswith(node_key("")) for key in argument.keys)
        if call is calls.LIST_ACCOUNTS:
            return bool(argument.name)  # To check that user's quota.
        if call is calls.GIVE_TURN:
            return argument.stack in instances and instances[argument.stack].home == zone
        if call not in self._for_stack.handlers or not argument.stack:
            return False
        if not (instance := instances.get(argument.stack)):
            raise NotFoundError(f"{NO_STACK} {argument.stack[:80]!r}")  # With no hint at the names here.
        return _has_part(zone, instance, instance.assignment)

    def _may_exchange(self, zone: str, theirs: ZoneStatus) -> bool:
        """A restored home may have forgotten a follower. An empty reply makes that show its records."""
        if not (instance := self._records.instances.get(theirs.stack)):
            return True  # There is nothing to give away, and its home may be bringing it.
        if _has_part(zone, instance, instance.assignment):
            return True
        for signed in (signed for signed in theirs.records if signed.is_a(Request, ZoneAssignment)):
            match self._records.verify(signed).record:
                case Request(home=home) if home != instance.home:
                    raise DeniedError(f"zone {self._records.zone} has another stack named {instance.name}")
                case ZoneAssignment() as shown if shown.key == instance.assignment.key:
                    return _has_part(zone, instance, shown)
        return False


def _has_part(zone: str, instance: Instance, assignment: ZoneAssignment) -> bool:
    return zone == instance.home or zone in assignment.followers or zone in assignment.former_followers
