"""A researcher's own scorer, estimator or aggregator, from one Python file. See `docs/guides/plugins.md`."""

import logging
import runpy
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fogorch.errors import InputError
from fogorch.learning import aggregation
from fogorch.learning.aggregation import Contribution, Merged
from fogorch.learning.arrays import Arrays, Floats
from fogorch.learning.estimator.charts import amounts_of
from fogorch.learning.estimator.forecasts import Forecast, exactly
from fogorch.learning.messages import MAX_COUNT
from fogorch.records.node_view import NodeView
from fogorch.spec.resources import AXES
from fogorch.spec.stack import Group, Service

HOOKS = ("score", "estimate", "aggregate")
_LARGEST = 1e18

R = TypeVar("R")
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Plugin:
    """Where a hook is missing, or fails, the built-in rule applies. `on_failure` hears of each once."""

    file: str = ""
    hooks: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    on_failure: Callable[[str], None] = log.error
    _failed: set[str] = field(default_factory=set)

    def score(self, view: NodeView, group: Group) -> dict[str, float] | None:
        def terms(hook: Callable[..., Any]) -> dict[str, float]:
            found = hook(view, group)
            named = found if isinstance(found, Mapping) else {"plugin": found}
            return {str(name): round(_number(value), 6) for name, value in named.items()}

        return self._try("score", terms)

    def estimate(self, service: Service, history: Floats, usual: Forecast) -> Forecast:
        def forecast(hook: Callable[..., Any]) -> Forecast:
            by_axis = dict(zip(AXES, history.T.copy(), strict=True))
            found = hook(service, by_axis, dict(zip(AXES, usual.reserved.tolist(), strict=True)))
            if unknown := found.keys() - set(AXES):
                raise ValueError(f"there is no axis {min(unknown)!r}")
            is_given = np.array([axis in found for axis in AXES])
            amounts = np.array([_number(found.get(axis, 0)) for axis in AXES])
            given = exactly(np.maximum(amounts, amounts_of(service.reservations)))
            return Forecast(
                np.where(is_given, given.reserved, usual.reserved),
                np.where(is_given, given.firm, usual.firm),
                np.where(is_given[:, None], given.quantiles, usual.quantiles),
                np.where(is_given[:, None, None], given.hours, usual.hours),
            )

        return self._try("estimate", forecast) or usual

    def merge(self, base: Arrays, contributions: Mapping[str, Contribution]) -> Merged:
        def merged(hook: Callable[..., Any]) -> Merged:
            found = hook(
                {name: array.copy() for name, array in base.items()}, dict(sorted(contributions.items()))
            )
            weights = {name: np.asarray(found[name], array.dtype) for name, array in base.items()}
            for name, array in weights.items():
                if array.shape != base[name].shape or not np.isfinite(array).all():
                    raise ValueError(
                        f"the array {name!r} must be finite, and keep its shape {base[name].shape}"
                    )
            samples = min(MAX_COUNT, sum(each.samples for each in contributions.values()))
            return Merged(weights, samples, {}, {})

        return self._try("aggregate", merged) or aggregation.merge(base, contributions)

    def _try(self, name: str, use: Callable[[Callable[..., Any]], R]) -> R | None:
        if name not in self.hooks:
            return None
        try:
            return use(self.hooks[name])
        except Exception as error:  # noqa: BLE001
            if name not in self._failed:
                self._failed.add(name)
                self.on_failure(_describe(self.file, f"{name} failed", error))
            return None


def load_plugin(path: Path | None, on_failure: Callable[[str], None] = log.error) -> Plugin:
    if not path:
        return Plugin()
    if not path.is_file():
        raise InputError(f"there is no plug-in file {path}")
    try:
        names = runpy.run_path(str(path), run_name="fogorch_plugin")
    except Exception as error:  # noqa: BLE001
        raise InputError(_describe(str(path), "cannot load the plug-in", error)) from None
    hooks = {name: names[name] for name in HOOKS if callable(names.get(name))}
    if not hooks:
        raise InputError(f"{path} defines none of the functions {', '.join(HOOKS)}")
    return Plugin(str(path), hooks, on_failure)


def _number(value: Any) -> float:
    if not abs(number := float(value)) < _LARGEST:
        raise ValueError(f"{number} is not a finite amount")
    return number


def _describe(file: str, what: str, error: Exception) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{file}{f':{lines[-1]}' if lines else ''}: {what}: {type(error).__name__}: {error}"
