"""Asks registries about images, pulls one for as long as the pull makes progress, and removes it again."""

import base64
import contextlib
import json
import time
from collections.abc import Generator, Iterator

import docker
import docker.auth
import docker.errors
import docker.utils

from fogorch.core.errors import EngineError
from fogorch.core.resources import format_size
from fogorch.core.stack import Pin
from node_agent.execute.docker.api import root_cause, send
from node_agent.execute.docker.images import image_name
from node_agent.execute.docker.options import Json


def pull_lines(
    api: docker.APIClient, image: str, credentials: bytes, platform: str, stall_s: float
) -> Generator[str, None, None]:
    """Yields a line for each step forward. Closing the iterator makes the engine abandon the pull."""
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
    except OSError as error:
        if isinstance(root_cause(error), TimeoutError):
            raise stalled from None
        raise


def look_up(api: docker.APIClient, image: str, credentials: bytes, patience_s: float) -> Pin | None:
    try:
        headers = _login(api, image, credentials)
        found = send(api, "GET", f"distribution/{image}/json", headers=headers, timeout=patience_s).json()
    except OSError as error:
        # A registry calls an unknown name private, and an image that never came from one needs none.
        with contextlib.suppress(docker.errors.NotFound):
            if not api.inspect_image(image)["RepoDigests"]:  # type: ignore[no-untyped-call]
                return None
        if isinstance(root_cause(error), TimeoutError):
            raise EngineError(f"its registry did not answer within {patience_s:g} s") from None
        raise
    # Attestations are listed as the platform unknown/unknown.
    known = (entry for entry in found["Platforms"] or () if entry["os"] not in ("", "unknown"))
    platforms = {f"{entry['os']}/{entry['architecture']}" for entry in known}
    return Pin(found["Descriptor"]["digest"], tuple(sorted(platforms)))


def remove_image(api: docker.APIClient, image_id: str) -> None:
    """Name by name, since the engine refuses the id of an image that is in two repositories."""
    # It would take all names but the last from under a container.
    if api.containers(all=True, filters={"ancestor": image_id}):
        raise EngineError("a container uses it")
    found: Json = next((image for image in api.images() if image["Id"] == image_id), {})
    for name in (*(found.get("RepoTags") or ()), *(found.get("RepoDigests") or ()), image_id):
        with contextlib.suppress(docker.errors.NotFound):
            if not name.startswith("<none>"):
                api.remove_image(name)


def _login(api: docker.APIClient, image: str, credentials: bytes) -> dict[str, bytes]:
    if credentials:
        return {"X-Registry-Auth": base64.urlsafe_b64encode(credentials)}
    own = docker.auth.get_config_header(api, docker.auth.resolve_repository_name(image)[0])
    return {"X-Registry-Auth": own} if own else {}


def _messages(
    api: docker.APIClient, image: str, credentials: bytes, platform: str, silence_s: float
) -> Iterator[Json]:
    # The SDK's own pull() waits for ever on a silent stream, and offers no way to close it.
    repository, tag = docker.utils.parse_repository_tag(image_name(image))
    query, headers = (
        {"fromImage": repository, "tag": tag, "platform": platform},
        _login(api, image, credentials),
    )
    with send(
        api, "POST", "images/create", params=query, headers=headers, stream=True, timeout=silence_s
    ) as response:
        yield from (json.loads(line) for line in response.iter_lines() if line)


def _describe(message: Json) -> str:
    text = ": ".join(message[part] for part in ("id", "status") if message.get(part))
    match message.get("progressDetail"):
        case {"current": done_bytes, "total": total_bytes}:
            return f"{text} {format_size(done_bytes)} of {format_size(total_bytes)}"
    return text
