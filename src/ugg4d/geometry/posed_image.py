"""An image with its camera and inverse depth."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from ugg4d.geometry.camera import Camera
from ugg4d.geometry.projection import make_pixel_centres
from ugg4d.geometry.viewport import limit_size, resize_image
from ugg4d.runtime.array_types import Image, Map, Mask, Pixels


class Reprojection(NamedTuple):
    """The position and disparity of each pixel in a target camera."""

    pixels: Pixels
    disparity: Map
    inside: Mask

    def sample(self, values: np.ndarray) -> np.ndarray:
        """Sample `values`, which have the target camera's size, at `pixels`."""
        return cv2.remap(values, self.pixels - 0.5, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


@dataclass(frozen=True)
class PosedImage:
    """The image and the maps each cover the camera's whole frame, at any size."""

    camera: Camera
    image: Image
    disparity: Map
    log_sigma: Map = field(default_factory=lambda: np.zeros((1, 1), np.float32))
    """The standard deviation of log disparity."""

    def downsample(self, max_pixels: int) -> "PosedImage":
        """Resize the camera, image and disparity to one size of at most `max_pixels`."""
        size = limit_size(self.camera.size, max_pixels)
        disparity = cv2.resize(self.disparity, size, interpolation=cv2.INTER_AREA)
        return PosedImage(self.camera.resize(size), resize_image(self.image, size), disparity, self.log_sigma)

    def scale_disparity(self, log_factor: Map | float) -> "PosedImage":
        if isinstance(log_factor, np.ndarray):
            log_factor = cv2.resize(log_factor, self.disparity.shape[::-1])
        return replace(self, disparity=self.disparity * np.exp(log_factor, dtype=np.float32))

    def reproject(self, target: Camera) -> Reprojection:
        """Project each pixel of `disparity` into `target`."""
        transfer = self.camera.resize_like(self.disparity).compute_transfer_matrix(target).astype(np.float32)
        sources = np.dstack([make_pixel_centres(self.disparity.shape[::-1]), self.disparity])
        points = cv2.transform(sources, transfer[:, [0, 1, 3, 2]])
        depth_ratio = np.maximum(points[..., 2], 0.05)
        pixels = points[..., :2] / depth_ratio[..., None]
        in_view = target.contains(pixels) & (points[..., 2] == depth_ratio)
        return Reprojection(pixels, self.disparity / depth_ratio, in_view)

    @cached_property
    def grey(self) -> Map:
        return cv2.cvtColor(self.image.astype(np.float32), cv2.COLOR_RGB2GRAY)
