"""A daemon's side of its service manager: logs, readiness, the watchdog, stopping and reloading.

Without a manager, the notifications go nowhere and the rest works the same.
"""

import asyncio
import logging
import os
import signal
import socket
import sys
import time
from contextlib import suppress

_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


class _JournalFormatter(logging.Formatter):
    """The journal adds the time, and takes each line's priority from its start."""

    def format(self, record: logging.LogRecord) -> str:
        priority = _PRIORITIES.get(record.levelno, 2)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


def start_logging() -> None:
    handler, stream = logging.StreamHandler(), os.fstat(sys.stderr.fileno())
    if os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}":
        handler.setFormatter(_JournalFormatter())
    handler.addFilter(lambda record: not _is_unsent_reply(record))
    logging.basicConfig(
        level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", handlers=[handler]
    )


def _is_unsent_reply(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback if a caller gives up just as its answer goes out. On a bad link that is usual."""
    error = record.exc_info[1] if record.exc_info else None
    return record.name.startswith("grpc.") and type(error).__name__ == "ExecuteBatchError"


class Manager:
    """SIGTERM, SIGINT and SIGHUP end the daemon. After SIGHUP, `finish` starts it anew in this process."""

    def __init__(self) -> None:
        self.ended_by = 0
        self.is_managed = "NOTIFY_SOCKET" in os.environ
        self._fed_at = 0.0
        self._feed_every_s = int(os.environ.get("WATCHDOG_USEC", "0")) / 3e6

    def ready(self, status: str) -> None:
        logging.getLogger(__name__).info("%s", status)
        _notify("READY=1", f"STATUS={status}")

    def feed(self) -> None:
        """Call it often, from the loop whose hanging should restart the daemon."""
        if self._feed_every_s and time.monotonic() - self._fed_at >= self._feed_every_s:
            self._fed_at = time.monotonic()
            _notify("WATCHDOG=1")

    def listen(self) -> None:
        """For a daemon with no event loop. A signal raises `KeyboardInterrupt`."""

        def interrupt(number: int, _: object) -> None:
            self._end(number)
            raise KeyboardInterrupt

        for number in _signals():
            signal.signal(number, interrupt)

    def run(self) -> asyncio.Task[None]:
        """Feeds the watchdog from the running loop, until a signal comes."""
        ended = asyncio.Event()

        def end(number: int) -> None:
            self._end(number)
            ended.set()

        async def feed() -> None:
            while not ended.is_set():
                self.feed()
                with suppress(TimeoutError):
                    await asyncio.wait_for(ended.wait(), self._feed_every_s or None)

        for number in _signals():
            asyncio.get_running_loop().add_signal_handler(number, end, number)
        return asyncio.create_task(feed())

    def finish(self) -> None:
        if self.ended_by == signal.SIGHUP:
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])

    def _end(self, number: int) -> None:
        if self.ended_by in (0, signal.SIGHUP):  # A stop outranks a reload.
            self.ended_by = number
        _notify("RELOADING=1" if self.ended_by == signal.SIGHUP else "STOPPING=1")


def _signals() -> list[signal.Signals]:
    """Outside a service, SIGHUP means that the terminal has gone."""
    return [signal.SIGTERM, signal.SIGINT] + ([signal.SIGHUP] if "NOTIFY_SOCKET" in os.environ else [])


def _notify(*lines: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.setblocking(False)
            manager.sendto("\n".join(lines).encode(), "\0" + address[1:] if address[0] == "@" else address)
