"""UniPC (Zhao et al. 2023) of order 2, variant bh2, on clean-latent estimates.

diffusers has the same solver, but takes seconds to import and cannot drop candidates midway.
"""

import math
from collections.abc import Sequence

from ugg4d.runtime.array_types import Float
from ugg4d.runtime.arrays import Array

type State = Float[Array, "B ..."]


class UniPC:
    def __init__(self, sigmas: Sequence[float]) -> None:
        self._sigmas = sigmas
        self._step = 0
        self._estimates: list[State] = []  # the last two, newest first
        self._previous: State | None = None

    def step(self, state: State, estimate: State) -> State:
        """Return the state at the next noise level, given the clean `estimate` predicted from `state`."""
        step = self._step
        self._step += 1
        if self._sigmas[step + 1] == 0:
            return estimate
        if self._previous is not None:
            state = self._advance(self._previous, step - 1, estimate)
        self._previous, self._estimates = state, [estimate, *self._estimates[:1]]
        return self._advance(state, step, None)

    def keep_candidates(self, candidates: Sequence[int]) -> None:
        """Drop the history of all rows of the batch except `candidates`."""
        rows = list(candidates)
        self._estimates = [estimate[rows] for estimate in self._estimates]
        self._previous = None if self._previous is None else self._previous[rows]

    def _advance(self, state: State, step: int, next_estimate: State | None) -> State:
        """Compute the state after `step`: the predictor if `next_estimate` is None, otherwise the corrector."""
        sigma, next_sigma = self._sigmas[step], self._sigmas[step + 1]
        latest = self._estimates[0]
        step_size = _compute_log_snr(next_sigma) - _compute_log_snr(sigma)
        phi = math.expm1(-step_size)
        previous_weight = next_weight = 0.5
        combined = latest
        if len(self._estimates) == 2:
            ratio = (_compute_log_snr(self._sigmas[step - 1]) - _compute_log_snr(sigma)) / step_size
            if next_estimate is not None:
                first = -phi / step_size - 1
                second = -first / step_size - 0.5
                previous_weight = (first - 2 * second) / phi / (1 - ratio)
                next_weight = first / phi - previous_weight
            combined = combined + previous_weight / ratio * (self._estimates[1] - latest)
        if next_estimate is not None:
            combined = combined + next_weight * (next_estimate - latest)
        return next_sigma / sigma * state - (1 - next_sigma) * phi * combined


def _compute_log_snr(sigma: float) -> float:
    return math.log((1 - sigma) / sigma)
