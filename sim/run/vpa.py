"""The central scheduler, with each request kept up to date as Kubernetes' Vertical Pod Autoscaler would."""

import math

import numpy as np

from fogorch.learning.arrays import Floats
from fogorch.learning.estimator.charts import Chart
from fogorch.learning.estimator.summaries import DAY, HOUR, SAMPLE_S
from sim.replay.estimates import like_vpa
from sim.run.baselines import Baseline, ModelSlot
from sim.run.outcome import Outcome

_LEAST = np.array([0.025, 250 * 2**20])
_WORTHWHILE = 1.1


class VpaBaseline(Baseline):
    """A request is resized in place. If its node has no room for that, the pod is evicted and placed anew.

    A request is lowered only once it is above the target times 1 + 1/days, which is the VPA's upper bound.
    """

    def run(self) -> Outcome:
        self._targets: dict[ModelSlot, tuple[int, Floats]] = {}
        for sample in range(HOUR, math.floor(self._plan.scenario.duration_s / SAMPLE_S), HOUR):
            self._at(sample * SAMPLE_S, self._resize_all, sample)
        return super().run()

    def _resize_all(self, sample: int) -> None:
        running = [(s, node) for node, slots in self._hosted.items() for s in slots if s.node == node]
        for slot, node in running:
            if slot not in self._targets:
                self._targets[slot] = (sample - HOUR, _targets_of(slot, sample - HOUR))
            first, targets = self._targets[slot]
            target, request = targets[sample - first], slot.need[:2]
            is_off = (request > target * (1 + DAY / (sample - first))) | (target > _WORTHWHILE * request)
            if is_off.any() and self._is_ready[node] and len(slot.copies) == 1:
                self._resize(
                    slot,
                    node,
                    np.concatenate([np.minimum(target, self._capacity[:2].max(axis=1)), slot.need[2:]]),
                )
        self._place(list(self._pending))

    def _resize(self, slot: ModelSlot, node: int, need: Floats) -> None:
        if (need - slot.need <= self._free[:, node] + self._slack[:, node]).all():
            self._free[:, node] -= need - slot.need
        else:
            self._release(slot, node)
            slot.node, self._pending[slot] = None, None
        slot.need = need


def _targets_of(slot: ModelSlot, first: int) -> Floats:
    """For each sample from `first` on, from those before it."""
    each = (like_vpa(slot.deployment.use[s.name][first:], Chart.of(s).asked[:2]) for s in slot.group.services)
    return np.asarray(np.maximum(_LEAST, sum(each)))
