"""All of a controller's services, wired together. The daemon and the simulator hand it their own clock."""

from collections.abc import Callable
from dataclasses import replace

from controller.context import Office, Offload
from controller.database import Database, Records
from controller.estimator.rounds import Policy
from controller.estimator.service import EstimatorService
from controller.federations.service import FederationService
from controller.federations.training_service import Hall
from controller.registry.service import RegistryService
from controller.registry.shelves import SPACE_BYTES
from fogorch.learning import calls
from fogorch.learning.arrays import Arrays
from fogorch.records.revocations import Revocation
from fogorch.rpc.messages import News, Nothing
from fogorch.security.identity import Credentials, Identity


class Controller:
    """`first` is the estimator's version 0. `space_bytes` is what each user's models may take."""

    def __init__(
        self,
        credentials: Credentials,
        database: Database,
        first: Arrays,
        policy: Policy,
        *,
        wall: Callable[[], float],
        store: Offload,
        compute: Offload,
        space_bytes: int = SPACE_BYTES,
    ) -> None:
        office = self._office = Office(credentials, database, wall, store, compute)
        self.router = office.router
        self._hall = Hall(office, space_bytes)
        EstimatorService(office, first, policy)
        RegistryService(office, space_bytes)
        FederationService(office, self._hall.notice)
        office.answer(calls.WARN, self._warn)

    def close(self) -> None:
        self._hall.close()

    def _warn(self, records: Records, caller: Identity, news: News) -> Nothing:
        trust = self._office.trust
        for entry in (trust.verify(Revocation, signed) for signed in news.records):
            entry.record.check_author(entry.author, trust)
            records.put(replace(entry.record, kept=()), entry.record.holder)
            self._office.revoked.add(entry.record.holder)
        return Nothing()
