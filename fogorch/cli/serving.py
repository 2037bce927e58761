"""`fogorch serve` and `fogorch twin`."""

import json
import logging
import os
import signal
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import platformdirs
import typer

from fogorch.cli.options import Via, flag
from fogorch.client import Client
from fogorch.daemon.manager import start_logging
from fogorch.daemon.memory import reuse_freed_memory
from fogorch.errors import InputError
from fogorch.extras import needing
from fogorch.spec.addresses import Address
from fogorch.spec.names import check_name
from fogorch.spec.resources import parse_size

app = typer.Typer()

_STREAMS, _CACHE, _SPLIT = "Streams", "Semantic cache", "Split inference"

Listen = Annotated[str, flag("HOST:PORT", "For HTTP.")]
TokenFile = Annotated[Path | None, flag("FILE", "Holds the token. Or else set FOGORCH_TOKEN.")]


@app.command(
    epilog="Example: fogorch serve detector --input rtsp://10.1.2.7/stream --output mqtt://broker/seen"
)
def serve(
    model: Annotated[
        str,
        typer.Argument(
            metavar="[MODEL]",
            help="FILE.onnx, FILE.py:CLASS, NAME[:VERSION] in the registry, or a server's URL.",
        ),
    ] = "",
    *,
    listen: Listen = "127.0.0.1:8000",
    name: Annotated[str, flag("NAME", "In its routes. By default, the model's own.")] = "",
    weights: Annotated[
        str, flag("NAME[:VERSION]", "Arrays in the registry, for the file or the class.")
    ] = "",
    labels: Annotated[
        Path | None, flag("FILE", "The names of its classes: one in a line, or a JSON list.")
    ] = None,
    mean: Annotated[str, flag("R,G,B", "Of colours from 0 to 1. By default, ImageNet's.")] = "",
    std: Annotated[str, flag("R,G,B", "Their standard deviation.")] = "",
    store: Annotated[Path | None, flag("DIR", "For the registry's files. Servers can share it.")] = None,
    zone: Annotated[str, flag("ZONE", "Fetch through its gateway.", envvar="FOGORCH_ZONE")] = "",
    max_body: Annotated[str, flag("SIZE", "Of a request or a message.")] = "16M",
    token_file: TokenFile = None,
    source: Annotated[str, flag("URL", "A video, a camera or an MQTT topic.", _STREAMS, "--input")] = "",
    output: Annotated[list[str] | None, flag("URL", "An MQTT topic, or HTTP. Repeatable.", _STREAMS)] = None,
    allow: Annotated[list[str] | None, flag("URL", "What requests may name. Repeatable.", _STREAMS)] = None,
    cache: Annotated[
        bool, typer.Option("--cache", help="Answer like pictures alike.", rich_help_panel=_CACHE)
    ] = False,
    agreement: Annotated[float, flag("SHARE", "Of hits, with the model's best class.", _CACHE)] = 0.95,
    entries: Annotated[int, flag("N", "The most that it keeps.", _CACHE)] = 10_000,
    split: Annotated[str, flag("URL", "Run the rest of the model at this server.", _SPLIT)] = "",
    cut: Annotated[str, flag("TENSOR", "By default, where it is fastest.", _SPLIT)] = "",
    tails: Annotated[
        bool, typer.Option("--tails", help="Be the server for --split.", rich_help_panel=_SPLIT)
    ] = False,
    via: Via = None,
) -> None:
    """Serve a model by HTTP, by MQTT or on a video stream. One from the registry follows its promotions."""
    with needing("serve", "serving"):
        from fogorch.serving import app_config, urls
        from fogorch.serving.cache.model import Policy
        from fogorch.serving.loader import ModelLoader
        from fogorch.serving.server import Options, serving

    config = app_config.AppConfig.parse(os.environ.get(app_config.VARIABLE, ""))
    if not (model or config.reference):
        raise InputError(f"name a model, as an argument or in {app_config.VARIABLE}")
    if cut and not split:
        raise InputError("--cut goes with --split")
    for url in filter(None, [split, model if "://" in model else ""]):
        urls.parse(url, urls.HTTP)
    details = {"labels": read_labels(labels), "mean": _numbers("--mean", mean), "std": _numbers("--std", std)}
    loader = ModelLoader(
        model or config.reference,
        weights or (config.reference if model and ModelLoader(model).takes_weights else ""),
        {key: value for key, value in details.items() if value},
        split,
        cut,
        tails,
    )
    outputs = {f"result-{n + 1}" if n else "result": url for n, url in enumerate(output or ())}
    options = Options(
        store or platformdirs.user_cache_path("fogorch") / "models",
        name and check_name("model", name),
        zone,
        source or config.input.url,
        outputs or config.outputs,
        config.autostart.value,
        allow or (),
        _token(token_file),
        parse_size(max_body),
        Policy(agreement, entries) if cache else None,
    )
    reuse_freed_memory()
    _run(listen, serving(loader, options, partial(Client.connect, via=via)))


@app.command(epilog="Example: fogorch twin --broker mqtt://10.1.2.3 --mappings crossing.yaml --fleet")
def twin(
    *,
    broker: Annotated[str, flag("URL", "Such as mqtt://USER:PASSWORD@HOST.", envvar="FOGORCH_BROKER")] = "",
    mappings: Annotated[Path | None, flag("FILE", "From JSON topics to typed resources.")] = None,
    fleet: Annotated[bool, typer.Option("--fleet", help="Show the cluster's nodes too.")] = False,
    history: Annotated[int, flag("N", "Values kept of each resource.", min=1, max=100_000)] = 100,
    listen: Listen = "127.0.0.1:8100",
    token_file: TokenFile = None,
    via: Via = None,
) -> None:
    """Keep a digital twin of what MQTT topics say, and serve it by REST."""
    with needing("serve", "the twin"):
        from fogorch.serving.twin.mappings import read_mappings
        from fogorch.serving.twin.server import serving_twin

    declared = read_mappings(mappings) if mappings else []
    if not (broker or fleet):
        raise InputError("give --broker, --fleet or both")
    connect = partial(Client.connect, via=via) if fleet else None
    _run(listen, serving_twin(broker, declared, history, _token(token_file), connect))


def read_labels(path: Path | None) -> tuple[str, ...]:
    text = _text(path) if path else ""
    if path and not text.strip():
        raise InputError(f"{path} has no labels")
    if not text.lstrip().startswith("["):
        return tuple(filter(None, map(str.strip, text.splitlines())))
    try:
        return tuple(map(str, json.loads(text)))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} begins as a JSON list, but is none: {error}") from None


def _run(listen: str, running: AbstractContextManager[Any]) -> None:
    from fogorch.serving import web

    start_logging()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    address = Address.parse(listen)
    with web.listen(address) as listener, suppress(KeyboardInterrupt), running as routes:
        logging.getLogger(__name__).info("listening on http://%s, with its routes at /docs", address)
        web.server_of(routes).run([listener])


def _token(path: Path | None) -> str:
    token = (_text(path) if path else os.environ.get("FOGORCH_TOKEN", "")).strip()
    if (path and not token) or not token.isascii():
        raise InputError("a token is some ASCII text")
    return token


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is no text in UTF-8")
        raise InputError(f"cannot read {path}: {cause}") from None


def _numbers(option: str, text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.replace(",", " ").split()))
    except ValueError:
        raise InputError(f"{option} takes numbers such as 0.5,0.5,0.5, not {text[:40]!r}") from None
