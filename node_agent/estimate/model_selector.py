"""The models that this node has, and which of them serves it best."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace

from fogorch.errors import ProtocolError, StoreError
from fogorch.learning import models
from fogorch.learning.arrays import Arrays
from fogorch.learning.estimator import network
from fogorch.learning.estimator.network import Examples
from fogorch.learning.messages import MAX_LOSS, Model, Release, ZoneRound
from fogorch.security.signing import Verified
from node_agent.estimate.estimator import Estimator
from node_agent.store.tables import Table
from node_agent.store.write_buffer import WriteBuffer

STARTING, GLOBAL, ZONE = "starting", "global", "zone"
ZONE_MODELS = (Table("zone-model", Model), Table("earlier-zone-model", Model))

log = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class ModelSelector:
    """Any node of the zone can hand it a zone model, so one is used only if held-back samples favour it."""

    _buffer: WriteBuffer
    _estimator: Estimator

    def __post_init__(self) -> None:
        self.weights = {STARTING: self._estimator.starting.weights}
        self.losses: dict[str, float] = {}
        self.uses = STARTING
        self.release: Verified[Release] | None = None
        self.last_round: ZoneRound | None = None
        self._held_back: Examples | None = None
        for table in reversed(ZONE_MODELS):
            try:
                for model in self._buffer.load(table).values():
                    self.weights[ZONE] = network.weights_in(model)
            except (StoreError, ProtocolError):
                log.warning("the stored %s is damaged; the last good model takes its place", table.name)

    @property
    def base(self) -> Arrays:
        """For a round without a controller. A node with no samples to go by follows its zone's verdict."""
        return self.weights[self.uses if self.losses or ZONE not in self.weights else ZONE]

    def loss_of(self, weights: Arrays) -> float | None:
        return min(MAX_LOSS, network.loss(weights, self._held_back)) if self._held_back else None

    def hold_back(self, examples: Examples) -> None:
        if len(examples.targets):
            self._held_back = examples
            self._choose()

    def conclude(self, ended: ZoneRound) -> None:
        if ended.model:
            weights, (latest, earlier) = network.weights_in(ended.model), ZONE_MODELS
            self._buffer.put(latest, "", ended.model, lazy=True)
            if ZONE in self.weights:
                self._buffer.put(earlier, "", models.pack(self.weights[ZONE]), lazy=True)
            self.weights[ZONE] = weights
            self._choose()
        self.last_round = replace(ended, model=None)

    def on_release(self, old: Verified[Release] | None, new: Verified[Release]) -> None:
        self.release = new
        if old and replace(old.record, serial=0, profiles=()) == replace(new.record, serial=0, profiles=()):
            return
        if old and new.record.number < old.record.number:
            # What the zone has learned rests on a version that has been rolled back.
            self.weights.pop(ZONE, None)
            for table in ZONE_MODELS:
                self._buffer.put(table, "", None)
        with suppress(ProtocolError):  # It is of a later release of fogorch.
            self.weights[GLOBAL] = network.weights_in(new.record.model)
        self._choose()

    def _choose(self) -> None:
        losses = {
            name: self.loss_of(self.weights[name])
            for name in (GLOBAL, ZONE, STARTING)
            if name in self.weights
        }
        self.losses = {name: loss for name, loss in losses.items() if loss is not None}
        if self.losses and not (self.release and self.release.record.pinned):
            self.uses = min(self.losses, key=self.losses.__getitem__)
        else:
            self.uses = GLOBAL if GLOBAL in self.weights else STARTING
        self._estimator.use(self.weights[self.uses])
