"""Which login a registry is given."""

import base64
from collections.abc import Callable, Iterator
from typing import TypeVar

from fogorch.errors import EngineError, InputError
from fogorch.security.logins import login_for
from node_agent.docker.client import RefusedError

T = TypeVar("T")


def with_login(image: str, credentials: bytes, work: Callable[[bytes], T]) -> T:
    """Calls `work` with the stack's login, and if that is refused, with the node's own.

    The stack's may have expired, as ECR's do in 12 hours. The node may have none, which does for a public
    image.
    """
    refusals = []
    for login in _logins(image, credentials):
        try:
            return work(login)
        except RefusedError as error:
            if not error.is_login_refused:
                raise
            refusals.append(error)
    raise refusals[0]


def login_header(login: bytes) -> dict[str, str]:
    return {"X-Registry-Auth": base64.urlsafe_b64encode(login).decode()} if login else {}


def _logins(image: str, credentials: bytes) -> Iterator[bytes]:
    """The node's own login is read only if it is needed."""
    if credentials:
        yield credentials
    try:
        own = login_for(image)
    except InputError as error:
        raise EngineError(str(error)) from None
    if not credentials or own != credentials:
        yield own
