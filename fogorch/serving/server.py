"""`fogorch serve`, wired together."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fastapi import FastAPI

from fogorch.client import Client
from fogorch.serving import urls, web
from fogorch.serving.cache.model import CachedModel, Policy
from fogorch.serving.flow import Flow
from fogorch.serving.models.base import Model
from fogorch.serving.recipe import Recipe
from fogorch.serving.routes import decenter, inference
from fogorch.serving.station import Station
from fogorch.serving.store import Store
from fogorch.serving.updates import Updates


@dataclass(frozen=True, slots=True)
class Options:
    store: Path
    name: str = ""
    zone: str = ""
    input: str = ""
    outputs: Mapping[str, str] = field(default_factory=dict)
    autostart: bool = True
    allowed: Sequence[str] = ()
    token: str = ""
    max_bytes: int = 16 * 2**20
    cache: Policy | None = None


@contextmanager
def serving(recipe: Recipe, options: Options, connect: Callable[[], Client]) -> Iterator[FastAPI]:
    def wrap(model: Model) -> Model:
        return CachedModel(model, options.cache) if options.cache else model

    station, allowed = Station(options.name or recipe.name), urls.Allowed(options.allowed)
    with (
        closing(Updates(station, Store(options.store, options.zone), connect, wrap)) as updates,
        closing(Flow(station, options.max_bytes)) as flow,
    ):
        for name, url in options.outputs.items():
            flow.set_output(name, url)
        updates.start(recipe)
        flow.set_input(options.input, starts=options.autostart)
        app = web.make_app(
            "fogorch serve", "One model, by the Open Inference Protocol and as DECENTER's AI package."
        )
        inference.add(app, station, options.max_bytes)
        decenter.add(app, station, flow, updates, allowed, options.token, autostart=options.autostart)
        yield app
