"""Users' programs that block, side by side on virtual time, with a real controller.

Each has a thread, but only one thread runs at a time, so one seed still gives one history.
"""

import asyncio
import queue
import tempfile
import threading
from pathlib import Path

import numpy as np

from controller.estimator.rounds import Policy
from fogorch.client import Client, UnreachableError
from fogorch.client.local_state import LocalState
from node_agent.federation.cache import Cache
from sim.world import SimConnection
from tests.support.zones import Zones

NO_ESTIMATOR_ROUNDS = Policy(every_s=10**6, deadline_s=20)


class Stopped(BaseException):
    pass


class UserThread(SimConnection):
    """`result` is what its program returned or raised."""

    def __init__(self, zone, user, program):
        super().__init__(zone, "", user.identity)
        self.result = None
        self._requests, self._replies = queue.SimpleQueue(), queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._run_program, args=(program, Client(self, user, LocalState()))
        )
        self.task = zone.loop.create_task(self._run_requests())

    def kill(self):
        self.task.cancel()

    def _run_program(self, program, client):
        try:
            self.result = program(client, self)
        except BaseException as error:  # noqa: BLE001
            self.result = error
        self._requests.put(None)

    async def _run_requests(self):
        self._thread.start()
        while work := self._requests.get():
            try:
                self._replies.put(await work())
            except asyncio.CancelledError:
                self._replies.put(Stopped())
            except Exception as error:  # noqa: BLE001
                self._replies.put(error)

    def _await(self, work):
        if threading.current_thread() is not self._thread:
            raise UnreachableError("heartbeats go by real time, so they cannot take part")
        self._requests.put(work)
        if isinstance(reply := self._replies.get(), BaseException):
            raise reply
        return reply


class FederationWorld(Zones):
    """`owner` is a provider. Other users come to be when they are first named, as participants."""

    def __init__(self, names="a1", database=None):
        self._caches = tempfile.TemporaryDirectory()
        super().__init__(names, checked=False)
        self.controller = self.add_controller("cloud", NO_ESTIMATOR_ROUNDS, database)
        self.users = {"owner": self.add_user("owner")}
        self.owner = self.of("owner")
        self.run_for(5)

    def enrol(self, name, *args):
        super().enrol(name, *args)
        self.machines[name].cache = Cache(Path(self._caches.name, name))

    def close(self):
        super().close()
        self._caches.cleanup()

    def of(self, user, role="participant"):
        if user not in self.users:
            self.users[user] = self.add_user(user, role)
        return self.client(user=self.users[user])

    def run_as(self, user, program):
        self.of(user)
        return UserThread(self, self.users[user], program)

    def add_participants(self, federation="f", *, zones=None, **participants):
        """They join now, and train once it starts. Each is told its thread, so that it can sleep."""

        def program(user, client, user_thread):
            participants[user].user_thread = user_thread
            zone = (zones or {}).get(user, "")
            return client.federations.participate(federation, participants[user], zone=zone)

        for user in participants:
            self.of(user)
        user_threads = {
            user: self.run_as(user, lambda *args, user=user: program(user, *args)) for user in participants
        }
        self.run_for(1)
        return user_threads

    def train(self, participants, first=None, *, zones=None, aggregator=None, **terms):
        """Creates the federation f, and returns its rounds once it is over."""
        self.owner.federations.create("f", **{"is_open": True, "rounds": 1} | terms)
        self.add_participants(zones=zones, **participants)
        if aggregator:
            self.run_as("owner", lambda client, _: client.federations.aggregate("f", aggregator))
        self.owner.federations.start("f", zero() if first is None else first)
        return self.finish()

    def finish(self, federation="f", within_s=300):
        for _ in range(within_s):
            if (found := self.owner.federations.show(federation)).is_over:
                self.run_for(3)
                return self.owner.federations.lineage(federation)
            self.run_for(1)
        raise AssertionError(f"it has not ended: {found}")

    def result(self, which="latest"):
        return float(self.owner.registry.weights(f"f:{which}")["w"][0])

    def members(self):
        return {member.name: member for member in self.owner.federations.show("f").members}

    def restart_controller(self, name="cloud"):
        self.controller.kill()
        self.controller = self.add_controller(name, NO_ESTIMATOR_ROUNDS, self.controller.database)


def zero(size=4):
    return {"w": np.zeros(size, np.float32)}


class Stepper:
    """Adds `step` to each weight. Its loss is the distance from `goal`."""

    def __init__(self, step=1.0, samples=10, *, goal=100.0, takes_s=0):
        self.step, self.samples, self.goal, self.takes_s = step, samples, goal, takes_s
        self.seen = []

    def fit(self, weights, current):
        self.seen.append((current, float(weights["w"][0])))
        if self.takes_s:
            self.user_thread.sleep(self.takes_s)
        return {"w": weights["w"] + self.step}, self.samples, {"step": self.step}

    def evaluate(self, weights, current):
        return abs(self.goal - weights["w"][0]), {"first": weights["w"][0]}
