"""The real client, which also says what each user asked for, sent and was told."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from fogorch.client import Client, Receipt
from fogorch.client.connection import Connection
from fogorch.client.local_state import LocalState
from fogorch.records.requests import Request
from fogorch.security.identity import Credentials
from fogorch.security.signing import Signed


@dataclass(eq=False)
class Command:
    """One call of a client's method. Commands with the same `local_state` come from one laptop, in turn."""

    name: str
    arguments: Mapping[str, Any]
    local_state: LocalState
    receipt: Receipt | None = None


@dataclass
class Observers:
    on_submit: list[Callable[[Command, tuple[Signed, ...]], None]] = field(default_factory=list)
    on_receipt: list[Callable[[Command], None]] = field(default_factory=list)


def _observed(method: Callable[..., Receipt]) -> Any:
    @wraps(method)
    def observed(client: "ObservedClient", *args: Any, **options: Any) -> Receipt:
        arguments = inspect.signature(method).bind(client, *args, **options).arguments
        command = client.command = Command(method.__name__, arguments, client.local_state)
        try:
            receipt = command.receipt = method(client, *args, **options)
        finally:
            client.command = None
        for listener in client.observers.on_receipt:
            listener(command)
        return receipt

    return observed


class ObservedClient(Client):
    def __init__(
        self, connection: Connection, credentials: Credentials, local_state: LocalState, observers: Observers
    ) -> None:
        super().__init__(connection, credentials, local_state)
        self.local_state = local_state
        self.observers = observers
        self.command: Command | None = None

    deploy = _observed(Client.deploy)
    scale = _observed(Client.scale)
    restart = _observed(Client.restart)
    roll_back = _observed(Client.roll_back)
    remove = _observed(Client.remove)
    move = _observed(Client.move)

    def note_submit(self, records: tuple[Signed, ...]) -> None:
        if self.command and any(signed.is_a(Request) for signed in records):
            for listener in self.observers.on_submit:
                listener(self.command, records)
