"""Pulls an image for as long as the pull makes progress."""

import json
import time
from collections.abc import Generator, Iterator

import docker
import docker.auth
import docker.utils

from fogorch.core.errors import EngineError
from fogorch.core.resources import format_size
from node_agent.execute.docker.api import root_cause
from node_agent.execute.docker.containers import Json
from node_agent.execute.docker.images import image_name


def pull_lines(api: docker.APIClient, image: str, stall_s: float) -> Generator[str, None, None]:
    """Yields a line for each step forward. Closing the iterator makes the engine abandon the pull."""
    seen: dict[str, Json] = {}
    moved_at = time.monotonic()
    stalled = EngineError(f"no progress for {stall_s:g} s")
    try:
        for message in _messages(api, image, stall_s):
            if failure := message.get("error") or message.get("errorDetail", {}).get("message"):
                raise EngineError(failure)
            # Some engines repeat themselves while nothing moves.
            if seen.get(layer := message.get("id", "")) != message:
                seen[layer], moved_at = message, time.monotonic()
                yield _describe(message)
            elif time.monotonic() - moved_at > stall_s:
                raise stalled
    except OSError as error:
        if isinstance(root_cause(error), TimeoutError):
            raise stalled from None
        raise


def _messages(api: docker.APIClient, image: str, silence_s: float) -> Iterator[Json]:
    # The SDK's own pull() waits for ever on a silent stream, and offers no way to close it.
    repository, tag = docker.utils.parse_repository_tag(image_name(image))
    credentials = docker.auth.get_config_header(api, docker.auth.resolve_repository_name(repository)[0])
    with api.post(
        f"{api.base_url}/v{api.api_version}/images/create",
        params={"fromImage": repository, "tag": tag},
        headers={"X-Registry-Auth": credentials} if credentials else {},
        stream=True,
        timeout=silence_s,
    ) as response:
        if not response.ok:
            raise EngineError(response.json().get("message", response.reason))
        yield from (json.loads(line) for line in response.iter_lines() if line)


def _describe(message: Json) -> str:
    text = ": ".join(message[part] for part in ("id", "status") if message.get(part))
    match message.get("progressDetail"):
        case {"current": done_bytes, "total": total_bytes}:
            return f"{text} {format_size(done_bytes)} of {format_size(total_bytes)}"
    return text
