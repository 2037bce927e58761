"""What it takes for another shape of a stack to follow the one in effect, by a deploy or by a rollback."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from fogorch.client import drafts, history, image_volumes, safeguards
from fogorch.client.author import Author, Basis
from fogorch.client.image_volumes import Declared
from fogorch.client.origins import origins
from fogorch.core import calls
from fogorch.core.messages import Query
from fogorch.core.reports import TaskInfo
from fogorch.core.requests import Request
from fogorch.core.stack import Stack
from fogorch.core.tasks import State


class Succession:
    def __init__(self, author: Author, basis: Basis, *, allow_empty: bool) -> None:
        self.warnings: list[str] = []
        self._author = author
        self._basis = basis
        self._allow_empty = allow_empty

    @cached_property
    def tasks(self) -> Sequence[TaskInfo]:
        request = self._basis.request
        query = Query(request.stack.name, is_fresh=True)
        return () if request.deleted else self._author.connection.call(calls.LIST_TASKS, query).tasks

    @property
    def has_work_to_resume(self) -> bool:
        """A deploy starts what has failed or was stopped by hand, even if the file is the same."""
        return any(t.state is State.STOPPED or (t.state is State.FAILED and not t.is_job) for t in self.tasks)

    def draft(self, stack: Stack, declared: Declared) -> Request:
        """Raises if that would lose or clone data."""
        basis, tasks = self._basis, self.tasks
        request, known = basis.request, history.with_data(self._author, basis)
        found = {task.service for task in tasks if task.keeps_data}
        last = image_volumes.in_hindsight(known, declared)
        stack = image_volumes.with_image_volumes(stack, declared, last, found)
        stack = image_volumes.with_same_volumes(stack, declared, last)
        safeguards.check_definitions(stack, last, is_running=not request.deleted)
        if not self._allow_empty:
            safeguards.check_unnamed_volumes(stack, last)
        places = origins(stack, last, basis.bindings, tasks, allow_empty=self._allow_empty)
        by_slot = {(each.group, each.replica): each for each in (*request.origins, *places)}
        self.warnings += [*image_volumes.notices(stack, request.stack), *safeguards.swaps(stack, last)]
        rebuilt = {task.service for task in tasks if task.is_image_outdated}
        stack = drafts.with_generations(stack, request.stack, rebuilt)
        return drafts.redeployed(replace(request, origins=tuple(by_slot.values())), stack)
