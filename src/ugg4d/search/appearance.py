"""Appearance differences between corresponding pixels, in colour and in DINOv2 features."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ugg4d.geometry.viewport import compute_size_for_area, resize_image
from ugg4d.model.image_encoder import as_rgb
from ugg4d.runtime.array_types import Float, Image, Pixels, Size
from ugg4d.runtime.arrays import to_numpy, to_torch_device

if TYPE_CHECKING:
    from ugg4d.model.model import Model

type FeatureMap = Float[np.ndarray, "h w D"]
"""Features that cover a whole image, at any resolution."""

type FeatureExtractor = Callable[[Image], FeatureMap]

type Difference = Callable[[Pixels, Pixels], Float[np.ndarray, " N"]]
"""Compares N pixels of one frame with N pixels of another."""

_DINO_AREA = 288 * 384
_DINO_LAYER = 12


def make_colour_difference(first: Image, second: Image) -> Difference:
    size = (first.shape[1], first.shape[0])

    def compute_difference(source: Pixels, target: Pixels) -> np.ndarray:
        return np.abs(_sample_bilinear(first, source, size) - _sample_bilinear(second, target, size)).sum(1)

    return compute_difference


def make_feature_difference(first: FeatureMap, second: FeatureMap, size: Size) -> Difference:
    """Return a function that computes the cosine distance."""

    def compute_difference(source: Pixels, target: Pixels) -> np.ndarray:
        a, b = _sample_bilinear(first, source, size), _sample_bilinear(second, target, size)
        return 1 - np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b))

    return compute_difference


def make_dino_extractor(model: "Model") -> FeatureExtractor:
    """Use the model's DINOv2 if it has one; otherwise load DINOv2-small on first use."""
    dino = model.dino

    def extract_features(image: Image) -> FeatureMap:
        nonlocal dino
        if dino is None:
            from ugg4d.model.dino import Dino
            from ugg4d.model.image_encoder import DINO_SMALL

            dino = Dino(DINO_SMALL, to_torch_device(model.device))
        width, height = compute_size_for_area((image.shape[1], image.shape[0]), _DINO_AREA, dino.patch)
        rgb = as_rgb(resize_image(image, (width, height)), dino.device)
        return to_numpy(dino(rgb, (_DINO_LAYER,))).reshape(height // dino.patch, -1, dino.width)

    return extract_features


def _sample_bilinear(grid: np.ndarray, pixels: Pixels, size: Size) -> Float[np.ndarray, "N D"]:
    """Sample `grid` with a replicated border. `cv2.remap` does not support this many channels."""
    shape = np.array(grid.shape[1::-1])
    coordinates = (pixels * shape / size - 0.5).clip(0, shape - 1)
    (left, top), (right, bottom) = np.floor(coordinates).astype(int).T, np.ceil(coordinates).astype(int).T
    x, y = (coordinates % 1).astype(np.float32).T
    weights = np.stack([(1 - x) * (1 - y), x * (1 - y), (1 - x) * y, x * y], 1)
    corners = grid[np.stack([top, top, bottom, bottom], 1), np.stack([left, right, left, right], 1)]
    return (weights[:, None] @ corners)[:, 0]
