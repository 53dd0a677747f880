"""Periodic joint and foot trajectories."""

import numpy as np

from ugg4d.data.procedural.rng import Rng
from ugg4d.runtime.array_types import Series


def compute_foot_trajectory(phase: Series, stride: float, duty_factor: float) -> tuple[Series, Series]:
    """Return a foot's lift, from 0 to 1, and its forward offset from the hip in the units of `stride`.

    `phase` counts gait cycles from touchdown. For the first `duty_factor` of each cycle, the foot is stationary
    relative to the ground if the body advances by `stride` per cycle.
    """
    phase = phase % 1
    swing = np.clip((phase - duty_factor) / (1 - duty_factor), 0, 1)
    progress = swing * swing * (3 - 2 * swing)
    return np.sin(np.pi * swing**0.7), stride * (duty_factor / 2 - phase + progress)


def sample_oscillation(rng: Rng, times: Series, amplitude: float, frequency: float = 0.5) -> Series:
    """Return a sinusoid with a random phase, at about `frequency` hertz."""
    return amplitude * np.sin(2 * np.pi * frequency * rng.log_uniform(0.65, 1.5) * times + rng.angle())
