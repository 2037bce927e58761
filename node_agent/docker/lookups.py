"""What can be learned of an image without pulling it. All of it blocks, and takes seconds at most."""

import contextlib
import json

from fogorch.errors import EngineError
from fogorch.spec.stack import Pin
from node_agent.docker.client import Client, MissingError, RefusedError
from node_agent.docker.creation import declared_volumes
from node_agent.docker.logins import login_header, with_login
from node_agent.runtime.image_names import image_name

_KEPT_ANSWERS = 256


class ImageLookups:
    """The registry client is loaded only on a node that is asked about an image."""

    def __init__(self) -> None:
        self._volumes: dict[str, tuple[str, ...]] = {}
        """The declared volumes of images that are named by their digest, and so cannot change."""

    def pin(self, api: Client, image: str, credentials: bytes, patience_s: float) -> Pin | None:
        try:
            return with_login(image, credentials, lambda login: _pin(api, image, login, patience_s))
        except EngineError as error:
            if _was_made_here(api, image, error):
                return None
            raise

    def volumes(
        self, api: Client, image: str, credentials: bytes, patience_s: float, *, is_local: bool
    ) -> tuple[str, ...] | None:
        with contextlib.suppress(MissingError):
            return declared_volumes(api.inspect_image(image)["Config"] or {})
        paths = self._volumes.get(name := image_name(image))
        if paths is not None or is_local:
            return paths
        from node_agent.docker.registry import read_config

        def read(login: bytes) -> tuple[str, ...]:
            settings, platform = api.features.registries, api.features.platform
            return declared_volumes(read_config(image, login, settings, patience_s, platform))

        with contextlib.suppress(EngineError):
            paths = with_login(image, credentials, read)
            if "@" in name:
                self._volumes = dict([*self._volumes.items(), (name, paths)][-_KEPT_ANSWERS:])
        return paths


def _pin(api: Client, image: str, login: bytes, patience_s: float) -> Pin:
    """The engine goes first where it can, since it may know a way to the registry that it does not tell."""
    from node_agent.docker.registry import pin_of, read_pin

    if api.features.podman:
        return read_pin(image, login, api.features.registries, patience_s)
    try:
        answer = api.ask(
            "GET", f"distribution/{image}/json", {}, headers=login_header(login), silence_s=patience_s
        )
        found = json.load(answer)
    except TimeoutError:
        api.close()  # The answer may be yet to come.
        raise EngineError(f"its registry did not answer within {patience_s:g} s") from None
    pin = pin_of(found["Descriptor"]["digest"], found["Platforms"] or [])
    if not pin.platforms:  # It lists none for an OCI manifest without an index.
        with contextlib.suppress(EngineError):
            return read_pin(
                f"{image.partition('@')[0]}@{pin.digest}", login, api.features.registries, patience_s
            )
    return pin


def _was_made_here(api: Client, image: str, error: EngineError) -> bool:
    """Whether the image was built or loaded on this node, and so needs no registry."""
    with contextlib.suppress(MissingError):
        digests = api.inspect_image(image)["RepoDigests"] or ()
        if all(name.startswith("localhost/") for name in digests):
            return True
        # These stores give every image a digest. So it takes the registry's word: its silence unpins nothing.
        digests_all = api.features.has_containerd_store or bool(api.features.podman)
        return digests_all and "@" not in image and isinstance(error, RefusedError) and error.is_image_unknown
    return False
