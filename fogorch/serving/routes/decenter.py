"""The routes of DECENTER's AI package. It uses GET for all of them, and POST does the same here."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from fastapi import FastAPI, Query, Response

from fogorch.errors import InputError
from fogorch.serving import urls, web
from fogorch.serving.pipeline import Pipeline
from fogorch.serving.runner import ModelRunner
from fogorch.serving.updater import ModelUpdater

_MAX_OUTPUTS = 16

F = TypeVar("F", bound=Callable[..., Any])


def add(
    app: FastAPI,
    runner: ModelRunner,
    pipeline: Pipeline,
    updater: ModelUpdater,
    allowed: urls.Allowed,
    token: str,
) -> None:
    def route(*, is_change: bool = False) -> Callable[[F], F]:
        def register(handler: F) -> F:
            guards = [web.guard(token)] if is_change else []
            for method in ("GET", "POST") if is_change else ("GET",):
                path = f"/{handler.__name__}"
                app.add_api_route(path, handler, methods=[method], tags=["DECENTER"], dependencies=guards)
            return handler

        return register

    @route()
    def get_input() -> dict[str, str]:
        return {"url": urls.shown(pipeline.input)}

    @route()
    def get_output() -> dict[str, dict[str, str]]:
        return {"url": {name: urls.shown(sink.url) for name, sink in pipeline.sinks.items()}}

    @route(is_change=True)
    def set_input(
        url: str | None = None, same: Annotated[str | None, Query(alias="input")] = None
    ) -> dict[str, str]:
        """A picture, a video or an MQTT topic. An empty one ends the input."""
        if (given := same if url is None else url) is None:
            raise InputError("give the source as `url` or as `input`")
        if given:
            allowed.check(given)
        pipeline.set_input(given)
        return get_input()

    @route(is_change=True)
    def set_output(
        url: str, name: Annotated[str, Query(max_length=64)] = "result"
    ) -> dict[str, dict[str, str]]:
        """An MQTT topic, or an address to POST to. An empty one removes that output."""
        if url:
            allowed.check(url)
        if url and len(pipeline.sinks.keys() | {name}) > _MAX_OUTPUTS:
            raise InputError(f"there can be {_MAX_OUTPUTS} outputs")
        pipeline.set_output(name, url)
        return get_output()

    @route(is_change=True)
    def set_ai_model(model_name: str, model_version: str = "", server: str = "") -> dict[str, str]:
        """From the cluster's registry, whatever `server` says. With no version, it follows promotions."""
        updater.switch(f"{model_name}:{model_version}" if model_version else model_name)
        return {"model_name": model_name, "model_version": runner.model.version}

    @route()
    def compute() -> Response:
        """The result for a picture. A stream or a topic is started, and its latest result is given."""
        return web.json(result) if (result := pipeline.compute()) else web.json({"status": "started"}, 202)
