"""The shifted noise schedule."""

from dataclasses import dataclass

import numpy as np

from ugg4d.model.config import SamplerSettings
from ugg4d.runtime.arrays import Array

_RELEASE_STEP_COUNT = 40


def shift_noise_level(level: Array, shift: float) -> Array:
    return shift * level / (1 + (shift - 1) * level)


@dataclass(frozen=True)
class Schedule:
    sigmas: tuple[float, ...]
    """The solver's noise level before each step, and a final 0."""
    timesteps: tuple[int, ...]
    """The network's timestep input at each step, from 0 to 1000."""
    context_timestep: int
    """The timestep input for observed slots."""

    @staticmethod
    def from_settings(settings: SamplerSettings) -> "Schedule":
        sigmas = _compute_sigmas(settings.steps, settings.shift)
        context = 0
        if settings.context_label == "authors":
            # The authors use the last timestep, which with few steps would label clean context as pure noise.
            context = int(1000 * _compute_sigmas(max(settings.steps, _RELEASE_STEP_COUNT), settings.shift)[-1])
        timesteps = (1000 * sigmas).astype(int)
        return Schedule((*sigmas.astype(np.float32).tolist(), 0.0), tuple(timesteps.tolist()), context)


def _compute_sigmas(steps: int, shift: float) -> np.ndarray:
    # max_sigma is shifted twice, first in float32. Both are needed to reproduce the release's timesteps.
    max_sigma = shift_noise_level(np.array([0.999], np.float32), shift).item()
    return np.minimum(shift_noise_level(np.linspace(max_sigma, 0, steps + 1)[:-1], shift), 1 - 1e-6)
