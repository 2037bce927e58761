"""The names that fogorch adds to a container's `/etc/hosts`.

The engine writes that file anew at each start, with the names that the container was made with. Later ones
are edited in.
"""

import json
from collections.abc import Mapping
from pathlib import Path

from fogorch.errors import EngineError
from node_agent.docker.containers import HOSTS
from node_agent.docker.options import Json
from node_agent.runtime.interface import Launch

_MARK = b" # fogorch"
_MAX_BYTES = 2**20


def wanted_hosts(launch: Launch) -> dict[str, str]:
    """The file's own `extra_hosts` win. A container in another's network has that one's names."""
    if launch.service.network_mode.startswith(("service:", "container:")):
        return {}
    taken = {host.partition("=")[0] for host in launch.service.option("extra_hosts", ())}
    return {name: address for name, address in sorted(launch.hosts.items()) if name not in taken}


def first_hosts(details: Json) -> dict[str, str]:
    return dict(json.loads(details["Config"]["Labels"].get(HOSTS, "{}")))


def write_hosts(details: Json, hosts: Mapping[str, str]) -> None:
    """In place, since the container has the file itself mounted. A reader never finds it empty."""
    is_mounted = any(mount["Destination"] in ("/etc", "/etc/hosts") for mount in details["Mounts"])
    if is_mounted or details["HostConfig"]["NetworkMode"].startswith("container:"):
        return
    first = first_hosts(details)
    taken = {host.partition(":")[0] for host in details["HostConfig"]["ExtraHosts"] or ()} - first.keys()
    stale = {b"", *(f"{address}\t{name}".encode() for name, address in first.items())}
    try:
        with Path(details["HostsPath"]).open("r+b", buffering=0) as file:
            old = file.read(_MAX_BYTES)
            lines = [line for line in old.splitlines() if line not in stale and not line.endswith(_MARK)]
            lines += [f"{hosts[name]}\t{name}".encode() + _MARK for name in sorted(hosts.keys() - taken)]
            new = b"".join(line + b"\n" for line in lines)
            file.seek(0)
            file.write(new.ljust(len(old), b"\n"))
            file.truncate(len(new))
    except OSError as error:
        way_out = "run the agent as root on the engine's machine"
        raise EngineError(f"cannot write {details['HostsPath']} ({error.strerror}); {way_out}") from None
