"""A Flower client as a participant."""

import re
from typing import Any

from fogorch.client.federated.roles import Evaluated, Fitted, Round
from fogorch.learning.arrays import Arrays


class FlowerParticipant:
    """Takes an unchanged `NumPyClient`. Its config has the settings, `server_round` and `proximal_mu`."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def weights(self) -> Arrays:
        return _named(self._client.get_parameters({}))

    def fit(self, weights: Arrays, current: Round, /) -> Fitted:
        arrays, samples, metrics = self._client.fit(_listed(weights), _config(current))
        return dict(zip(_in_order(weights), arrays, strict=False)), samples, _without_bytes(metrics)

    def evaluate(self, weights: Arrays, current: Round, /) -> Evaluated:
        loss, samples, metrics = self._client.evaluate(_listed(weights), _config(current))
        return (loss, _without_bytes(metrics)) if samples else None


def _named(arrays: list[Any]) -> Arrays:
    """The names sort as the list does."""
    return {f"{index:05}": array for index, array in enumerate(arrays)}


def _listed(weights: Arrays) -> list[Any]:
    return [weights[name] for name in _in_order(weights)]


def _in_order(weights: Arrays) -> list[str]:
    """`arr_2` comes before `arr_10`."""
    return sorted(weights, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def _config(current: Round) -> dict[str, Any]:
    return {"server_round": current.number, "proximal_mu": current.mu, **current.settings}


def _without_bytes(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: value.hex() if isinstance(value, bytes) else value for name, value in metrics.items()}
