"""The demo's services. `pi.py collect PORT` adds up what each `pi.py throw PORT` reports."""

import contextlib
import json
import os
import random
import sys
import time
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, HTTPServer

_DARTS = 20_000
_RECENT_S = 1.5


class Collector(BaseHTTPRequestHandler):
    hits = darts = 0
    heard_at: dict[int, float] = {}  # noqa: RUF012
    timeout = 2

    def do_POST(self) -> None:
        worker, hits = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        Collector.hits += hits
        Collector.darts += _DARTS
        self.heard_at[worker] = time.monotonic()
        self.do_GET()

    def do_GET(self) -> None:
        workers = sum(time.monotonic() - at < _RECENT_S for at in self.heard_at.values())
        totals = {"pi": 4 * self.hits / max(1, self.darts), "darts": self.darts, "workers": workers}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(totals).encode() + b"\n")

    def log_message(self, format: str, *args: object) -> None:  # noqa: A002
        """A line for each report would fill the disk of a demo that is kept."""


def ask(port: int, report: str | None = None) -> dict[str, float]:
    """The collector's totals, or nothing while it is away."""
    with (
        contextlib.suppress(OSError, HTTPException, ValueError),
        contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=2)) as link,
    ):
        link.request("POST" if report else "GET", "/", report)
        return dict(json.load(link.getresponse()))
    return {}


def throw(port: int) -> None:
    while True:
        hits = sum(random.random() ** 2 + random.random() ** 2 <= 1 for _ in range(_DARTS))
        ask(port, json.dumps([os.getpid(), hits]))
        time.sleep(0.3)


if __name__ == "__main__":
    if sys.argv[1] == "collect":
        HTTPServer(("127.0.0.1", int(sys.argv[2])), Collector).serve_forever()
    else:
        throw(int(sys.argv[2]))
