"""What it takes for another spec of a stack to follow the one in effect, whichever command asks for it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from fogorch.client import history, image_volumes, request_edits, safeguards
from fogorch.client.image_volumes import Declared
from fogorch.client.nodes import suits
from fogorch.client.origins import Origins
from fogorch.client.receipts import Receipt
from fogorch.client.record_client import RecordClient, StackState
from fogorch.errors import InputError
from fogorch.records.bindings import Binding
from fogorch.records.requests import DEPLOY, PURGE, Request
from fogorch.rpc import calls
from fogorch.rpc.messages import Query
from fogorch.rpc.reports import TaskInfo
from fogorch.spec.stack import Stack

_WAY_OUT = "if it may start afresh, or you have copied the data, repeat this with --allow-empty"


class StackChange:
    """`declared` is what is known of images' volumes. Unless the user `accepts_loss`, that is refused."""

    def __init__(
        self,
        author: RecordClient,
        state: StackState,
        declared: Declared,
        *,
        accepts_loss: bool = False,
        way_out: str = _WAY_OUT,
    ) -> None:
        self.warnings: list[str] = []
        self._author = author
        self._state = state
        self._declared = declared
        self._accepts_loss = accepts_loss
        self._way_out = way_out
        self._steps: Sequence[Binding] = ()

    @cached_property
    def tasks(self) -> Sequence[TaskInfo]:
        request = self._state.request
        query = Query(request.stack.name, request.home, is_fresh=True)
        return () if request.deleted else self._author.connection.call(calls.LIST_TASKS, query).tasks

    @cached_property
    def last(self) -> Stack:
        """The version whose data the nodes have, with all that is now known of its images."""
        return image_volumes.in_hindsight(
            history.with_data(self._author, self._state), self._declared, self.tasks
        )

    def refuse(self, loss: str) -> None:
        if not self._accepts_loss:
            raise InputError(f"{loss}; {self._way_out}")

    def draft(self, stack: Stack, restarted: Sequence[str] = ()) -> Request:
        """Raises if that would lose or clone data."""
        state, request, last = self._state, self._state.request, self.last
        stack = image_volumes.with_image_volumes(stack, self._declared, last)
        stack = image_volumes.with_same_volumes(stack, self._declared, last)
        safeguards.check_definitions(stack, last, state.bindings, None if request.deleted else self.tasks)
        left = safeguards.unnamed_volumes_left(stack, last, self._declared)
        for loss in (*left, *safeguards.sources_dropped(stack, last)):
            self.refuse(loss)
        origins = self._origins()
        origins.check_global(stack)
        request = replace(request, origins=origins.of(stack))
        for relapse in origins.relapses:
            raise InputError(relapse)
        self._steps = origins.steps
        self.warnings += [*image_volumes.notices(stack, request.stack), *safeguards.swaps(stack, last)]
        return request_edits.redeployed(
            request, request_edits.with_generations(stack, request.stack, restarted)
        )

    def submit(self, draft: Request, why: str) -> Receipt:
        """A deploy starts what has failed or was stopped by hand, even if the file is the same."""
        anyway = why == DEPLOY and any(task.awaits_deploy for task in self.tasks)
        receipt = self._author.revise(self._in_hindsight, draft, why, anyway=anyway, steps=self._steps)
        return replace(receipt, warnings=(*self.warnings, *receipt.warnings))

    def remove(self, *, volumes: bool) -> Receipt:
        state = self._state
        draft = request_edits.removed(state.request)
        if volumes:
            groups = history.with_data(self._author, state).groups
            external = {v.engine_name(draft.stack.name, 0) for g in groups for v in g.volumes if v.external}
            spared = tuple(sorted(external)) if groups else draft.spared
            return self._author.revise(
                state, replace(draft, origins=(), fresh_starts=(), spared=spared), PURGE
            )
        if not state.request.deleted:
            # Once its tasks are gone, only the request and its history can tell where such data is.
            draft = replace(draft, origins=self._origins().of(draft.stack))
        return self._author.revise(self._in_hindsight, draft, "rm")

    @property
    def _in_hindsight(self) -> StackState:
        return self._state if self._state.request.deleted else replace(self._state, remembered=self.last)

    def _origins(self) -> Origins:
        state, connection = self._state, self._author.connection
        return Origins(
            self.last,
            state.request.origins,
            state.bindings,
            self.tasks,
            self.refuse,
            lambda node, group: not group.constraints or suits(connection, node, group.constraints),
        )
