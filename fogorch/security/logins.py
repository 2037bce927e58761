"""What `docker login` or `podman login` has stored on this machine."""

import json
import os
from pathlib import Path

from fogorch.errors import InputError


def login_for(image: str) -> bytes:
    """As JSON. Empty if there is none for the image's registry."""
    files = [file for file in _files() if os.path.exists(file)]  # noqa: PTH110
    if not files:
        return b""
    from docker import auth, errors  # It is large and slow to load.

    try:
        registry = auth.resolve_repository_name(image)[0]
        logins = (auth.load_config(str(file)).resolve_authconfig(registry) for file in files)
        login = next(filter(None, logins), None)
    except errors.DockerException as error:
        raise InputError(f"cannot read the Docker credentials for {image}: {error}") from None
    return json.dumps(login, sort_keys=True).encode() if login else b""


def _files() -> list[Path]:
    """Docker's, and unless that has been chosen, Podman's."""
    if folder := os.environ.get("DOCKER_CONFIG"):
        return [Path(folder, "config.json").expanduser()]
    session = os.environ.get("XDG_RUNTIME_DIR")
    podmans = os.environ.get("REGISTRY_AUTH_FILE") or (
        f"{session}/containers/auth.json" if session else "/run/containers/0/auth.json"
    )
    return [
        Path(file).expanduser()
        for file in ("~/.docker/config.json", podmans, "~/.config/containers/auth.json")
    ]
