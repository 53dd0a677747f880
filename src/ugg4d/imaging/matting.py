"""A soft matte at an image's size, from a coarser foreground probability."""

import cv2
import numpy as np

from ugg4d.geometry.viewport import downsample_image
from ugg4d.runtime.array_types import Image, Map

_COLOUR_RADIUS = 3.0  # pixels of the probability map, over which the colours of both layers are averaged
_COLOUR_SIGMA = 25.0  # grey levels; layers that differ by much less give no evidence


def upsample_matte(probability: Map, image: Image) -> Map:
    """Near the outline, move the alpha towards the pixel's position between the local colours of the two layers."""
    size = image.shape[1], image.shape[0]
    outline = cv2.morphologyEx(np.uint8(probability > 0.5), cv2.MORPH_GRADIENT, np.ones((3, 3)))
    # Away from the outline, an uncertain probability does not mean that the object is transparent.
    alpha = cv2.resize(np.where(outline, 2 * probability - 0.5, 2 * probability.round() - 0.5), size).clip(0, 1)
    if (border := cv2.findNonZero(cv2.resize(outline, size))) is None:
        return alpha
    columns, rows = border.reshape(-1, 2).T
    scale = np.divide(probability.shape[::-1], size, dtype=np.float32)
    positions = np.resize((border.reshape(-1, 2) + np.float32(0.5)) * scale - 0.5, (len(rows) // 256 + 1, 256, 2))
    small = downsample_image(image, probability.shape[::-1]).astype(np.float32)
    soft = cv2.GaussianBlur(probability, (0, 0), 1)

    def sample_border(values: np.ndarray) -> np.ndarray:
        sampled = cv2.remap(values, np.float32(positions), None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return sampled.reshape(-1, *values.shape[2:])[: len(rows)]

    def average_colour(weight: Map) -> np.ndarray:
        blurred = sample_border(
            cv2.GaussianBlur(np.dstack([small * weight[..., None], weight]), (0, 0), _COLOUR_RADIUS)
        )
        return blurred[:, :3] / (blurred[:, 3:] + 1e-12)

    band = sample_border((6 * soft * (1 - soft)).clip(0, 1))
    foreground, background = average_colour(soft**6), average_colour((1 - soft) ** 6)
    difference = foreground - background
    contrast = np.vecdot(difference, difference)
    by_colour = (np.vecdot(image[rows, columns] - background, difference) / (contrast + 1e-6)).clip(0, 1)
    weight = band * (band > 0.3) * contrast / (contrast + _COLOUR_SIGMA**2)
    alpha[rows, columns] += (by_colour - alpha[rows, columns]) * weight
    return alpha
