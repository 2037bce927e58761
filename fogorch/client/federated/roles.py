"""What users write to take part in a federation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from fogorch.errors import InputError
from fogorch.learning.arrays import Arrays
from fogorch.learning.federated.federations import Method

Figures = Mapping[str, Any]
Fitted = tuple[Arrays, int] | tuple[Arrays, int, Figures]
Evaluated = float | tuple[float, Figures] | None


def _no_server(batch: Arrays) -> Arrays:
    raise InputError("only `fit` can consult a server, and only in split learning")


@dataclass(frozen=True, slots=True)
class Round:
    """`settings` are the federation's own. `mu` is 0 except in FedProx.

    FedProx adds `mu * (weights - weights as given)` to each gradient. In split learning, `consult` sends one
    batch of arrays to the owner's `serve`, and returns what that returns.
    """

    number: int = 1
    settings: Mapping[str, Any] = field(default_factory=dict)
    method: Method = Method.FEDAVG
    mu: float = 0
    consult: Callable[[Arrays], Arrays] = _no_server


class Participant(Protocol):
    """It may also have `weights()`, which gives a first model to a federation that has none."""

    def fit(self, weights: Arrays, round: Round, /) -> Fitted:  # noqa: A002
        """Returns the new weights, the number of samples behind them and, if it likes, metadata."""

    def evaluate(self, weights: Arrays, round: Round, /) -> Evaluated:  # noqa: A002
        """Returns the loss on data that `fit` does not see and, if it likes, metrics. None is no opinion."""
