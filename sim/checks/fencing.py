"""Fenced work never runs twice, and its tokens only rise."""

from node_agent.leases.holder import TOKEN_VARIABLE
from node_agent.runtime.interface import ContainerKey
from sim.checks.containers import Containers, Run
from sim.checks.users import Users
from sim.checks.violations import Report, ViolationError


class Fencing:
    def __init__(self, users: Users, containers: Containers, report: Report) -> None:
        self.handovers = 0
        """How often a fenced replica started on another node than before."""
        self._users = users
        self._report = report
        self._containers = containers
        self._holders: dict[ContainerKey, tuple[int, str]] = {}
        """The token and the node of each replica's last start."""
        containers.on_start.append(self._check)

    def _check(self, run: Run) -> None:
        key = run.key
        if TOKEN_VARIABLE not in run.service.environment:
            groups = [v.stack.group_of(key.service) for v in self._users.versions[key.stack].values()]
            if any(groups) and all(group.is_fenced for group in groups if group):
                self._report(ViolationError(f"{key} is fenced, and started on {run.node} without a token"))
            return
        for other in self._containers.of(key.stack, key.service):
            if other.key == key and other is not run:
                self._report(ViolationError(f"{key} is fenced, and runs on both {run.node} and {other.node}"))
        token, last = int(run.service.environment[TOKEN_VARIABLE]), self._holders.get(key)
        if last and token <= last[0]:
            self._report(ViolationError(f"{key} started on {run.node} with token {token}, after {last[0]}"))
        self.handovers += bool(last and last[1] != run.node)
        self._holders[key] = (token, run.node)
