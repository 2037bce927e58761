"""Frames from a file, a camera or a web server."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import SplitResult, unquote

import av
import urllib3
from PIL import Image

from fogorch.errors import InputError, UnreachableError
from fogorch.serving import pictures, urls
from fogorch.spec.resources import format_size

MAX_DOWNLOAD_BYTES = 256 * 2**20

_SILENCE_S = 10
_STILL = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".ppm")
# A playlist is not among the formats, since it would name other places to fetch.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif,yuv4mpegpipe,mpjpeg,mjpeg,jpeg_pipe,h264,hevc,rtsp"
_PROTOCOLS = {"rtsp": "tcp,rtp", "rtsps": "tcp,tls,rtp"}


class Frame(NamedTuple):
    """`due_s` is for a recording, which would otherwise play as fast as it is read."""

    picture: Callable[[], Image.Image]
    due_s: float = 0


class Source(NamedTuple):
    frames: Iterator[Frame]
    is_still: bool


@contextmanager
def opened(url: SplitResult) -> Iterator[Source]:
    name = urls.shown(url.geturl()).removeprefix("file://")
    try:
        with ExitStack() as cleanup:
            file, is_still, is_live = _open(url, cleanup)
            if is_still:
                yield Source(iter([Frame(partial(pictures.decode, file.read(MAX_DOWNLOAD_BYTES)))]), True)
                return
            options = {"format_whitelist": _FORMATS, "protocol_whitelist": _PROTOCOLS.get(url.scheme, "none")}
            options |= {"rtsp_transport": "tcp"} if url.scheme in _PROTOCOLS else {}
            container = cleanup.enter_context(av.open(file, "r", options=options, timeout=_SILENCE_S))
            if not container.streams.video:
                raise InputError(f"{name} holds no video")
            container.streams.video[0].codec_context.options = {"max_pixels": str(pictures.MAX_PIXELS)}
            frames = container.decode(video=0)
            yield Source((Frame(f.to_image, 0 if is_live else f.time or 0) for f in frames), False)
    except (OSError, urllib3.exceptions.HTTPError) as error:
        fault = InputError if url.scheme == "file" else UnreachableError
        raise fault(f"cannot read {name}: {getattr(error, 'strerror', '') or type(error).__name__}") from None
    except av.FFmpegError as error:
        raise InputError(f"{name} is no video that can be read: {error.strerror}") from None


def _open(url: SplitResult, cleanup: ExitStack) -> tuple[Any, bool, bool]:
    """Returns something to read, whether it is one picture, and whether it is live."""
    if url.scheme in _PROTOCOLS:
        return url.geturl(), False, True
    if url.scheme == "file":
        path = Path(unquote(url.path))
        return cleanup.enter_context(path.open("rb")), path.suffix.lower() in _STILL, False
    login = urllib3.make_headers(basic_auth=unquote(url.netloc.rpartition("@")[0]) or None)
    reply = urls.request("GET", url.geturl(), headers=login, timeout=_SILENCE_S)
    cleanup.callback(reply.close)
    if reply.status != 200:
        raise InputError(f"{urls.shown(url.geturl())} answers with status {reply.status}")
    is_still = reply.headers.get("content-type", "").startswith("image/") or url.path.lower().endswith(_STILL)
    if reply.length_remaining is None:
        return _Live(reply), is_still, True
    if reply.length_remaining > MAX_DOWNLOAD_BYTES:
        raise InputError(f"a file from a web server can have {format_size(MAX_DOWNLOAD_BYTES)}")
    copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    reply.decode_content = False
    shutil.copyfileobj(reply, copy)  # Most recordings cannot be read without seeking.
    copy.seek(0)
    return copy, is_still, False


class _Live(NamedTuple):
    """Gives what has come, and does not wait to fill a buffer."""

    reply: urllib3.BaseHTTPResponse

    def read(self, size: int) -> bytes:
        return self.reply.read(size) if size == MAX_DOWNLOAD_BYTES else self.reply.read1(size)
