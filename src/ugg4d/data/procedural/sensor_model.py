"""The camera's imaging pipeline: exposure, vignetting, tone curve, blur and noise."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from ugg4d.data.procedural.rng import Rng
from ugg4d.runtime.array_types import Float

type Frames = Float[Tensor, "B T 3 H W"]


class SensorModel(NamedTuple):
    brightness: float = 0.5
    """The pixel value to which the mean radiance is exposed."""
    auto_exposure: float = 0.0
    """0 sets one exposure for the clip; 1 sets it for each frame."""
    warmth: float = 0.0
    vignette: float = 0.0
    shoulder: float = 0.5
    """0 clips highlights; 1 rolls them off."""
    gamma: float = 0.5
    saturation: float = 1.0
    blur: float = 0.0
    """Negative values sharpen."""
    noise: float = 0.0

    @staticmethod
    def sample(rng: Rng) -> "SensorModel":
        return SensorModel(
            brightness=rng.uniform(0.42, 0.68) if rng.bernoulli(0.92) else rng.uniform(0.2, 0.85),
            auto_exposure=rng.random() ** 2,
            warmth=rng.gauss(0, 0.08),
            vignette=0.5 * rng.random() ** 2,
            shoulder=rng.random(),
            gamma=rng.uniform(0.42, 0.72),
            saturation=rng.uniform(0.6, 1.25) if rng.bernoulli(0.95) else 0,
            blur=rng.uniform(-0.2, 1),
            noise=0.025 * rng.random() ** 3,
        )


def apply_sensor_models(
    radiance: Frames, sensors: Sequence[SensorModel], generators: Sequence[torch.Generator]
) -> Frames:
    """Convert `radiance` to pixel values from 0 to 1, with one sensor and generator per clip."""
    settings = torch.tensor(sensors, device=radiance.device).T[..., None, None, None, None]
    brightness, auto_exposure, warmth, vignette, shoulder, gamma, saturation, blur, noise = settings
    y, x, tint = (torch.linspace(-1, 1, n, device=radiance.device) for n in (*radiance.shape[-2:], 3))
    level = radiance.clamp(max=2).mean((2, 3, 4), keepdim=True)
    level = torch.lerp(level.mean(1, keepdim=True), level, auto_exposure)
    gain = brightness ** (1 / gamma) / (level + 0.01) * (1 - warmth * tint[:, None, None])
    light = radiance * gain * (1 - vignette * (x * x + y[:, None] ** 2) / 2)
    pixels = torch.lerp(light.clamp(max=1), light.tanh(), shoulder).clamp(min=1e-5) ** gamma
    pixels = torch.lerp(pixels.mean(2, keepdim=True), pixels, saturation)
    blurred = avg_pool2d(pixels.flatten(0, 1), 3, 1, 1, count_include_pad=False).view(pixels.shape)
    grain = torch.stack([torch.randn(pixels.shape[1:], generator=g, device=pixels.device) for g in generators])
    return (torch.lerp(pixels, blurred, blur) + noise * grain).clamp(0, 1)
