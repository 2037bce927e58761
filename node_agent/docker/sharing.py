"""Which other containers a service borrows namespaces or volumes from."""

from fogorch.spec.stack import Service


def namespace_lenders(service: Service) -> set[str]:
    modes = (service.network_mode, service.option("ipc", ""), service.option("pid", ""))
    return {mode.removeprefix("service:") for mode in modes if mode.startswith("service:")}


def volume_lenders(service: Service) -> list[tuple[str, str]]:
    """Returns each lender as `service:NAME` or `container:NAME`, with its mode, which may be empty."""
    lenders = []
    for source in service.option("volumes_from", ()):
        kind = "container:" if source.startswith("container:") else "service:"
        name, _, mode = source.removeprefix(kind).partition(":")
        lenders.append((kind + name, mode))
    return lenders


def lenders_of(service: Service) -> list[str]:
    """The services, of the same stack and replica, whose containers must exist before this one's."""
    volumes = (
        name.removeprefix("service:") for name, _ in volume_lenders(service) if name.startswith("service:")
    )
    return sorted({*namespace_lenders(service), *volumes})
