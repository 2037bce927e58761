"""Pulls an image for as long as that makes progress, checks its platform, and removes it."""

import contextlib
import json
import time
from collections.abc import Callable, Generator, Iterator
from functools import partial
from http.client import HTTPResponse

from fogorch.errors import EngineError
from fogorch.spec.platforms import Platform
from fogorch.spec.resources import format_size
from node_agent.docker.client import Client, MissingError, RefusedError
from node_agent.docker.logins import login_header
from node_agent.docker.options import Json
from node_agent.runtime.image_names import image_name, split_name


def pull_lines(
    api: Client, image: str, login: bytes, platform: str, stall_s: float
) -> Generator[str, None, None]:
    """Yields a line for each step forward. Hanging up makes the engine abandon the pull."""
    repository, reference = split_name(image)
    query = {"fromImage": repository, "tag": reference, "platform": platform or None}
    request = partial(api.ask, "POST", "images/create", query, headers=login_header(login), silence_s=stall_s)
    try:
        yield from _steps(request, stall_s)
    except RefusedError as error:
        if "cannot overwrite digest" not in str(error).lower():
            raise
        # Docker's older image store has one image for a digest, and that is now another platform's.
        api.close()
        api.delete(f"images/{image_name(image)}", force=1)
        yield from _steps(request, stall_s)


def has_platform(api: Client, image: str, platform: str) -> bool:
    with contextlib.suppress(MissingError):
        found = api.inspect_image(image)
        built = Platform.parse(f"{found['Os']}/{found['Architecture']}/{found.get('Variant', '')}")
        if Platform.parse(platform).runs(built):
            return True
        if api.features.has_containerd_store:
            # containerd keeps several platforms under one name, and shows only one. A container tells.
            trial = {"Image": image, "Cmd": ["true"], "HostConfig": {"NetworkMode": "none"}}
            api.delete(f"containers/{api.post('containers/create', trial, platform=platform)['Id']}", v=1)
            return True
    return False


def _steps(request: Callable[[], HTTPResponse], stall_s: float) -> Iterator[str]:
    seen: dict[str, Json] = {}
    moved_at = time.monotonic()
    stalled = EngineError(f"no progress for {stall_s:g} s")
    try:
        for message in _messages(request):
            if failure := message.get("error") or message.get("errorDetail", {}).get("message"):
                raise RefusedError(failure)
            # Some engines repeat themselves while nothing moves.
            if seen.get(layer := message.get("id", "")) != message:
                seen[layer], moved_at = message, time.monotonic()
                yield _describe(message)
            elif time.monotonic() - moved_at > stall_s:
                raise stalled
    except TimeoutError:
        raise stalled from None


def remove_image(api: Client, image_id: str) -> None:
    """Removes each name in turn, since the engine refuses the id of an image in two repositories."""
    # It would take all names but the last from under a container.
    if api.containers(ancestor=[image_id]):
        raise EngineError("a container uses it")
    found: Json = next((image for image in api.get("images/json") if image["Id"] == image_id), {})
    for name in (*(found.get("RepoTags") or ()), *(found.get("RepoDigests") or ()), image_id):
        with contextlib.suppress(MissingError):
            if not name.startswith("<none>"):
                api.delete(f"images/{name}")


def _messages(request: Callable[[], HTTPResponse]) -> Iterator[Json]:
    with request() as response:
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
