"""Which other containers a service borrows namespaces or volumes from."""

from fogorch.core.stack import Service


def lenders_of(service: Service) -> list[str]:
    """The services, of the same stack and replica, whose containers must exist before this one's."""
    modes = (service.network_mode, service.option("ipc", ""), service.option("pid", ""))
    names = {mode.removeprefix("service:") for mode in modes if mode.startswith("service:")}
    for source in service.option("volumes_from", ()):
        if not source.startswith("container:"):
            names.add(source.removeprefix("service:").partition(":")[0])
    return sorted(names)
