"""The detail decoder, which predicts depth with sharp edges from an image and its blurry sampled depth."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ugg4d.geometry.depth_encoding import decode_log_depth, encode_log_depth
from ugg4d.geometry.projection import compute_median_depth
from ugg4d.geometry.viewport import compute_size_for_area, resize_image
from ugg4d.model.config import DetailConfig
from ugg4d.model.image_encoder import ImageEncoder, as_rgb
from ugg4d.runtime.array_types import Float, Image, Map, Mask
from ugg4d.runtime.arrays import Array, as_array, to_numpy

STRIDE = 16
"""Image pixels per side of a DINOv2 token."""

_DECISIVENESS = 4.0


class DetailInput(NamedTuple):
    rgb: Float[Array, "B 3 H W"]
    """In [-1, 1]."""
    features: Float[Array, "B N F"]
    code: Float[Array, "B 1 h w"]
    """The sampled depth, encoded by `encode_log_depth`."""
    focal: float | Float[Array, " B"]
    """The sampled focal length, divided by the image's long side. A float requires B = 1."""


class DetailOutput(NamedTuple):
    code: Float[Array, "B 1 H W"]
    side: Float[Array, "B 1 H W"]
    """Layer logit: positive selects the far depth layer, negative the near one."""
    half_gap: Float[Array, "B 1 H/4 W/4"]
    """Half the difference between the two layers' codes."""
    sky: Float[Array, "B 1 H W"]
    """Logits."""
    log_focal: Float[Array, "*B"]
    """With the shape of the input's `focal`."""
    up: Float[Array, "*B 3"]
    """In camera coordinates."""


@dataclass(frozen=True)
class Detail:
    depth: Map
    """With the image's aspect ratio, in the units of the input depth."""
    sky: Mask
    focal: float
    """Divided by the image's long side."""
    up: Float[np.ndarray, "3"] | None = None
    """In camera coordinates."""
    alternatives: tuple[Map, ...] = ()
    """Other predictions of `depth`, at any size and scale. Their spread indicates its error."""


@dataclass(frozen=True)
class DetailDecoder:
    config: DetailConfig
    network: Callable[[DetailInput, float], DetailOutput]
    dino: ImageEncoder

    def compute_features(self, image: Image, pixel_count: int) -> Float[np.ndarray, "rows columns F"]:
        image = _resize_to_area(image, pixel_count)
        features = to_numpy(compute_image_features(self.dino, self.config, image))
        return features.reshape(len(image) // STRIDE, -1, features.shape[-1])

    def __call__(
        self, image: Image, depth: Map, focal: float, pixel_count: int, cached_features: np.ndarray | None = None
    ) -> Detail:
        """Refine the sampled `depth` and `focal` at a resolution of about `pixel_count` pixels.

        `cached_features` is the result of `compute_features` for the same `image` and `pixel_count`.
        """
        device, image, unit = self.dino.device, _resize_to_area(image, pixel_count), compute_median_depth(depth)
        code = encode_log_depth(as_array(depth / unit, device))[None, None]
        if cached_features is None:
            features = compute_image_features(self.dino, self.config, image)
        else:
            features = as_array(cached_features.reshape(1, -1, cached_features.shape[-1]), device)
        output = self.network(DetailInput(as_rgb(image, device), features, code, focal), _DECISIVENESS)
        maps = decode_log_depth(output.code[0, 0]) * unit, output.sky[0, 0] > 0
        sharp, sky = map(to_numpy, maps)
        return Detail(sharp, sky, math.exp(output.log_focal), to_numpy(output.up))


def _resize_to_area(image: Image, pixel_count: int) -> Image:
    return resize_image(image, compute_size_for_area((image.shape[1], image.shape[0]), pixel_count, STRIDE))


def compute_image_features(dino: ImageEncoder, config: DetailConfig, image: Image) -> Float[Array, "1 N F"]:
    """Return one DINOv2 token per `STRIDE` x `STRIDE` pixels of `image`."""
    size = (image.shape[1] // STRIDE * dino.patch, image.shape[0] // STRIDE * dino.patch)
    return dino(as_rgb(resize_image(image, size), dino.device), config.dino_layers)
