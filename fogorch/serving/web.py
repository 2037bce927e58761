"""What both HTTP servers share: errors as JSON, a bounded body, a token, and a page that needs no network."""

import asyncio
import hmac
import socket
from typing import Annotated, Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fogorch.errors import (
    BusyError,
    DeniedError,
    FogorchError,
    InputError,
    NotFoundError,
    ProtocolError,
    UnreachableError,
)
from fogorch.serving import protocol
from fogorch.spec.addresses import Address
from fogorch.spec.resources import format_size

_STATUSES = {
    InputError: 400,
    DeniedError: 403,
    NotFoundError: 404,
    BusyError: 429,
    ProtocolError: 502,
    UnreachableError: 503,
}
_GRACE_S, _SILENCE_S = 5, 10


def make_app(title: str, description: str) -> FastAPI:
    app = FastAPIOffline(title=title, description=description, version="1", redoc_url=None)

    async def explain(_: Request, error: Exception) -> Response:
        match error:
            case HTTPException():
                return json({"error": error.detail}, error.status_code, error.headers)
            case RequestValidationError():
                return json({"error": protocol.first_error(error.errors())}, 400)
        return json(
            {"error": str(error)}, next((s for k, s in _STATUSES.items() if isinstance(error, k)), 500)
        )

    for kind in (FogorchError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, explain)
    return app


def json(content: object, status: int = 200, headers: Any = None) -> Response:
    return Response(protocol.dumps(content), status, headers, "application/json")


async def read_body(request: Request, limit: int) -> bytes:
    """A body whose declared length is too large is not read at all."""
    too_large = HTTPException(413, f"a body can have {format_size(limit)}; see --max-body")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    if request.headers.get("content-encoding", "identity") != "identity":
        raise HTTPException(415, "a body cannot be compressed")
    chunks, size = [], 0
    try:
        async with asyncio.timeout(_SILENCE_S) as silence:
            async for chunk in request.stream():
                chunks.append(chunk)
                if (size := size + len(chunk)) > limit:
                    raise too_large
                silence.reschedule(asyncio.get_running_loop().time() + _SILENCE_S)
    except TimeoutError:
        raise HTTPException(408, f"no more of the body has come for {_SILENCE_S} s") from None
    except ClientDisconnect:
        raise InputError("the body was cut short") from None
    return b"".join(chunks)


def guard(token: str) -> Any:
    """A dependency for routes that take the token. With no token, nobody gets in."""

    async def check(
        given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> None:
        if not token:
            raise DeniedError("this route is off, since the server was started with no token")
        if not (given and hmac.compare_digest(given.credentials.encode(), token.encode())):
            raise HTTPException(
                401, "this takes `Authorization: Bearer TOKEN`", {"WWW-Authenticate": "Bearer"}
            )

    return Depends(check)


def listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if "[" in address.host else socket.AF_INET
    try:
        return socket.create_server((address.host.strip("[]"), address.port), family=family)
    except OSError as error:
        raise FogorchError(f"cannot listen on {address}: {error.strerror}") from None


def server_of(app: FastAPI) -> uvicorn.Server:
    """On a signal it finishes the requests that are under way."""
    quiet: dict[str, Any] = {"log_config": None, "log_level": "warning", "access_log": False}
    config = uvicorn.Config(
        app, lifespan="off", proxy_headers=False, timeout_graceful_shutdown=_GRACE_S, **quiet
    )
    return uvicorn.Server(config)
