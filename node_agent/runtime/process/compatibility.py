"""What a plain process cannot be given."""

import signal

from fogorch.spec.stack import Service

_HONOURED = ("stop_grace_period", "stop_signal")
_HARMLESS = ("expose", "init", "labels", "logging", "platform", "pull_policy", "stdin_open", "tty")


def argv_of(service: Service) -> list[str]:
    return [word for part in (service.entrypoint, service.command) if part for word in part.words]


def stop_signal_of(service: Service) -> int | None:
    """None if this system has no such signal."""
    name = str(service.option("stop_signal", "TERM")).upper().removeprefix("SIG")
    return next((s.value for s in signal.Signals if name in (s.name.removeprefix("SIG"), str(s.value))), None)


def why_unsupported(service: Service) -> str | None:
    if not argv_of(service):
        return f"{service.name} has no command, and this node runs commands, not images"
    has_networks = service.network_mode not in ("", "host") or any(a.options for a in service.networks)
    for needs, what in (
        (service.mounts, "volumes"),
        (any(service.limits), "limits"),
        (service.accelerators, "accelerators"),
        (has_networks, "network settings"),
    ):
        if needs:
            return f"{service.name} has {what}, which need a container"
    for port in service.ports:
        if port.published != port.target:
            way_out = f"publish it as {port.target}:{port.target}"
            return f"{service.name} maps port {port.target}, which needs a container; {way_out}"
    for option in sorted(service.options.keys() - {*_HONOURED, *_HARMLESS}):
        return f"{service.name} has {option[:40]}, which needs a container"
    if stop_signal_of(service) is None:
        return f"{service.name} has a stop_signal that this node does not know"
    if not isinstance(service.option("stop_grace_period", 0), int | float):
        return f"{service.name} has a stop_grace_period that this node cannot read"
    return None
