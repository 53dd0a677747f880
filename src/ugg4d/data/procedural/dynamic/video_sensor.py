"""The artefacts of a video camera: motion blur, exposure and white balance drift, noise and compression."""

import cv2
import numpy as np
import torch

from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.sensor_model import SensorModel, apply_sensor_models
from ugg4d.data.procedural.stills.still import decode_jpeg
from ugg4d.runtime.array_types import Float, UInt8

_MAX_BLUR_LENGTH = 0.035
"""As a fraction of the image's longer side."""


def apply_video_sensor(
    rng: Rng, radiance: Float[np.ndarray, "T 3 H W"], flows: Float[np.ndarray, "T 2"]
) -> UInt8[np.ndarray, "T H W 3"]:
    """Convert linear `radiance` to pixels. `flows` holds the mean flow to the next frame, in pixels."""
    sensor = SensorModel.sample(rng)._replace(blur=0)
    shutter_fraction = rng.uniform(0.15, 1) if rng.bernoulli(0.4) else 0
    drift, sigma = rng.choice([0, 0.02, 0.07]), rng.uniform(0.45, 0.8)
    quality = rng.randint(35, 95) if rng.bernoulli(0.85) else None
    log_gain, frames = np.zeros(3), np.empty_like(radiance)
    for frame, planes, flow in zip(frames, radiance, flows, strict=True):
        log_gain += rng.gauss(0, drift) + np.array(rng.symmetric3(drift / 2, 0, drift / 2))
        streak = flow * shutter_fraction * rng.random() ** 2
        streak /= max(np.linalg.norm(streak) / (_MAX_BLUR_LENGTH * max(planes.shape)), 1)
        kernel = _build_streak_kernel(streak)
        for channel, plane in enumerate(planes):
            frame[channel] = np.exp(log_gain[channel]) * cv2.filter2D(
                cv2.GaussianBlur(plane, (3, 3), sigma), -1, kernel
            )
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    pixels = apply_sensor_models(torch.from_numpy(frames)[None], [sensor], [generator])[0]
    images = (255 * pixels).round_().byte().movedim(1, -1).contiguous().numpy()
    if quality is None:
        return images
    encoded = (cv2.imencode(".jpg", image[..., ::-1], (cv2.IMWRITE_JPEG_QUALITY, quality))[1] for image in images)
    return np.stack([decode_jpeg(jpeg) for jpeg in encoded])


def _build_streak_kernel(streak: Float[np.ndarray, "2"]) -> np.ndarray:
    """Return a normalised kernel with a centred line segment of the extent `streak`, in pixels."""
    positions = np.linspace(-0.5, 0.5, 32)[:, None] * streak
    x, y = (
        np.maximum(1 - np.abs(np.arange(-radius, radius + 1) - position[:, None]), 0)
        for position, radius in zip(positions.T, np.ceil(np.abs(streak) / 2), strict=True)
    )
    return (y.T @ x / len(positions)).astype(np.float32)
