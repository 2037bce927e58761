"""Moves work to where it is clearly better off, now, and waits until it runs there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fogorch.client.connection import Connection
from fogorch.errors import NotRunningError, UnreachableError
from fogorch.records.tasks import SOUND
from fogorch.rpc import calls
from fogorch.rpc.messages import Query
from fogorch.rpc.reports import MoveInfo, MoveReport, MoveState, TaskInfo
from fogorch.text import counted

_POLL_S = 0.5
_HEARD_WITHIN_S = 15
"""By then the node that answers has heard that a host offers its task."""


class RebalanceError(NotRunningError):
    """A zone did not answer, or a move was not made. `report` has all the moves, made or not."""

    def __init__(self, report: MoveReport) -> None:
        failed = [move for move in report.moves if move.state is MoveState.FAILED]
        causes = [f"{name} does not answer" for name in report.unreachable]
        if failed:
            first = f"{failed[0].stack}/{failed[0].group}/{failed[0].replica}: {failed[0].detail}"
            causes.append(f"{counted(len(failed), 'move')} could not be made ({first})")
        super().__init__(f"the work is not all rebalanced: {'; '.join(causes)}")
        self.report = report


@dataclass(eq=False)
class Rebalancing:
    """It goes in rounds, since one move can make room for another."""

    _connection: Connection
    _stack: str
    _timeout_s: float
    _on_progress: Callable[[MoveInfo], None]

    def __post_init__(self) -> None:
        self._until = self._connection.now() + self._timeout_s
        self._ended: dict[tuple[str, str, int, int], MoveInfo] = {}
        self._silent: dict[str, None] = {}

    def run(self) -> MoveReport:
        while True:
            plan = self._connection.call(calls.PLAN_MOVES, Query(self._stack))
            left = [move for move in plan.moves if _key(move) not in self._ended]
            stacks = sorted({move.stack for move in left if move.state is not MoveState.STAYING})
            count = len(self._ended)
            if stacks and self._connection.now() < self._until:
                self._await([move for stack in stacks for move in self._start(stack)])
            if len(self._ended) == count:
                break
        refusals = {_key(move): move.detail for move in plan.moves if move.state is MoveState.STAYING}
        ended = (replace(m, detail=refusals.get(key, m.detail)) for key, m in self._ended.items())
        unmade = (m if m.state is MoveState.STAYING else _failed(m, "it was not started") for m in left)
        report = MoveReport((*ended, *unmade), tuple(dict.fromkeys([*plan.unreachable, *self._silent])))
        if report.unreachable or any(move.state is MoveState.FAILED for move in report.moves):
            raise RebalanceError(report)
        return report

    def _start(self, stack: str) -> list[MoveInfo]:
        try:
            report = self._connection.call(calls.REBALANCE, Query(stack))
        except UnreachableError:
            self._silent[f"the home of {stack}"] = None
            return []
        self._ended |= {_key(move): move for move in report.moves if move.state is MoveState.FAILED}
        started = [move for move in report.moves if move.state is MoveState.STARTED]
        for move in started:
            self._on_progress(move)
        return started

    def _await(self, moves: list[MoveInfo]) -> None:
        connection, offered = self._connection, set[tuple[str, str, int, int]]()
        heard_by = connection.now() + _HEARD_WITHIN_S
        while moves:
            connection.sleep(_POLL_S)
            now, stacks = connection.now(), dict.fromkeys(move.stack for move in moves)
            tasks = [
                task for stack in stacks for task in connection.call(calls.LIST_TASKS, Query(stack)).tasks
            ]
            for move in list(moves):
                copies = [task for task in tasks if (task.stack, task.group, task.replica) == _key(move)[:3]]
                old = [task for task in copies if (task.node, task.attempt) == (move.node, move.attempt)]
                if not all(task.current for task in old):
                    offered.add(_key(move))
                is_back = (
                    old and all(task.current for task in old) and (_key(move) in offered or now > heard_by)
                )
                if is_back:
                    outcome = _failed(move, "no other node took it over")
                elif not old and _has_arrived(copies):
                    outcome = replace(
                        move, state=MoveState.DONE, to_node=copies[0].node, to_zone=copies[0].zone
                    )
                elif not copies:
                    outcome = _failed(move, "the stack no longer has it")
                elif now >= self._until:
                    outcome = _failed(move, f"it is still under way after {self._timeout_s:g} s")
                else:
                    continue
                moves.remove(move)
                self._ended[_key(move)] = outcome
                self._on_progress(outcome)


def _has_arrived(copies: Sequence[TaskInfo]) -> bool:
    return bool(copies) and all(task.current and task.state in SOUND for task in copies)


def _failed(move: MoveInfo, detail: str) -> MoveInfo:
    return replace(move, state=MoveState.FAILED, detail=detail)


def _key(move: MoveInfo) -> tuple[str, str, int, int]:
    return move.stack, move.group, move.replica, move.attempt
