"""What `docker login` has stored on this machine."""

import json
import os
from pathlib import Path

from fogorch.core.errors import InputError


def login_for(image: str) -> bytes:
    """As JSON. Empty if there is none for the image's registry."""
    if not Path(os.environ.get("DOCKER_CONFIG") or "~/.docker", "config.json").expanduser().exists():
        return b""
    from docker import auth, errors  # It is large and slow to load.

    try:
        login = auth.load_config().resolve_authconfig(auth.resolve_repository_name(image)[0])
    except errors.DockerException as error:
        raise InputError(f"cannot read the Docker credentials for {image}: {error}") from None
    return json.dumps(login, sort_keys=True).encode() if login else b""
