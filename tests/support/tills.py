"""The stack `shop` for stories about updates on real engines, and what those engines say of it."""

import contextlib
import json
import threading
from typing import NamedTuple

from node_agent.docker import containers as labels
from tests.support import hosts
from tests.support.fleet import containers_of

WARM_UP_S = 2
COMPLAINT = "cannot open the printer"
HOLD = "/run/fogorch/hold"
_SCRIPT = f"""
echo "till $$VERSION is starting"
if echo "$$BROKEN_ON" | grep -qw "$$(hostname)"; then echo "{COMPLAINT}" >&2; exit 1; fi
trap 'exit 0' TERM; sleep {WARM_UP_S}; touch /tmp/ready; sleep 100000 & wait
"""


def shop(version, *, image=hosts.IMAGE, replicas=None, broken_on=(), pace=None, till=None, **more):
    """A Compose file whose till is global unless it has `replicas`. `till` and `more` are further keys."""
    count = {"replicas": replicas} if replicas else {"mode": "global"}
    service = {
        "image": image,
        "command": ["sh", "-c", _SCRIPT],
        "user": "1000",
        "uts": "host",
        "environment": {"VERSION": version, "BROKEN_ON": " ".join(host.name for host in broken_on)},
        "labels": {"version": version},
        "healthcheck": {"test": ["CMD", "test", "-e", "/tmp/ready"], "interval": "2s", "start_period": "1m"},
        "deploy": count | {"update_config": {"parallelism": 1, **(pace or {})}},
    }
    return json.dumps(more | {"services": {"till": service | (till or {}), **more.get("services", {})}})


def tills(host):
    """The containers that run and are healthy."""
    return [each for each in containers_of(host, "shop") if "(healthy)" in each["Status"]]


def versions(among):
    """Those of the healthy tills, by host."""
    return [int(each["Labels"]["version"]) for host in among for each in tills(host)]


def in_till(host, *argv):
    (till,) = tills(host)
    done = host.docker.containers.get(till["Id"]).exec_run(argv)
    assert done.exit_code == 0, done.output


class Change(NamedTuple):
    """`action` is `start` or `die`."""

    at: float
    action: str
    host: hosts.Host
    container: str
    replica: int
    version: int


@contextlib.contextmanager
def watching(among):
    """The list grows as the engines start and end tills. An engine recalls only its last few events."""
    changes = []
    filters = {"type": "container", "event": ["start", "die"], "label": f"{labels.SERVICE}=till"}

    def listen(host, events):
        for event in events:
            container, known = event["Actor"]["ID"], event["Actor"]["Attributes"]
            numbers = int(known[labels.REPLICA]), int(known["version"])
            changes.append(Change(event["timeNano"] / 1e9, event["Action"], host, container, *numbers))

    with contextlib.ExitStack() as cleanup:
        for host in among:
            events = host.docker.events(filters=filters, decode=True)
            (listener := threading.Thread(target=listen, args=(host, events))).start()
            cleanup.callback(listener.join)
            cleanup.callback(events.close)
        yield changes
