"""This node's taints: from its load, its operator, anomalies, and a link that keeps failing."""

from dataclasses import dataclass

from fogorch.records.taints import FLAPPING, LOAD_TAINTS, Effect, Taint, TaintOrder
from fogorch.security.signing import Verified
from fogorch.spec.usage import to_usage
from node_agent.clock import Clock
from node_agent.detect.memory_demand import MemoryDemand
from node_agent.monitor.monitor import Monitor
from node_agent.monitor.samples import Sample
from node_agent.settings import TaintRules
from node_agent.signals import Signal
from node_agent.store.event_log import EventLog
from node_agent.store.records import RecordStore
from node_agent.store.write_buffer import WriteBuffer

HYSTERESIS = 0.1
"""A taint clears when the load is this share of its threshold below it."""


def effect_of(share: float, before: Effect | None, tainted_at: float, full_at: float) -> Effect | None:
    if before is Effect.FULL and full_at < 1:
        full_at *= 1 - HYSTERESIS
    if before is not None and tainted_at < 1:
        tainted_at *= 1 - HYSTERESIS
    if share > full_at:
        return Effect.FULL
    return Effect.AVOID if share > tainted_at else None


@dataclass(eq=False, repr=False)
class TaintDetector:
    _me: str
    _clock: Clock
    _buffer: WriteBuffer
    _events: EventLog
    _records: RecordStore
    _monitor: Monitor
    _demand: MemoryDemand
    rules: TaintRules

    def __post_init__(self) -> None:
        self.changed: Signal[[]] = Signal()
        self._capacity = to_usage(self._monitor.capacity)
        self._from_load: dict[str, Effect] = {}
        orders = (entry.record for entry in self._records.all(TaintOrder))
        self._orders = {order.taint.name: order for order in orders if order.node == self._me}
        self._anomaly = ""
        self._anomaly_until = self._flapping_until = 0.0
        self.current = tuple(self._causes())

    def taint_for(self, anomaly: str, duration_s: float) -> None:
        self._anomaly, self._anomaly_until = anomaly, self._clock.now() + duration_s
        self._update()

    def on_flap(self, duration_s: float) -> None:
        self._flapping_until = self._clock.now() + duration_s
        self._update()

    def on_order(self, old: Verified[TaintOrder] | None, new: Verified[TaintOrder]) -> None:
        if new.record.node == self._me:
            self._orders[new.record.taint.name] = new.record
            self._update()

    def on_sample(self, _: Sample) -> None:
        load, capacity, rules = self._monitor.load.host, self._capacity, self.rules
        if unseen := self._demand.unseen_bytes:
            load = {**load, "memory": load.get("memory", 0) + unseen}
        is_calm = all(load.get(axis, 0) <= rules.tainted_at[axis] * capacity[axis] for axis in LOAD_TAINTS)
        if is_calm and not self.current and not self._buffer.failure:
            return
        before, self._from_load = self._from_load, {}
        for axis in LOAD_TAINTS:
            share = min(1, load.get(axis, 0) / capacity[axis])
            if effect := effect_of(share, before.get(axis), rules.tainted_at[axis], rules.full_at[axis]):
                self._from_load[axis] = effect
        self._update()

    def _causes(self) -> dict[Taint, str]:
        rules, mild = self.rules, Effect.REFUSE if self.rules.strict else Effect.AVOID
        found = {taint.name: (taint.effect, "its agent was started with it") for taint in rules.own}
        orders = (order.taint for order in self._orders.values() if not order.lifted)
        found |= {taint.name: (taint.effect, "an operator set it") for taint in orders}
        for axis, effect in self._from_load.items():
            is_full = effect is Effect.FULL
            threshold = (rules.full_at if is_full else rules.tainted_at)[axis]
            found[axis] = (effect if is_full else mild, f"its {axis} went above {threshold:.0%}")
        if self._buffer.failure:
            found["disk"] = (Effect.FULL, "it cannot write")
        if self._clock.now() < self._anomaly_until:
            found["anomaly"] = (mild, self._anomaly)
        if self._clock.now() < self._flapping_until:
            found[FLAPPING] = (Effect.AVOID, "it keeps losing touch with its zone")
        return {Taint(name, effect): cause for name, (effect, cause) in sorted(found.items())}

    def _update(self) -> None:
        causes = self._causes()
        before, self.current = self.current, tuple(causes)
        if before == self.current:
            return
        for taint in (taint for taint in causes if taint not in before):
            self._events.record("tainted", f"{self._me} has the taint {taint}: {causes[taint]}")
        for name in sorted({taint.name for taint in before} - {taint.name for taint in causes}):
            self._events.record("untainted", f"{self._me} no longer has the taint {name}")
        self.changed.emit()
