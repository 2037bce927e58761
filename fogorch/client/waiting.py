"""Waits for a stack to be as its request says."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from fogorch.client.connection import Connection
from fogorch.client.record_client import Receipt, digest_text
from fogorch.errors import NotFoundError, NotRunningError, SupersededError
from fogorch.records.rollouts import Direction, FailedCopy
from fogorch.records.tasks import State
from fogorch.rpc import calls
from fogorch.rpc.messages import Query
from fogorch.rpc.reports import TaskInfo, TaskReport

_POLL_S = 0.1
_STEADY_S = 0.4  # A program that crashes at once is "running" for a moment too.
_MAX_RESTARTS = 5


class UpdateFailedError(NotRunningError):
    def __init__(self, message: str, failures: Sequence[FailedCopy] = ()) -> None:
        super().__init__(message)
        self.failures = failures


def wait(
    connection: Connection,
    receipt: Receipt,
    timeout_s: float,
    on_progress: Callable[[Sequence[TaskInfo]], None],
) -> tuple[TaskInfo, ...]:
    started_at = changed_at = connection.now()
    first_restarts: dict[tuple[str, int, str], int] = {}
    before = None
    while True:
        report, now = _report(connection, receipt), connection.now()
        tasks, updates = (report.tasks, report.updates) if report else ((), ())
        moving, is_late = {u.group for u in updates if u.is_moving}, now - started_at >= timeout_s
        if report and tasks != before:
            before, changed_at = tasks, now
            on_progress(tasks)
        if report:
            _check_updates(receipt, report, is_late=is_late)
        # An update that is under way has a verdict of its own coming.
        _check([task for task in tasks if task.group not in moving], first_restarts)
        if report and not moving and all(is_ready(task) and not task.is_on_trial for task in tasks):
            if not tasks or now - changed_at >= _STEADY_S:
                return tasks
        elif is_late:
            hint = (
                f"; see `fogorch why {receipt.stack}`" if any(t.state is State.WAITING for t in tasks) else ""
            )
            raise NotRunningError(
                f"{receipt.stack} is not ready after {timeout_s:g} s: {describe(tasks)}{hint}"
            )
        connection.sleep(min(1.0, max(_POLL_S, (now - started_at) / 50)))


def is_ready(task: TaskInfo) -> bool:
    return task.current and (task.state is State.DONE or (task.state is State.RUNNING and not task.is_job))


def describe(tasks: Sequence[TaskInfo]) -> str:
    """Such as "2 of 3 ready; web/2 waiting: 9 nodes short of memory"."""
    late = [task for task in tasks if not is_ready(task)]
    counts = Counter(
        task.state if task.current or task.is_offline or task.state is State.STOPPING else "outdated"
        for task in late
    )
    parts = [f"{len(tasks) - len(late)} of {count_wanted(tasks)} ready"]
    parts += [f"{count} {state}" for state, count in counts.items()]
    silent = sorted({task.zone for task in late if task.is_offline})
    telling = next((task for task in late if task.detail and not task.is_offline), None)
    remarks = [f"{telling.service}/{telling.replica}: {telling.detail}"] if telling else []
    remarks += [f"no answer from zone {', '.join(silent)}"] if silent else []
    return "; ".join([", ".join(parts), *remarks])


def count_wanted(tasks: Sequence[TaskInfo]) -> int:
    """An outdated copy counts too, unless the copy that replaces it is already listed."""
    current = defaultdict(list)
    for task in (task for task in tasks if task.current):
        current[task.service, task.replica].append(task)

    def is_replaced(old: TaskInfo) -> bool:
        # The copies of a global service differ only in their nodes, and none of them replaces another.
        return any(
            new.node in ("", old.node) or new.attempt > old.attempt
            for new in current[old.service, old.replica]
        )

    staying = (task for task in tasks if task.state is not State.STOPPING)
    return sum(task.current for task in tasks) + sum(not (t.current or is_replaced(t)) for t in staying)


def _report(connection: Connection, receipt: Receipt) -> TaskReport | None:
    """None while the node that answers has not heard of the receipt's version."""
    try:
        report = connection.call(calls.LIST_TASKS, Query(receipt.stack))
    except NotFoundError:
        return None
    if report.version < receipt.version:
        return None
    if digest_text(report.digest) != receipt.digest:
        raise SupersededError(f"another change to {receipt.stack} has replaced version {receipt.version}")
    return report


def _check_updates(receipt: Receipt, report: TaskReport, *, is_late: bool) -> None:
    what, updates = f"version {receipt.version} of {receipt.stack}", {u.group: u for u in report.updates}
    for update in report.updates:
        if update.direction is not Direction.FORWARD and (not update.is_moving or is_late):
            raise UpdateFailedError(f"{what}/{update.group} {update}", [*filter(None, [update.culprit])])
    for failure in report.failures:
        if failure.group not in updates or not updates[failure.group].is_moving:
            raise UpdateFailedError(
                f"{what}/{failure.group} has failed in zone {failure.zone}: {failure}", [failure]
            )


def _check(tasks: Sequence[TaskInfo], first_restarts: dict[tuple[str, int, str], int]) -> None:
    for task in tasks:
        before = first_restarts.setdefault((task.service, task.replica, task.node), task.restarts)
        has_failed = task.state in (State.FAILED, State.UNHEALTHY) and task.current
        if has_failed or (task.state is State.RESTARTING and task.restarts - before >= _MAX_RESTARTS):
            verb = "failed" if has_failed else "keeps failing"
            raise NotRunningError(
                f"{task.stack}/{task.service}/{task.replica} {verb} on {task.node}: {task.detail}"
            )
