"""`scale`: the next version of a stack, with other numbers of replicas."""

from collections.abc import Mapping
from dataclasses import replace

from fogorch.client import drafts, safeguards
from fogorch.client.author import Author
from fogorch.client.receipts import Receipt
from fogorch.core import calls
from fogorch.core.messages import Query


def scale(author: Author, stack: str, replicas: Mapping[str, int]) -> Receipt:
    basis = author.look_up_current(stack)
    draft, warnings = drafts.scaled(basis.request, replicas), list[str]()
    for old, new in zip(basis.request.stack.groups, draft.stack.groups, strict=True):
        if new.replicas != old.replicas:
            may_have_data = old.is_tied_by_image_volumes and len(old.services) > 1
            tasks = author.connection.call(calls.LIST_TASKS, Query(stack)).tasks if may_have_data else ()
            warnings += safeguards.check_scale(old, new.replicas, replicas, basis.bindings, tasks)
    note = " ".join(["scale", *(f"{service}={count}" for service, count in replicas.items())])
    receipt = author.revise(basis, draft, note)
    return replace(receipt, warnings=(*warnings, *receipt.warnings))
