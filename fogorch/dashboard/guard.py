"""Who may ask. The server acts with the operator's credentials, and any site or local user can reach it.

The token travels in a header and never in a cookie, which a browser would also hand to every other port of
this machine, and would add to the requests of other sites.
"""

import hmac
import re
from email.message import Message
from http import HTTPStatus

MAX_BODY_BYTES = 2**20

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?")
_LENGTH = re.compile(r"[0-9]{1,18}")


class RefusedError(Exception):
    def __init__(self, status: HTTPStatus, cause: str) -> None:
        super().__init__(cause)
        self.status = status


def check_host(headers: Message) -> None:
    """A site can point its own name at loopback. Any port will do, since a tunnel may change it."""
    if not _LOOPBACK.fullmatch(headers.get("Host", "")):
        raise RefusedError(HTTPStatus.FORBIDDEN, "the dashboard answers only as 127.0.0.1 or localhost")


def check_caller(headers: Message, token: str) -> None:
    own = f"http://{headers['Host']}"
    if headers.get("Origin", own) != own or headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
        raise RefusedError(HTTPStatus.FORBIDDEN, "the dashboard answers only its own page")
    if not hmac.compare_digest(headers.get("Authorization", "").encode(), f"Bearer {token}".encode()):
        raise RefusedError(
            HTTPStatus.UNAUTHORIZED,
            "the token is missing or wrong; open the address that `fogorch ui` printed",
        )


def body_length(headers: Message) -> int:
    if headers.get_content_type() != "application/json":
        raise RefusedError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "the body must be application/json")
    if not _LENGTH.fullmatch(length := headers.get("Content-Length", "")):
        raise RefusedError(HTTPStatus.LENGTH_REQUIRED, "the body needs a Content-Length")
    if int(length) > MAX_BODY_BYTES:
        raise RefusedError(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the request is larger than {MAX_BODY_BYTES // 2**20} MiB"
        )
    return int(length)
