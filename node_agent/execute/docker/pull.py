"""Asks registries about images, pulls one for as long as the pull makes progress, and removes it again."""

import base64
import contextlib
import json
import time
from collections.abc import Generator, Iterator

from fogorch.core.errors import EngineError, InputError
from fogorch.core.logins import login_for
from fogorch.core.resources import format_size
from fogorch.core.stack import Pin
from node_agent.execute.docker.client import (
    Client,
    MissingError,
    RefusedError,
)
from node_agent.execute.docker.options import Json
from node_agent.execute.image_names import image_name


def pull_lines(
    api: Client, image: str, credentials: bytes, platform: str, stall_s: float
) -> Generator[str, None, None]:
    """Yields a line for each step forward. Hanging up makes the engine abandon the pull."""
    seen: dict[str, Json] = {}
    moved_at = time.monotonic()
    stalled = EngineError(f"no progress for {stall_s:g} s")
    try:
        for message in _messages(api, image, credentials, platform, stall_s):
            if failure := message.get("error") or message.get("errorDetail", {}).get("message"):
                raise EngineError(failure)
            # Some engines repeat themselves while nothing moves.
            if seen.get(layer := message.get("id", "")) != message:
                seen[layer], moved_at = message, time.monotonic()
                yield _describe(message)
            elif time.monotonic() - moved_at > stall_s:
                raise stalled
    except TimeoutError:
        raise stalled from None


def look_up(api: Client, image: str, credentials: bytes, patience_s: float) -> Pin | None:
    try:
        path, login = f"distribution/{image}/json", _login(image, credentials)
        found = json.load(api.ask("GET", path, {}, headers=login, silence_s=patience_s))
    except (RefusedError, TimeoutError) as error:
        api.close()  # The answer may be yet to come.
        # A registry calls an unknown name private, and an image that never came from one needs none.
        with contextlib.suppress(MissingError):
            if not api.get(f"images/{image}/json")["RepoDigests"]:
                return None
        if isinstance(error, TimeoutError):
            raise EngineError(f"its registry did not answer within {patience_s:g} s") from None
        raise
    # Attestations are listed as the platform unknown/unknown.
    known = (entry for entry in found["Platforms"] or () if entry["os"] not in ("", "unknown"))
    platforms = {f"{entry['os']}/{entry['architecture']}" for entry in known}
    return Pin(found["Descriptor"]["digest"], tuple(sorted(platforms)))


def remove_image(api: Client, image_id: str) -> None:
    """Name by name, since the engine refuses the id of an image that is in two repositories."""
    # It would take all names but the last from under a container.
    if api.containers(ancestor=[image_id]):
        raise EngineError("a container uses it")
    found: Json = next((image for image in api.get("images/json") if image["Id"] == image_id), {})
    for name in (*(found.get("RepoTags") or ()), *(found.get("RepoDigests") or ()), image_id):
        with contextlib.suppress(MissingError):
            if not name.startswith("<none>"):
                api.delete(f"images/{name}")


def _login(image: str, credentials: bytes) -> dict[str, str]:
    try:
        login = credentials or login_for(image)
    except InputError as error:
        raise EngineError(str(error)) from None
    return {"X-Registry-Auth": base64.urlsafe_b64encode(login).decode()} if login else {}


def _messages(api: Client, image: str, credentials: bytes, platform: str, silence_s: float) -> Iterator[Json]:
    name = image_name(image)
    repository, _, tag = name.rpartition("@" if "@" in name else ":")
    query, login = {"fromImage": repository, "tag": tag, "platform": platform}, _login(image, credentials)
    with api.ask("POST", "images/create", query, headers=login, silence_s=silence_s) as response:
        rest = b""
        while data := response.read1():  # Reading by lines would take an answer that is cut short for whole.
            *lines, rest = (rest + data).split(b"\n")
            yield from (json.loads(line) for line in lines if line.strip())


def _describe(message: Json) -> str:
    text = ": ".join(message[part] for part in ("id", "status") if message.get(part))
    match message.get("progressDetail"):
        case {"current": done_bytes, "total": total_bytes}:
            return f"{text} {format_size(done_bytes)} of {format_size(total_bytes)}"
    return text
