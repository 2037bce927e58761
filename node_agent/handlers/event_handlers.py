"""Records each anomaly, and does what its service or this node has chosen for that kind."""

from dataclasses import dataclass

from fogorch.rpc.reports import Event
from fogorch.spec.usage import Anomaly, Handler, format_usage, handlers_for
from node_agent.detect.anomaly_detector import AnomalyDetector
from node_agent.detect.taint_detector import TaintDetector
from node_agent.handlers.cool_downs import CoolDowns
from node_agent.handlers.shedding import Shedder
from node_agent.handlers.webhooks import Webhooks
from node_agent.monitor.samples import HOST, Sample, Subject
from node_agent.runtime.interface import ContainerKey
from node_agent.settings import Responses
from node_agent.store.event_log import EventLog
from node_agent.task_table.table import TaskTable
from node_agent.tasks.supervisor import Supervisor


@dataclass(eq=False, repr=False)
class EventHandlers:
    """A handler acts at most once per cool-down and subject. Only webhooks react to a fall in usage."""

    _events: EventLog
    _rules: Responses
    _anomalies: AnomalyDetector
    _table: TaskTable
    _cool_downs: CoolDowns
    _supervisor: Supervisor
    _shedder: Shedder
    _taints: TaintDetector
    _webhooks: Webhooks

    def __post_init__(self) -> None:
        self._postponed: dict[str, tuple[Handler, Subject, Event]] = {}

    def on_anomaly(self, subject: Subject, anomaly: Anomaly) -> None:
        found = self._table.find(*subject[:3])
        if subject != HOST and (not found or found[0].task.stopping):
            return
        event = self._events.record("anomaly", _describe(subject, anomaly), subject.stack, anomaly)
        chosen = found[1].on_anomaly if found else ()
        for handler in handlers_for(anomaly.kind, chosen, self._rules.on_anomaly):
            if handler is Handler.WEBHOOK:
                key = f"{handler} {subject} {anomaly.kind} {anomaly.is_rise}"
            elif handler is not Handler.RECORD and anomaly.is_rise:
                key = f"{handler} for {subject}"
            else:
                continue
            if self._cool_downs.holds(key):
                self._postponed[key] = (handler, subject, event)
                self._hold_back(handler, subject, "it is cooling down")
            else:
                self._attempt(key, handler, subject, event)

    def on_sample(self, _: Sample) -> None:
        for key in [key for key in self._postponed if not self._cool_downs.holds(key)]:
            handler, subject, event = self._postponed.pop(key)
            if event.anomaly and self._anomalies.still_sees(subject, event.anomaly):
                self._attempt(key, handler, subject, event)

    def _attempt(self, key: str, handler: Handler, subject: Subject, event: Event) -> None:
        if obstacle := self._act(handler, subject, event):
            self._hold_back(handler, subject, obstacle)
        else:
            self._cool_downs.take(key, self._rules.cool_down_s)

    def _hold_back(self, handler: Handler, subject: Subject, obstacle: str) -> None:
        self._events.record("held-back", f"no {handler} for {subject}: {obstacle}", subject.stack)

    def _act(self, handler: Handler, subject: Subject, event: Event) -> str:
        """Returns the reason if it cannot be done."""
        assert event.anomaly
        local, service = self._table.find(*subject[:3]) or (None, None)
        why = f"the {event.anomaly.kind} of {subject} is anomalous"
        match handler:
            case Handler.WEBHOOK:
                if not (url := (service and service.webhook) or self._rules.webhook):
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


def _describe(subject: Subject, anomaly: Anomaly) -> str:
    kind, deviations = anomaly.kind, anomaly.deviations
    amount = format_usage(kind, anomaly.usage[kind])
    if kind == "cpu":
        amount += " core" if amount == "1" else " cores"
    lead = f"{abs(deviations[kind]):g} standard deviations {'above' if anomaly.is_rise else 'below'} its mean"
    others = sorted((metric for metric in deviations if metric != kind), key=lambda m: -abs(deviations[m]))
    rest = ", ".join(f"{metric} {deviations[metric] + 0:+g}" for metric in others)
    return f"{subject}: {kind} is {amount}, {lead}" + (f" ({rest})" if rest else "")
