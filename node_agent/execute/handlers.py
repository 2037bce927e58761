"""Records each anomaly, and does what its service or this node has chosen for that kind."""

from fogorch.core.reports import Event
from fogorch.core.stack import Service
from fogorch.core.usage import Anomaly, Handler, format_usage, handlers_for
from node_agent.analyze.taints import Taints
from node_agent.cluster.knowledge import Knowledge
from node_agent.execute.holdings import Holding, Holdings
from node_agent.execute.restraints import Restraints
from node_agent.execute.runtime import ContainerKey
from node_agent.execute.shedding import Shedder
from node_agent.execute.supervisor import Supervisor
from node_agent.execute.webhooks import Webhooks
from node_agent.monitor.samples import HOST, Subject
from node_agent.settings import Responses


class Handlers:
    """Each handler acts at most once in a cool-down for each subject. Only a webhook hears of a fall."""

    def __init__(
        self,
        knowledge: Knowledge,
        rules: Responses,
        holdings: Holdings,
        restraints: Restraints,
        supervisor: Supervisor,
        shedder: Shedder,
        taints: Taints,
        webhooks: Webhooks,
    ) -> None:
        self._k = knowledge
        self._rules = rules
        self._holdings = holdings
        self._restraints = restraints
        self._supervisor = supervisor
        self._shedder = shedder
        self._taints = taints
        self._webhooks = webhooks

    def handle(self, subject: Subject, anomaly: Anomaly) -> None:
        holding, service = self._holdings.find(subject.stack, subject.service, subject.replica) or (
            None,
            None,
        )
        if subject != HOST and (not holding or holding.task.stopping):
            return
        event = self._k.events.record("anomaly", _describe(subject, anomaly), subject.stack, anomaly)
        for handler in handlers_for(
            anomaly.kind, service.on_anomaly if service else (), self._rules.on_anomaly
        ):
            if handler is Handler.WEBHOOK:
                key = f"{handler} {subject} {anomaly.kind}"
            elif handler is not Handler.RECORD and anomaly.is_rise:
                key = f"{handler} for {subject}"
            else:
                continue
            is_free = self._restraints.take(key, self._rules.cool_down_s)
            obstacle = (
                self._act(handler, subject, event, holding, service) if is_free else "it is cooling down"
            )
            if obstacle:
                self._k.events.record("held-back", f"no {handler} for {subject}: {obstacle}", subject.stack)

    def _act(
        self,
        handler: Handler,
        subject: Subject,
        event: Event,
        holding: Holding | None,
        service: Service | None,
    ) -> str:
        """Returns the reason if it cannot be done."""
        assert event.anomaly
        why = f"the {event.anomaly.kind} of {subject} is anomalous"
        match handler:
            case Handler.WEBHOOK:
                if not (url := (service and service.webhook) or self._rules.webhook):
                    return "neither its service nor this node names an address"
                self._webhooks.send(url, event)
            case Handler.TAINT:
                self._taints.taint_for(why, self._rules.cool_down_s)
            case Handler.RESTART if holding:
                return self._supervisor.restart(ContainerKey(*subject[:3]), why)
            case Handler.MOVE if holding:
                return self._shedder.move(holding, holding.task.reserved, why)
            case Handler.MOVE:
                return self._shedder.shed_heaviest(event.anomaly.kind, why)
        return ""


def _describe(subject: Subject, anomaly: Anomaly) -> str:
    kind, deviations = anomaly.kind, anomaly.deviations
    amount = format_usage(kind, anomaly.usage[kind]) + " cores" * (kind == "cpu")
    lead = f"{abs(deviations[kind]):g} standard deviations {'above' if anomaly.is_rise else 'below'} its mean"
    others = sorted((metric for metric in deviations if metric != kind), key=lambda m: -abs(deviations[m]))
    rest = ", ".join(f"{metric} {deviations[metric] + 0:+g}" for metric in others)
    return f"{subject}: {kind} is {amount}, {lead}" + f" ({rest})" * bool(rest)
