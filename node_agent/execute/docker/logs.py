"""A cap for `json-file`: Docker's default log driver, and its only one that fills a disk if left alone."""

from node_agent.execute.docker.options import Json

_DRIVER = "json-file"
_CAP = {"max-size": "10m", "max-file": "2"}


def is_uncapped(details: Json) -> bool:
    """From a container's inspection, since nothing else shows the `log-opts` that an engine adds."""
    log = details["HostConfig"]["LogConfig"]
    return log["Type"] == _DRIVER and "max-size" not in (log["Config"] or ())


def capped(request: Json) -> Json:
    """For one that would get `json-file`. A size of the service's own stands."""
    options = request["HostConfig"].get("LogConfig", {}).get("Config", {})
    log = {"Type": _DRIVER, "Config": options if "max-size" in options else _CAP | options}
    return request | {"HostConfig": request["HostConfig"] | {"LogConfig": log}}
