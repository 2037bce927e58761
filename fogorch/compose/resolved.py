"""The model as `docker compose config --format json` prints it."""

from decimal import Decimal
from typing import Any

from fogorch.compose.node import Node
from fogorch.compose.schema import FROM_ENVIRONMENT
from fogorch.compose.shapes import EXTENSION
from fogorch.compose.values import Bytes, Mode, Seconds


def as_compose_prints(model: Node) -> dict[str, Any]:
    shown = model.plain()
    for service in shown["services"].values():
        service.pop(EXTENSION, None)
        for key in ("image", "network_mode"):
            if service.get(key) == "":
                del service[key]
        for key in ("command", "entrypoint"):
            service.setdefault(key, None)
        for name, limit in service.get("ulimits", {}).items():
            pair = limit if isinstance(limit, dict) else {}
            service["ulimits"][name] = {k: v for k, v in pair.items() if v} if pair or not limit else limit
        for key, devices in service.get("blkio_config", {}).items():
            if isinstance(devices, list):
                service["blkio_config"][key] = [{k.title(): v for k, v in each.items()} for each in devices]
    for network in shown.get("networks", {}).values():
        network.setdefault("ipam", {})
    for file in (*shown.get("secrets", {}).values(), *shown.get("configs", {}).values()):
        file.pop(FROM_ENVIRONMENT, None)
    return {_printed(key): _printed(section) for key, section in shown.items()}


def _printed(data: Any) -> Any:
    match data:
        case dict():
            return {_printed(key): _printed(each) for key, each in data.items()}
        case list():
            return [_printed(each) for each in data]
        case str():
            return str(data).replace("$", "$$")
        case Seconds():
            return _duration(data)
        case Bytes():
            return str(int(data))
        case Mode():
            return f"0{data:o}"
        case float() if data.is_integer() and abs(data) < 1e21:
            return int(data)
    return data


def _duration(total_s: float) -> str:
    exact = Decimal(repr(total_s))
    if 0 < exact < 1:
        power, unit = next(pair for pair in ((3, "ms"), (6, "µs"), (9, "ns")) if exact.scaleb(pair[0]) >= 1)
        return f"{exact.scaleb(power).normalize():f}{unit}"
    minutes, seconds = divmod(exact, 60)
    hours, rest = divmod(int(minutes), 60)
    return (f"{hours}h" if hours else "") + (f"{rest}m" if minutes else "") + f"{seconds.normalize():f}s"
