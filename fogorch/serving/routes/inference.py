"""The Open Inference Protocol, pictures, health and metrics."""

from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Annotated, Any, TypeVar

from fastapi import FastAPI, Query, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool

from fogorch.errors import BusyError, NotFoundError
from fogorch.serving import pictures, protocol, web
from fogorch.serving.models.base import Model
from fogorch.serving.runner import ModelRunner

MAX_AT_ONCE = 64

_MODEL, _VERSION = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"

R = TypeVar("R")


def _body(media_type: str, schema: object) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}


def add(app: FastAPI, runner: ModelRunner, max_bytes: int) -> None:
    under_way = 0

    def model_for(request: Request) -> Model:
        name, version = request.path_params["name"], request.path_params.get("version")
        if name != runner.name:
            raise NotFoundError(f"there is no model {name[:80]!r} here, only {runner.name}")
        if version not in (None, (model := runner.model).version):
            raise NotFoundError(f"the version in use is {model.version}")
        return model

    async def work_on(request: Request, work: Callable[[bytes], R]) -> R:
        nonlocal under_way
        if under_way >= MAX_AT_ONCE:
            raise BusyError(f"{MAX_AT_ONCE} requests are under way already")
        under_way += 1
        try:
            return await run_in_threadpool(work, await web.read_body(request, max_bytes))
        finally:
            under_way -= 1

    async def infer_with(request: Request, choose: Callable[[protocol.Request], Model]) -> Response:
        def work(body: bytes) -> protocol.Encoded:
            asked, inputs = protocol.read_request(body, request.headers.get(protocol.JSON_LENGTH))
            answer = runner.infer(choose(asked), inputs, asked.parameters or {})
            return protocol.write_response(runner.name, asked, answer)

        body, headers = await work_on(request, work)
        return Response(body, headers=headers)

    example = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [0.5, 1]}]}
    tensors = _body("application/json", {"type": "object", "example": example})
    protocol_tag: dict[str, Any] = {"tags": ["Open Inference Protocol"]}

    @app.post(f"{_VERSION}/infer", include_in_schema=False)
    @app.post(f"{_MODEL}/infer", response_model=protocol.Response, openapi_extra=tensors, **protocol_tag)
    async def infer(name: str, request: Request) -> Response:
        """Tensors may also be binary. The cache reads the parameter `distance`."""
        model = model_for(request)
        return await infer_with(request, lambda _: model)

    @app.get(_VERSION, include_in_schema=False)
    @app.get(_MODEL, **protocol_tag)
    async def describe(name: str, request: Request) -> protocol.Metadata:
        model = model_for(request)
        return protocol.Metadata.of(runner.name, model.version, model.signature)

    @app.get(f"{_VERSION}/ready", include_in_schema=False)
    @app.get(f"{_MODEL}/ready", **protocol_tag)
    async def is_model_ready(name: str, request: Request) -> dict[str, object]:
        return {"name": name, "ready": bool(model_for(request))}

    @app.get("/v2", **protocol_tag)
    async def describe_server() -> dict[str, object]:
        version, extensions = metadata.version("fogorch"), ["binary_tensor_data"]
        return {"name": "fogorch", "version": version, "extensions": extensions, "model": runner.name}

    @app.get("/v2/health/live", **protocol_tag)
    async def is_live() -> dict[str, bool]:
        return {"live": True}

    @app.get("/v2/health/ready", **protocol_tag)
    async def is_ready() -> dict[str, object]:
        """`trouble` says why a newer version is not in use, or that the cloud is away."""
        return {"ready": True, "version": runner.model.version, "trouble": runner.trouble}

    @app.post("/predict", openapi_extra=_body("image/*", {"type": "string", "format": "binary"}))
    async def predict(
        request: Request, distance: Annotated[int | None, Query(description="For the cache.")] = None
    ) -> Response:
        """The result for a picture, with a classifier's best classes."""
        parameters = {} if distance is None else {"distance": distance}
        return await work_on(
            request, lambda body: web.json(runner.predict(partial(pictures.decode, body), parameters))
        )

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(runner.metrics), media_type=CONTENT_TYPE_LATEST)

    def splittable_for(request: Request) -> Any:
        if not hasattr(model := model_for(request), "tail"):
            raise NotFoundError("this server was started without --tails")
        return model

    @app.get(f"{_MODEL}/cuts", tags=["Split inference"])
    def list_cuts(name: str, request: Request) -> Response:
        """Where the model can be cut, and what each segment takes here."""
        return web.json(splittable_for(request).profile())

    @app.post(f"{_MODEL}/tail", tags=["Split inference"], openapi_extra=tensors)
    async def infer_tail(name: str, request: Request) -> Response:
        """As `infer`, from the parameter `cut` on. `digest` must be that of /cuts."""
        splittable = splittable_for(request)
        return await infer_with(request, lambda asked: splittable.tail(asked.parameters or {}))

    @app.post(f"{_MODEL}/link", tags=["Split inference"])
    async def time_link(name: str, request: Request) -> int:
        """Takes any body, so that the caller can time the link."""
        splittable_for(request)
        return await work_on(request, len)
