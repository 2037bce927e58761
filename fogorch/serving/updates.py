"""Keeps a station's model up to date: with the registry, or with the server that really runs it."""

import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fogorch.client import Client, ModelVersion
from fogorch.errors import FogorchError, InputError
from fogorch.serving.models.base import Model, ModelError, Tensors
from fogorch.serving.models.remote import Cloud, RemoteModel
from fogorch.serving.recipe import Recipe, sample_for
from fogorch.serving.station import Station
from fogorch.serving.store import Store, Stored

RETRY_S = 2.0


class Updates:
    """`wrap` is given each model before it is used."""

    def __init__(
        self, station: Station, store: Store, connect: Callable[[], Client], wrap: Callable[[Model], Model]
    ) -> None:
        self._station = station
        self._store = store
        self._connect = connect
        self._wrap = wrap
        self._recipe: Recipe
        self._first_name = self._cluster = ""
        self._ended = threading.Event()
        self._turn = threading.RLock()
        self._tried = ""
        """The SHA-512 of the last version that was used or refused."""
        self._has_heard = False
        """The registry's first answer may take other inputs than the stored version, as after a new start."""

    def start(self, recipe: Recipe) -> None:
        """What is wrong with a file or a class is raised. What comes from elsewhere is waited for."""
        self._recipe, self._first_name, _ = recipe, recipe.name, recipe.content
        if recipe.is_remote:
            return self._keep(self._mirror)
        if not recipe.reference:
            return self._station.use(self._wrap(recipe.build()))
        with self._connect() as client:
            self._cluster = client.cluster
        if stored := self._store.recall(self._cluster, recipe.reference):
            self._offer(recipe, stored)
        return self._keep(self._follow)

    def switch(self, reference: str) -> None:
        """To another model of the registry. It may take other inputs, since someone has asked for it."""
        old = self._recipe
        if old.is_code and not old.weights:
            raise InputError("this server runs a Python class with no --weights, so it has no model to set")
        recipe = replace(old, weights=reference) if old.weights else replace(old, source=reference)
        if recipe.reference != reference:
            raise InputError(f"{reference[:80]!r} is no name of a model in the registry")
        name, _, which = reference.partition(":")
        with self._connect() as client:
            self._cluster = client.cluster
            stored = self._store.fetch(client.registry, name, client.registry.show(name).version(which))
        with self._turn:
            self._adopt(recipe, stored, None)
            self.close()
            self._recipe, self._ended = recipe, threading.Event()
            self._keep(self._follow)

    def close(self) -> None:
        self._ended.set()

    def _keep(self, work: Callable[[Recipe, threading.Event], None]) -> None:
        def again_and_again(recipe: Recipe, ended: threading.Event) -> None:
            while not ended.is_set():
                try:
                    work(recipe, ended)
                    return
                except Exception as error:  # noqa: BLE001 - Updates go on, whatever one has raised.
                    self._station.complain(str(error))
                    ended.wait(RETRY_S)

        threading.Thread(target=again_and_again, args=(self._recipe, self._ended), daemon=True).start()

    def _mirror(self, recipe: Recipe, ended: threading.Event) -> None:
        cloud, known = Cloud(recipe.source), None
        while not ended.is_set():
            try:
                model = recipe.detailed(RemoteModel(cloud))
                if known != (model.version, model.signature):
                    self._station.use(self._wrap(model))
                    known = (model.version, model.signature)
                self._station.complain("")
            except FogorchError as error:
                self._station.complain(str(error))
            ended.wait(RETRY_S)

    def _follow(self, recipe: Recipe, ended: threading.Event) -> None:
        name, _, which = recipe.reference.partition(":")
        with self._connect() as client:
            registry = client.registry

            def consider(version: ModelVersion) -> None:
                if version.sha512 != self._tried:
                    stored = self._store.fetch(registry, name, version)
                    with self._turn:
                        if not ended.is_set():
                            self._offer(recipe, stored)
                self._has_heard = True
                self._station.complain("")

            if which:
                return consider(registry.show(name).version(which))
            for version in registry.subscribe(name, until=ended.is_set):
                consider(version)
        return None

    def _offer(self, recipe: Recipe, stored: Stored) -> None:
        try:
            self._adopt(recipe, stored, self._station.model if self._station.is_ready else None)
        except (InputError, ModelError) as error:
            self._tried = stored.payload.sha512
            self._station.refuse(f"version {stored.number} of {recipe.name} is not used: {error}")
            self._store.discard(stored)

    def _adopt(self, recipe: Recipe, stored: Stored, old: Model | None) -> None:
        # Versions of two models must differ too, since a cache elsewhere is emptied by them.
        prefix = f"{recipe.name}:" * (recipe.name != self._first_name)
        new = recipe.build(stored.payload.data, f"{prefix}{stored.number}")
        if old:
            if self._has_heard:
                new.signature.check_succeeds(old.signature)
            _check_runs(new, old, sample_for((old if self._has_heard else new).signature))
        self._station.use(self._wrap(new))
        self._tried = stored.payload.sha512
        self._store.remember(self._cluster, recipe.reference, stored)


def _check_runs(new: Model, old: Model, sample: Tensors) -> None:
    """That also warms it up. A made-up input counts only if the old model can take it."""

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
