"""`fogorch serve`, wired together."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fastapi import FastAPI

from fogorch.client import Client
from fogorch.serving import urls, web
from fogorch.serving.cache.model import Policy
from fogorch.serving.loader import ModelLoader
from fogorch.serving.pipeline import Pipeline
from fogorch.serving.routes import decenter, inference
from fogorch.serving.runner import ModelRunner
from fogorch.serving.store import ModelStore
from fogorch.serving.updater import ModelUpdater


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
def serving(loader: ModelLoader, options: Options, connect: Callable[[], Client]) -> Iterator[FastAPI]:
    runner, allowed = ModelRunner(options.name or loader.name, options.cache), urls.Allowed(options.allowed)
    with (
        closing(ModelUpdater(runner, ModelStore(options.store, options.zone), connect)) as updater,
        closing(Pipeline(runner, options.max_bytes, autostart=options.autostart)) as pipeline,
    ):
        for name, url in options.outputs.items():
            pipeline.set_output(name, url)
        updater.start(loader)
        pipeline.set_input(options.input)
        app = web.make_app(
            "fogorch serve", "One model, by the Open Inference Protocol and as DECENTER's AI package."
        )
        inference.add(app, runner, options.max_bytes)
        decenter.add(app, runner, pipeline, updater, allowed, options.token)
        yield app
