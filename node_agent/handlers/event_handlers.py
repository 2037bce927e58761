"""Records each anomaly, and does what its service or this node has chosen for that kind."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fogorch.errors import FogorchError
from fogorch.learning.arrays import Floats
from fogorch.rpc.reports import Event
from fogorch.spec.durations import format_duration
from fogorch.spec.usage import Anomaly, Handler, format_usage, handlers_for
from node_agent.blobs.key_store import KeyStore
from node_agent.clock import Clock
from node_agent.detect.anomaly_detector import AnomalyDetector
from node_agent.detect.taint_detector import TaintDetector
from node_agent.handlers.back_off import BackOff, Outcome
from node_agent.handlers.cool_downs import CoolDowns
from node_agent.handlers.shedding import Shedder
from node_agent.handlers.webhooks import Webhooks
from node_agent.monitor.history import to_mapping
from node_agent.monitor.samples import HOST, Subject
from node_agent.runtime.interface import ContainerKey
from node_agent.settings import Responses
from node_agent.store.event_log import EventLog
from node_agent.task_table.table import TaskTable
from node_agent.tasks.supervisor import Supervisor

_FORGOTTEN_AFTER = 4
"""A back-off ends once its handler has not acted for this many times its latest wait."""


class _Response(NamedTuple):
    handler: Handler
    subject: Subject
    event: Event
    anomaly: Anomaly
    normal: float
    """The mean of that metric."""

    @property
    def cool_down_key(self) -> str:
        if self.handler is Handler.WEBHOOK:
            return f"{self.handler} {self.subject} {self.anomaly.kind} {self.anomaly.is_rise}"
        return f"{self.handler} for {self.subject}"

    @property
    def key(self) -> str:
        """Of its back-off. Load moves many metrics together, and must not keep a leak from being handled."""
        return f"{self.cool_down_key} on {'memory' if self.anomaly.kind == 'memory' else 'load'}"


@dataclass(slots=True)
class _FollowUp:
    response: _Response
    back_off: BackOff
    since: float
    is_judged: bool = False


@dataclass(eq=False, repr=False)
class EventHandlers:
    """A handler acts at most once per cool-down and subject. Only webhooks react to a fall in usage.

    The others wait twice as long each time that they have to act again, and give up on a level that lasts.
    """

    _clock: Clock
    _events: EventLog
    _rules: Responses
    _anomalies: AnomalyDetector
    _table: TaskTable
    _cool_downs: CoolDowns
    _supervisor: Supervisor
    _shedder: Shedder
    _taints: TaintDetector
    _webhooks: Webhooks
    _keys: KeyStore

    def __post_init__(self) -> None:
        self._postponed: dict[str, _Response] = {}
        self._follow_ups: dict[str, _FollowUp] = {}

    def on_anomaly(self, subject: Subject, anomaly: Anomaly) -> None:
        found = self._table.find(*subject[:3])
        if subject != HOST and (not found or found[0].task.stopping):
            return
        event = self._events.record("anomaly", _describe(subject, anomaly), subject.stack, anomaly)
        normal = self._anomalies.mean_of(subject, anomaly.kind)
        chosen = found[1].on_anomaly if found else ()
        for handler in handlers_for(anomaly.kind, chosen, self._rules.on_anomaly):
            does_nothing = handler is Handler.RECORD or (handler is Handler.RESTART and subject == HOST)
            if does_nothing or not (anomaly.is_rise or handler is Handler.WEBHOOK):
                continue
            response = _Response(handler, subject, event, anomaly, normal)
            if self._must_wait(response):
                self._postponed[response.key] = response
                self._hold_back(response, "it is cooling down")
            else:
                self._attempt(response)

    def on_row(self, row: Mapping[Subject, Floats]) -> None:
        for key, follow_up in list(self._follow_ups.items()):
            response, back_off = follow_up.response, follow_up.back_off
            usage = to_mapping(row[response.subject][0]) if response.subject in row else {}
            if self._clock.now() - follow_up.since > _FORGOTTEN_AFTER * self._wait_s(back_off):
                del self._follow_ups[key]
            elif back_off.kind in usage:
                back_off.values.append(usage[back_off.kind])
                if not (follow_up.is_judged or self._must_wait(response)):
                    self._judge(follow_up)
        for key, response in list(self._postponed.items()):
            if not self._must_wait(response):
                del self._postponed[key]
                if self._anomalies.still_sees(response.subject, response.anomaly):
                    self._attempt(response)

    def _judge(self, follow_up: _FollowUp) -> None:
        response, back_off = follow_up.response, follow_up.back_off
        follow_up.is_judged, outcome = True, back_off.outcome()
        if outcome is Outcome.BACK:
            self._attempt(response)
        elif outcome is Outcome.LASTING:
            back_off.cool_downs, follow_up.since = back_off.next_wait(), self._clock.now()
            self._cool_downs.take(response.key, self._wait_s(back_off))
            self._postponed.pop(response.key, None)
            self._anomalies.refit(response.subject)
            message = (
                f"{response.subject}: {back_off.kind} is still {_amount(back_off.kind, back_off.values[-1])} "
                f"after the {response.handler}, so the detector learns that as normal; "
                f"no {response.handler} for {format_duration(self._wait_s(back_off))}"
            )
            self._events.record("new-level", message, response.subject.stack)

    def _must_wait(self, response: _Response) -> bool:
        return self._cool_downs.holds(response.cool_down_key) or self._cool_downs.holds(response.key)

    def _wait_s(self, back_off: BackOff) -> float:
        return back_off.cool_downs * self._rules.cool_down_s

    def _attempt(self, response: _Response) -> None:
        handler, subject, event, anomaly, normal = response
        if obstacle := self._act(handler, subject, event):
            self._hold_back(response, obstacle)
            return
        self._postponed.pop(response.key, None)
        self._cool_downs.take(response.cool_down_key, self._rules.cool_down_s)
        if handler is not Handler.WEBHOOK:
            kind, last = anomaly.kind, self._follow_ups.get(response.key)
            wait = last.back_off.next_wait() if last else 1
            back_off = BackOff(kind, normal, anomaly.usage[kind], wait)
            self._follow_ups[response.key] = _FollowUp(response, back_off, self._clock.now())
            self._cool_downs.take(response.key, self._wait_s(back_off))

    def _hold_back(self, response: _Response, obstacle: str) -> None:
        subject = response.subject
        self._events.record("held-back", f"no {response.handler} for {subject}: {obstacle}", subject.stack)

    def _act(self, handler: Handler, subject: Subject, event: Event) -> str:
        """Returns the reason if it cannot be done."""
        assert event.anomaly
        local, service = self._table.find(*subject[:3]) or (None, None)
        why = f"the {event.anomaly.kind} of {subject} is anomalous"
        match handler:
            case Handler.WEBHOOK:
                try:
                    url = self._keys.unsealed(subject.stack, service).webhook if service else ""
                except FogorchError as error:
                    return str(error)
                if not (url := url or self._rules.webhook):
                    return "neither its service nor this node names an address"
                self._webhooks.send(url, event)
            case Handler.TAINT:
                self._taints.taint_for(why, self._rules.cool_down_s)
            case Handler.RESTART if local:
                return self._supervisor.restart(ContainerKey(*subject[:3]), why)
            case Handler.MOVE if local:
                return self._shedder.move(local, why)
            case Handler.MOVE if subject == HOST:
                return self._shedder.shed_heaviest(event.anomaly.kind, why)
        return ""


def _amount(kind: str, value: float) -> str:
    amount = format_usage(kind, value)
    if kind == "cpu":
        amount += " core" if amount == "1" else " cores"
    return amount


def _describe(subject: Subject, anomaly: Anomaly) -> str:
    kind, deviations = anomaly.kind, anomaly.deviations
    amount = _amount(kind, anomaly.usage[kind])
    lead = f"{abs(deviations[kind]):g} standard deviations {'above' if anomaly.is_rise else 'below'} its mean"
    others = sorted((metric for metric in deviations if metric != kind), key=lambda m: -abs(deviations[m]))
    rest = ", ".join(f"{metric} {deviations[metric] + 0:+g}" for metric in others)
    return f"{subject}: {kind} is {amount}, {lead}" + (f" ({rest})" if rest else "")
