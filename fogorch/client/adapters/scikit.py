"""A scikit-learn estimator as a participant."""

import warnings
from typing import Any

import numpy as np

from fogorch.client.federated.roles import Evaluated, Fitted, Round
from fogorch.errors import InputError
from fogorch.learning.arrays import Arrays

_BATCH = 32


class SklearnParticipant:
    """Takes a linear model or a multi-layer perceptron, with `train` and `test` as pairs of X and y.

    A classifier needs all the `classes` of the federation. One with `partial_fit` makes `epochs` passes a
    round, which the setting of that name overrides. Any other is fitted, from the given weights if it can
    start warm.
    """

    def __init__(
        self,
        estimator: Any,
        train: tuple[Any, Any],
        test: tuple[Any, Any] | None = None,
        *,
        classes: Any = None,
        epochs: int = 1,
    ) -> None:
        from sklearn.base import is_classifier

        self._estimator, self._test, self._epochs = estimator, test, epochs
        self._x, self._y = (np.asarray(part) for part in train)
        self._is_classifier = is_classifier(estimator)
        self._is_gradual = hasattr(estimator, "partial_fit")
        self._rng = np.random.default_rng(0)
        known = np.unique(self._y if classes is None else classes)
        if self._is_gradual:
            estimator.partial_fit(
                self._x[:_BATCH], self._y[:_BATCH], **({"classes": known} if self._is_classifier else {})
            )
        else:
            if "warm_start" in estimator.get_params():
                estimator.set_params(warm_start=True)
            self._fit_whole()
        if not self._arrays():
            raise InputError(f"a {type(estimator).__name__} has no coefficients to average")
        if self._is_classifier and len(estimator.classes_) != len(known):
            raise InputError(
                f"a {type(estimator).__name__} needs samples of every class; use one with `partial_fit`"
            )

    def weights(self) -> Arrays:
        return {name: np.array(array) for name, array in self._arrays().items()}

    def fit(self, weights: Arrays, current: Round, /) -> Fitted:
        self._load(weights)
        if current.mu and not self._is_gradual:
            raise InputError("FedProx takes an estimator with `partial_fit`")
        for _ in range(current.settings.get("epochs", self._epochs) if self._is_gradual else 0):
            order = self._rng.permutation(len(self._x))
            for batch in np.array_split(order, max(1, len(order) // _BATCH) if current.mu else 1):
                self._estimator.partial_fit(self._x[batch], self._y[batch])
                if current.mu:
                    self._pull_towards(weights, current.mu, len(batch))
        if not self._is_gradual:
            self._fit_whole()
        return self.weights(), len(self._x)

    def evaluate(self, weights: Arrays, current: Round, /) -> Evaluated:
        from sklearn.metrics import log_loss

        if not self._test:
            return None
        self._load(weights)
        estimator, (x, y) = self._estimator, (np.asarray(part) for part in self._test)
        if not self._is_classifier:
            loss = float(np.mean((estimator.predict(x) - y) ** 2))
            return loss, {"rmse": loss**0.5}
        accuracy = float(np.mean(estimator.predict(x) == y))
        if not hasattr(estimator, "predict_proba"):
            return 1 - accuracy, {"accuracy": accuracy}
        return log_loss(y, estimator.predict_proba(x), labels=estimator.classes_), {"accuracy": accuracy}

    def _arrays(self) -> Arrays:
        estimator = self._estimator
        found = {n: getattr(estimator, f"{n}_") for n in ("coef", "intercept") if hasattr(estimator, f"{n}_")}
        for name in ("coefs", "intercepts"):
            layers = getattr(estimator, f"{name}_", ())
            found |= {f"{name}.{layer}": array for layer, array in enumerate(layers)}
        return found

    def _load(self, weights: Arrays) -> None:
        own = self._arrays()
        if {n: np.shape(a) for n, a in own.items()} != {n: a.shape for n, a in weights.items()}:
            raise InputError(
                "the federation's model has other arrays than this estimator: do features and classes agree?"
            )
        for name, array in own.items():
            if isinstance(array, np.ndarray):
                array[...] = weights[name]
            else:
                setattr(self._estimator, f"{name}_", float(weights[name]))

    def _pull_towards(self, given: Arrays, mu: float, samples: int) -> None:
        """The proximal term as a step of its own.

        A perceptron takes one step a batch, and others one a sample.
        """
        is_perceptron = hasattr(self._estimator, "learning_rate_init")
        rate = (
            self._estimator.learning_rate_init if is_perceptron else samples * (self._estimator.eta0 or 0.01)
        )
        pull = rate * mu
        self._load({name: (own + pull * given[name]) / (1 + pull) for name, own in self.weights().items()})

    def _fit_whole(self) -> None:
        from sklearn.exceptions import ConvergenceWarning

        # A round is meant to be short.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            self._estimator.fit(self._x, self._y)
