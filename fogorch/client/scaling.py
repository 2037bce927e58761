"""`scale`: the next version of a stack, with other numbers of replicas."""

from collections.abc import Mapping

from fogorch.client import drafts, safeguards
from fogorch.client.author import Author
from fogorch.client.receipts import Receipt
from fogorch.client.succession import Succession


def scale(author: Author, stack: str, replicas: Mapping[str, int]) -> Receipt:
    basis = author.look_up_current(stack)
    scaled = drafts.scaled(basis.request.stack, replicas)
    succession = Succession(author, basis, {}, way_out="try again later")
    draft = succession.draft(scaled)
    for old, new in zip(basis.request.stack.groups, draft.stack.groups, strict=True):
        if new.replicas != old.replicas:
            succession.warnings += safeguards.check_scale(new, old.replicas, replicas, basis.bindings)
    note = " ".join(["scale", *(f"{service}={count}" for service, count in replicas.items())])
    return succession.submit(draft, note)
