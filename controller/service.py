"""All of a controller's services, wired together. The daemon and the simulator bring their own context."""

from dataclasses import replace

from controller.context import Context
from controller.database import Records
from controller.estimator.rounds import Policy
from controller.estimator.service import EstimatorService
from controller.federations.service import FederationService
from controller.federations.training_service import TrainingService
from controller.registry.service import RegistryService
from controller.registry.store import SPACE_BYTES
from fogorch.learning import calls
from fogorch.learning.arrays import Arrays
from fogorch.records.revocations import Revocation
from fogorch.rpc.messages import News, Nothing
from fogorch.security.identity import Identity


class Controller:
    """`first` is the estimator's version 0. `space_bytes` is what each user's models may take."""

    def __init__(
        self, context: Context, first: Arrays, policy: Policy, space_bytes: int = SPACE_BYTES
    ) -> None:
        self._context = context
        self._training = TrainingService(context, space_bytes)
        EstimatorService(context, first, policy)
        RegistryService(context, space_bytes)
        FederationService(context, self._training.on_change)
        context.answer(calls.SEND_REVOCATIONS, self._send_revocations)

    def close(self) -> None:
        self._training.close()

    def _send_revocations(self, records: Records, caller: Identity, news: News) -> Nothing:
        trust = self._context.trust
        for entry in (trust.verify(Revocation, signed) for signed in news.records):
            entry.record.check_author(entry.author, trust)
            records.put(replace(entry.record, kept=(), hashes=()), entry.record.holder)
            self._context.revoked.add(entry.record.holder)
        return Nothing()
