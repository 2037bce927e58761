"""Keeps the served model up to date with the registry, or with the remote server that runs it."""

import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fogorch.client import Client, ModelVersion
from fogorch.errors import FogorchError, InputError
from fogorch.serving.loader import ModelLoader, sample_for
from fogorch.serving.models.base import Model, ModelError, Tensors
from fogorch.serving.models.remote import InferenceClient, RemoteModel
from fogorch.serving.runner import ModelRunner
from fogorch.serving.store import ModelStore, Stored

RETRY_S = 2.0


class ModelUpdater:
    def __init__(self, runner: ModelRunner, store: ModelStore, connect: Callable[[], Client]) -> None:
        self._runner = runner
        self._store = store
        self._connect = connect
        self._loader: ModelLoader
        self._first_name = self._cluster = ""
        self._ended = threading.Event()
        self._turn = threading.RLock()
        self._tried = ""
        """The SHA-512 of the last version that was used or refused."""
        self._has_heard = False
        """The registry's first answer may take other inputs than the stored version, as after a new start."""

    def start(self, loader: ModelLoader) -> None:
        """What is wrong with a file or a class is raised. What comes from elsewhere is waited for."""
        self._loader, self._first_name, _ = loader, loader.name, loader.content
        if loader.is_remote:
            return self._retry_in_background(self._mirror)
        if not loader.reference:
            return self._runner.use(loader.build())
        with self._connect() as client:
            self._cluster = client.cluster
        if stored := self._store.recall(self._cluster, loader.reference):
            self._offer(loader, stored)
        return self._retry_in_background(self._follow)

    def switch(self, reference: str) -> None:
        """Serves another model of the registry. It may take other inputs, since someone asked for it."""
        old = self._loader
        if old.is_code and not old.weights:
            raise InputError("this server runs a Python class with no --weights, so it has no model to set")
        loader = replace(old, weights=reference) if old.weights else replace(old, source=reference)
        if loader.reference != reference:
            raise InputError(f"{reference[:80]!r} is no name of a model in the registry")
        name, _, which = reference.partition(":")
        with self._connect() as client:
            self._cluster = client.cluster
            stored = self._store.fetch(client.registry, name, client.registry.show(name).version(which))
        with self._turn:
            self._adopt(loader, stored, None)
            self.close()
            self._loader, self._ended = loader, threading.Event()
            self._retry_in_background(self._follow)

    def close(self) -> None:
        self._ended.set()

    def _retry_in_background(self, work: Callable[[ModelLoader, threading.Event], None]) -> None:
        def retry(loader: ModelLoader, ended: threading.Event) -> None:
            while not ended.is_set():
                try:
                    work(loader, ended)
                    return
                except Exception as error:  # noqa: BLE001 - Updates go on, whatever one has raised.
                    self._runner.report_outage(str(error))
                    ended.wait(RETRY_S)

        threading.Thread(target=retry, args=(self._loader, self._ended), daemon=True).start()

    def _mirror(self, loader: ModelLoader, ended: threading.Event) -> None:
        cloud, known = InferenceClient(loader.source), None
        while not ended.is_set():
            try:
                model = loader.with_details(RemoteModel(cloud))
                if known != (model.version, model.signature):
                    self._runner.use(model)
                    known = (model.version, model.signature)
                self._runner.report_outage("")
            except FogorchError as error:
                self._runner.report_outage(str(error))
            ended.wait(RETRY_S)

    def _follow(self, loader: ModelLoader, ended: threading.Event) -> None:
        name, _, which = loader.reference.partition(":")
        with self._connect() as client:
            registry = client.registry

            def consider(version: ModelVersion) -> None:
                if version.sha512 != self._tried:
                    stored = self._store.fetch(registry, name, version)
                    with self._turn:
                        if not ended.is_set():
                            self._offer(loader, stored)
                self._has_heard = True
                self._runner.report_outage("")

            if which:
                return consider(registry.show(name).version(which))
            for version in registry.subscribe(name, until=ended.is_set):
                consider(version)
        return None

    def _offer(self, loader: ModelLoader, stored: Stored) -> None:
        try:
            self._adopt(loader, stored, self._runner.model if self._runner.is_ready else None)
        except (InputError, ModelError) as error:
            self._tried = stored.payload.sha512
            self._runner.refuse(f"version {stored.number} of {loader.name} is not used: {error}")
            self._store.discard(stored)

    def _adopt(self, loader: ModelLoader, stored: Stored, old: Model | None) -> None:
        # Versions of two models must differ too, since a cache elsewhere is emptied by them.
        prefix = "" if loader.name == self._first_name else f"{loader.name}:"
        new = loader.build(stored.payload.data, f"{prefix}{stored.number}")
        if old:
            if self._has_heard:
                new.signature.check_can_replace(old.signature)
            _check_runs(new, old, sample_for((old if self._has_heard else new).signature))
        self._runner.use(new)
        self._tried = stored.payload.sha512
        self._store.remember(self._cluster, loader.reference, stored)


def _check_runs(new: Model, old: Model, sample: Tensors) -> None:
    """Running the new model also warms it up. A failure counts only if the old one takes the sample."""

    def check(model: Model) -> None:
        outputs = model.infer(sample, {}).outputs.values()
        if not all(np.isfinite(array).all() for array in outputs if array.dtype.kind == "f"):
            raise InputError("it gives numbers that are not finite")

    try:
        check(new)
    except (InputError, ModelError):
        try:
            check(old)
        except (InputError, ModelError):
            return
        raise
