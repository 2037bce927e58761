"""What every node does in a round: it trains when a leader asks, and judges the result."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from random import Random

from fogorch.learning import calls, models
from fogorch.learning.arrays import Arrays
from fogorch.learning.drift import Drift
from fogorch.learning.estimator import network, training
from fogorch.learning.messages import EvaluateRequest, TrainRequest, Update, Verdict, Verdicts, ZoneRound
from fogorch.rpc.messages import Nothing
from node_agent.clock import Clock, sleep
from node_agent.estimate import model_transfer
from node_agent.estimate.estimator import Estimator
from node_agent.estimate.load_detector import LoadDetector
from node_agent.estimate.model_selector import GLOBAL, ZONE, ModelSelector
from node_agent.routines import Routines
from node_agent.settings import Timing
from node_agent.store.event_log import EventLog
from node_agent.store.keyring import Keyring
from node_agent.transport.peers import Peers
from node_agent.worker import WorkerError


@dataclass(eq=False, repr=False)
class FederatedLearner:
    """Samples stay here. What leaves is weights, a count of samples, and two losses for each evaluation."""

    _keyring: Keyring
    _timing: Timing
    _clock: Clock
    _rng: Random
    _routines: Routines
    _events: EventLog
    _peers: Peers
    _estimator: Estimator
    _load_detector: LoadDetector
    _selector: ModelSelector

    def __post_init__(self) -> None:
        self.concluded_at = self._clock.now()
        self._drift = Drift()
        self._base: Arrays | None = None
        self._update: Update | None = None
        self._training: asyncio.Task[None] | None = None

    @property
    def samples(self) -> int:
        return sum(training.count_known(history.series) for history in self._estimator.histories())

    async def on_train(self, caller: str, request: TrainRequest) -> Nothing:
        self._base = network.weights_in(request.base)
        if self._training:
            self._training.cancel()
        self._training = self._routines.spawn(self._take_part(caller, request, self._base))
        return Nothing()

    async def _take_part(self, leader: str, request: TrainRequest, base: Arrays) -> None:
        """A leader that takes over gets the update that was made for the last one."""
        with suppress(TimeoutError):
            async with asyncio.timeout(min(request.remaining_s, model_transfer.LONGEST_PHASE_S)):
                made_for = self._update and (self._update.round, self._update.base)
                if not self._update or made_for != (request.round, request.base.checksum):
                    self._update = await self._train(request, base)
                while not await model_transfer.send_model(
                    self._peers, [leader], calls.SEND_UPDATE, self._update
                ):
                    await sleep(self._timing.refill_interval_s)

    async def _train(self, request: TrainRequest, base: Arrays) -> Update:
        nothing = Update(request.round, request.base.checksum)
        if not self._load_detector.is_willing or not (histories := self._estimator.histories()):
            return nothing
        lean, seed = self._drift.lean_for(request.round, base), self._rng.getrandbits(32)
        work = training.training_input(base, lean, self._estimator.starting, histories, seed)
        try:
            weights, held_back = await self._load_detector.train(work)
        except WorkerError as error:
            self._events.record("training-failed", str(error))
            return nothing
        self._drift.note(request.round, base, weights)
        self._selector.hold_back(held_back)
        return Update(request.round, request.base.checksum, self.samples, models.pack(weights))

    async def on_evaluate(self, caller: str, request: EvaluateRequest) -> Verdicts:
        selector = self._selector
        old = selector.weights.get(GLOBAL) if request.is_global else selector.weights.get(ZONE, self._base)
        before = selector.loss_of(old) if old else None
        after = selector.loss_of(network.weights_in(request.model))
        if before is None or after is None:
            return Verdicts(request.round)
        verdict = Verdict(request.round, request.model.checksum, before, after)
        return Verdicts(request.round, (self._keyring.sign(verdict),))

    async def on_end_round(self, caller: str, ended: ZoneRound) -> Nothing:
        self._selector.conclude(ended)
        self.concluded_at = self._clock.now()
        return Nothing()
