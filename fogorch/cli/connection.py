"""How a command gets its client."""

import atexit

from fogorch.client import Client


def connect(via: str | None) -> Client:
    """A process runs one command, so the client is closed when the process ends."""
    client = Client.connect(via=via)
    atexit.register(client.close)
    return client
