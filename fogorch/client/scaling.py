"""`scale`: the next version of a stack, with other numbers of replicas."""

from collections.abc import Mapping

from fogorch.client import request_edits, safeguards
from fogorch.client.receipts import Receipt
from fogorch.client.record_client import RecordClient
from fogorch.client.stack_change import StackChange


def scale(author: RecordClient, stack: str, replicas: Mapping[str, int]) -> Receipt:
    state = author.look_up_current(stack)
    scaled = request_edits.scaled(state.request.stack, replicas)
    change = StackChange(author, state, {}, way_out="try again later")
    draft = change.draft(scaled)
    for old, new in zip(state.request.stack.groups, draft.stack.groups, strict=True):
        if new.replicas != old.replicas:
            change.warnings += safeguards.check_scale(new, old.replicas, replicas, state.bindings)
    note = " ".join(["scale", *(f"{service}={count}" for service, count in replicas.items())])
    return change.submit(draft, note)
