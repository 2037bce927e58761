"""Who ended a container. Its exit code cannot tell: most servers exit with 0 when they are told to stop."""

import contextlib
import json
import signal
import time

from node_agent.docker.client import Client, MissingError
from node_agent.docker.options import Json
from node_agent.runtime.boots import machine_boot
from node_agent.runtime.interface import Ending


def who_ended(api: Client, details: Json) -> Ending:
    """Decides by the events that the engine still has. Docker forgets them all when it restarts."""
    if api.features.podman:
        return _who_ended_on_podman(api, details)
    ending, polite = Ending.OWN, _stop_signal(details)
    for event in _events(api, details, until=f"{time.time():.6f}"):
        sent = event["Actor"]["Attributes"].get("signal")
        if event["Action"] == "stop" or sent == polite:
            ending = Ending.STOPPED
        elif sent == f"{signal.SIGKILL:d}" and ending is Ending.OWN:
            ending = Ending.KILLED
    return ending


def engine_boot(api: Client) -> str:
    """Changes when the machine or the engine restarts without keeping its containers running.

    The engine makes its default network anew at each such start.
    """
    with contextlib.suppress(MissingError):
        return f"{machine_boot()} {api.get('networks/bridge')['Id']}"
    return machine_boot()


def _who_ended_on_podman(api: Client, details: Json) -> Ending:
    """Podman names no signal, and drops events if given an `until`. Later releases record a stop."""
    actions = {event["Action"] for event in _events(api, details, stream="false")}
    if "stop" in actions:
        return Ending.STOPPED
    if "kill" in actions and details["State"]["ExitCode"] == 128 + signal.SIGKILL:
        return Ending.KILLED
    is_stopped = api.get(f"libpod/containers/{details['Id']}/json")["State"].get("StoppedByUser")
    return Ending.STOPPED if is_stopped and "kill" not in actions else Ending.OWN


def _events(api: Client, details: Json, **end: str) -> list[Json]:
    """The container's kills and stops since its latest start."""
    query = {"since": 1, "filters": {"container": [details["Id"]], "event": ["start", "kill", "stop"]}, **end}
    events: list[Json] = []
    for event in map(json.loads, api.ask("GET", "events", query).read().splitlines()):
        events = [] if event["Action"] == "start" else [*events, event]
    return events


def _stop_signal(details: Json) -> str:
    """Returns its number. `docker stop` sends it at once, and reports `stop` only after the exit."""
    name = (details["Config"].get("StopSignal") or "TERM").upper().removeprefix("SIG")
    return f"{getattr(signal, f'SIG{name}'):d}" if hasattr(signal, f"SIG{name}") else name
