"""Augmentation of the decoder's training photos, and of the frozen networks' outputs."""

import cv2
import numpy as np
import torch
from torch import nn

from ugg4d.model.detail import DetailInput
from ugg4d.runtime.array_types import Image

_BORDER_PROBABILITY = 0.05
_MAX_FEATURE_SIGMA = 0.3


def augment_photo(image: Image, rng: np.random.Generator) -> Image:
    """Vary the exposure, contrast and colours, and sometimes draw borders, as undistortion and registration leave."""
    strength, grey = rng.random(), np.full((3, 3), 1 / 3)
    colour = grey + rng.uniform(1 - 0.6 * strength, 1.15) * (np.eye(3) - grey)
    colour = colour * np.exp(rng.normal(0, 0.08 * strength, (3, 1)))
    levels = (np.arange(256) / 255) ** np.exp(rng.normal(0.1, 0.4) * strength)
    levels = levels * np.exp(rng.normal(0, 0.45 * strength)) + rng.uniform(-0.05, 0.08) * strength
    image = cv2.LUT(cv2.transform(image, colour), (255 * levels).clip(0, 255).round().astype(np.uint8))
    if rng.random() < _BORDER_PROBABILITY:
        height, width = image.shape[:2]
        corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
        insets = rng.uniform(0, 0.08) * rng.uniform(rng.choice([0, 0.95]), 1, (4, 2)) * (1 - 2 * corners)
        polygon = ((corners + insets) * (width, height)).astype(np.int32)
        inside = cv2.fillConvexPoly(np.zeros((height, width), np.uint8), polygon, (1,))
        image[inside == 0] = rng.choice([0, 0, 255])
    return image


def augment_input(inputs: DetailInput, rng: np.random.Generator, has_feature_noise: bool = False) -> DetailInput:
    """Perturb colour, features and depth, as the frozen networks are less accurate on real photos than on these."""
    device, (count, _, channels) = inputs.rgb.device, inputs.features.shape

    def sample_uniform(low: float, high: float, *shape: int) -> torch.Tensor:
        values = torch.tensor(rng.uniform(low, high, (count, *shape)), dtype=torch.float32)
        return values.to(device, non_blocking=True)

    rgb = torch.stack([inputs.rgb[:, channel] for channel in rng.permutation(3).tolist()], 1)
    rgb = rgb * sample_uniform(0.6, 1.3, 1, 1, 1) + sample_uniform(-0.15, 0.15, 3, 1, 1)
    features = inputs.features * sample_uniform(0.7, 1.3, 1, channels)
    tilt = nn.functional.interpolate(sample_uniform(-0.1, 0.1, 1, 3, 4), inputs.code.shape[2:], mode="bicubic")
    code = inputs.code * sample_uniform(0.85, 1.1, 1, 1, 1) + tilt * sample_uniform(0, 1, 1, 1, 1)
    if has_feature_noise:
        generator = torch.Generator(device).manual_seed(int(rng.integers(2**62)))
        noise = torch.randn(features.shape, generator=generator, device=device)
        features = features.addcmul(noise, sample_uniform(0, _MAX_FEATURE_SIGMA, 1, 1))
    return DetailInput(rgb, features, code, inputs.focal)
