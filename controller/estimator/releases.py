"""The versions of the global model, and which one is in force."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace

from controller.database import Records
from fogorch.codec.tags import tagged
from fogorch.errors import InputError, NotFoundError, ProtocolError
from fogorch.learning import models
from fogorch.learning.arrays import Arrays
from fogorch.learning.estimator import network
from fogorch.learning.messages import Model, Release
from fogorch.learning.profiles import Profile
from fogorch.learning.reports import ReleaseInfo

MAX_VERSIONS = 100
FLEET = ""
"""The name under which the fleet's profiles are kept. Each zone's are under its own."""

log = logging.getLogger(__name__)


@tagged("Standing")
@dataclass(frozen=True, slots=True)
class CurrentRelease:
    serial: int
    number: int
    pinned: bool = False


@tagged("SharedProfiles")
@dataclass(frozen=True, slots=True)
class SharedProfiles:
    profiles: tuple[Profile, ...] = ()
    round: int = 0


class Releases:
    """Lives for one transaction. Version 0, which is `first`, is always kept. So are the newest ones."""

    def __init__(self, records: Records, first: Arrays) -> None:
        self._records = records
        self._first = first
        current = records.get(CurrentRelease)
        self.current = current or CurrentRelease(0, 0)
        if not current:
            self.add(models.pack(first))

    def release(self) -> Release:
        """If the version in force is damaged, the newest earlier one that is whole takes its place."""
        number, model = self.current.number, self._model(self.current.number)
        if not model:
            earlier = (info.number for info in reversed(self._infos()) if info.number < number)
            good = next((found for found in earlier if self._model(found)), None)
            if good is None:
                self.add(models.pack(self._first))
            else:
                self.choose(good, pinned=self.current.pinned)
            log.error("version %d is damaged, and version %d takes its place", number, self.current.number)
            model = self._model(self.current.number) or models.pack(self._first)
        return Release(self.current.serial, self.current.number, model, self.current.pinned, self._profiles())

    def versions(self) -> tuple[ReleaseInfo, ...]:
        return tuple(replace(info, is_damaged=not self._model(info.number)) for info in self._infos())

    def add(self, model: Model, round_number: int = 0, loss: float = 0) -> None:
        infos = self._infos()
        self._keep(
            ReleaseInfo(infos[-1].number + 1 if infos else 0, model.checksum, round_number, loss), model
        )
        for info in infos[1 : 1 - MAX_VERSIONS]:
            self._records.delete(ReleaseInfo, str(info.number))
            self._records.delete(Model, str(info.number))

    def choose(self, number: int, *, pinned: bool) -> None:
        if not self._records.get(ReleaseInfo, str(number)):
            raise NotFoundError(f"there is no version {number}; `fogorch models` lists them")
        if not self._model(number):
            raise InputError(f"version {number} is damaged; choose another")
        self._set_current(CurrentRelease(self.current.serial + 1, number, pinned))

    def share(self, profiles: tuple[Profile, ...]) -> None:
        """Puts these in force, beside the same model."""
        self._records.put(SharedProfiles(profiles), FLEET)
        self._set_current(replace(self.current, serial=self.current.serial + 1))

    def restore(self, release: Release) -> None:
        """Takes over a node's release that is later than any in this database."""
        network.weights_in(release.model)
        self._keep(ReleaseInfo(release.number, release.model.checksum), release.model)
        self.share(release.profiles)
        self._set_current(CurrentRelease(release.serial, release.number, release.pinned))

    def _profiles(self) -> tuple[Profile, ...]:
        with suppress(ProtocolError):
            return (self._records.get(SharedProfiles, FLEET) or SharedProfiles()).profiles
        return ()

    def _keep(self, info: ReleaseInfo, model: Model) -> None:
        self._records.put(info, str(info.number))
        self._records.put(model, str(info.number))
        self._set_current(CurrentRelease(self.current.serial + 1, info.number))

    def _set_current(self, current: CurrentRelease) -> None:
        self.current = current
        self._records.put(current)

    def _infos(self) -> list[ReleaseInfo]:
        return sorted(self._records.all(ReleaseInfo).values(), key=lambda info: info.number)

    def _model(self, number: int) -> Model | None:
        with suppress(ProtocolError):
            if model := self._records.get(Model, str(number)):
                whole = models.pack(network.weights_in(model))
                if len(whole.data) != len(model.data):  # It is of 0.1.0, and is stored anew.
                    info = self._records.get(ReleaseInfo, str(number)) or ReleaseInfo(number, "")
                    self._records.put(replace(info, checksum=whole.checksum), str(number))
                    self._records.put(model := whole, str(number))
                return model
        return None
