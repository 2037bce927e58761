"""Replaces the spec of a stack without losing its data. Deploy, scale, rollback and rm all go this way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from fogorch.client import history, image_volumes, request_edits, safeguards
from fogorch.client.image_volumes import Declared
from fogorch.client.images import ImageResolver
from fogorch.client.key_boxes import with_boxes_of
from fogorch.client.key_client import KeyClient
from fogorch.client.nodes import meets_constraints
from fogorch.client.origins import Origins
from fogorch.client.record_client import Receipt, RecordClient, StackState
from fogorch.client.sealing import Sealer
from fogorch.errors import InputError
from fogorch.records.bindings import Binding
from fogorch.records.requests import ChangeKind, Request
from fogorch.rpc import calls
from fogorch.rpc.messages import Query
from fogorch.rpc.reports import TaskInfo, TaskReport
from fogorch.spec.stack import Stack


class DataLossError(InputError):
    """The change would leave data behind, and the user has not agreed to that."""


@dataclass(eq=False, repr=False)
class StackChange:
    """`_declared` has the volumes of images. A loss of data is refused unless the user `accepts_loss`."""

    _records: RecordClient
    _state: StackState
    _declared: Declared
    accepts_loss: bool = False
    way_out: str = "if it may start afresh, or you have copied the data, repeat this with --allow-empty"

    def __post_init__(self) -> None:
        self.warnings: list[str] = []
        self._steps: Sequence[Binding] = ()

    @cached_property
    def _report(self) -> TaskReport:
        request = self._state.request
        query = Query(request.stack.name, request.home, is_fresh=True)
        return TaskReport(()) if request.deleted else self._records.connection.call(calls.LIST_TASKS, query)

    @property
    def tasks(self) -> Sequence[TaskInfo]:
        return self._report.tasks

    @cached_property
    def last(self) -> Stack:
        """The version whose data the nodes have, with all that is now known of its images."""
        stack = history.with_data(self._records, self._state)
        return image_volumes.with_found_volumes(stack, self._declared, self.tasks)

    def refuse(self, loss: str) -> None:
        if not self.accepts_loss:
            raise DataLossError(f"{loss}; {self.way_out}")

    def draft(self, stack: Stack, restarted: Sequence[str] = ()) -> Request:
        """The next request, not yet numbered or signed. Raises if it would lose or clone data."""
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
        if origins.stale_data:
            raise InputError(origins.stale_data[0])
        self._steps = origins.steps
        self.warnings += [*image_volumes.notices(stack, request.stack), *safeguards.swaps(stack, last)]
        stack = with_boxes_of(request, stack)
        return request_edits.redeployed(
            request, request_edits.with_generations(stack, request.stack, restarted)
        )

    def submit(
        self,
        draft: Request,
        command: str,
        *,
        is_deploy: bool = False,
        anyway: bool = False,
        now: bool = False,
    ) -> Receipt:
        """A deploy starts what has failed or was stopped by hand, even if the file is the same."""
        anyway |= is_deploy and any(task.awaits_deploy for task in self.tasks)
        receipt = self._records.revise(
            self._completed_state,
            draft,
            command,
            is_deploy=is_deploy,
            anyway=anyway,
            urgent=request_edits.every_group(draft.stack) if now else (),
            steps=self._steps,
        )
        return replace(receipt, warnings=(*self.warnings, *receipt.warnings))

    def remove(self, *, volumes: bool) -> Receipt:
        state = self._state
        draft = request_edits.removed(state.request)
        if volumes:
            groups = history.with_data(self._records, state).groups
            external = {v.engine_name(draft.stack.name, 0) for g in groups for v in g.volumes if v.external}
            spared = tuple(sorted(external)) if groups else draft.spared
            draft = replace(draft, origins=(), fresh_starts=(), spared=spared)
            return self._records.revise(state, draft, ChangeKind.PURGE, deletes_data=True)
        if not state.request.deleted:
            # Once its tasks are gone, only the request and its history can tell where such data is.
            draft = replace(draft, origins=self._origins().of(draft.stack))
        return self._records.revise(self._completed_state, draft, "rm")

    @property
    def _completed_state(self) -> StackState:
        if self._state.request.deleted:
            return self._state
        return replace(self._state, remembered=self.last, failures=self._report.failures)

    def _origins(self) -> Origins:
        state, fits = self._state, partial(meets_constraints, self._records.connection)
        return Origins(self.last, state.request.origins, state.bindings, self.tasks, self.refuse, fits)


def scale(records: RecordClient, stack: str, replicas: Mapping[str, int]) -> Receipt:
    state = records.look_up_current(stack)
    scaled = request_edits.scaled(state.request.stack, replicas)
    change = StackChange(records, state, {}, way_out="try again later")
    draft = change.draft(scaled)
    for old, new in zip(state.request.stack.groups, draft.stack.groups, strict=True):
        if new.replicas != old.replicas:
            change.warnings += safeguards.check_scale(new, old.replicas, replicas, state.bindings)
    return change.submit(draft, " ".join(["scale", *(f"{name}={count}" for name, count in replicas.items())]))


def roll_back(
    records: RecordClient, stack: str, version: int | None, *, use_existing: bool, now: bool
) -> Receipt:
    state = records.look_up_known(stack)
    past = history.target(records, state, version)
    way_out = "to go back to the data that it had then, repeat this with --use-existing"
    key_client = KeyClient(records, state.request, state.bindings)
    declared = ImageResolver(records, key_client, state.request).inspect(past.stack)
    change = StackChange(records, state, declared, accepts_loss=use_existing, way_out=way_out)
    sealer = Sealer(records, key_client, state)
    draft = change.draft(sealer.with_new_boxes(past.stack))
    change.warnings += sealer.warnings
    for swap in safeguards.swaps(draft.stack, change.last):
        change.refuse(swap)
    return change.submit(draft, f"rollback to {past.counter}", now=now)
