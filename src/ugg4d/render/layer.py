"""A surface as another camera observes it, at a low resolution, with each pixel's expected error."""

from dataclasses import dataclass

import cv2
import numpy as np

from ugg4d.geometry.camera import Camera
from ugg4d.geometry.viewport import limit_size
from ugg4d.render.raster import Framebuffer
from ugg4d.render.surface import Surface
from ugg4d.runtime.array_types import Float32, Float64, Image, Map, Size
from ugg4d.runtime.kernels import kernel

LAYER_PIXELS = 120_000
"""The resolution at which geometry and blending weights are computed. Colour is sampled at the output's."""
ERROR_TOLERANCE = 0.006
"""In image sides: an error of this size quarters a layer's weight."""
_MIN_LOG_SIGMA = 0.05
"""The relative error that any depth is assumed to have."""


@dataclass(frozen=True)
class Layer:
    surface: Surface
    weight: float
    """The prior weight in a blend."""
    disparity: Map
    """0 where the surface does not cover the pixel."""
    colour: Image
    error: Map
    """In image sides."""
    known_error: Map
    """The part of `error` that is due to the surface's own `log_sigma`."""
    is_occluder: Map
    """1 on the foreground side of the surface's cuts."""

    @staticmethod
    def from_surface(surface: Surface, camera: Camera, weight: float = 1.0) -> "Layer":
        framebuffer = Framebuffer(camera).draw(surface.mesh)
        sigma, error, is_occluder = cv2.split(framebuffer.sample_texture(surface.attributes, cv2.INTER_NEAREST))
        epipole = surface.view.camera.compute_transfer_matrix(camera)[:, 3] / np.sqrt(np.prod(camera.size))
        _add_parallax_error(framebuffer.disparity, epipole, sigma, error)
        colour = framebuffer.sample_texture(surface.thumbnail)
        return Layer(surface, weight, framebuffer.disparity, colour, error, sigma, is_occluder)

    @property
    def quality(self) -> Map:
        """Each pixel's weight by its error alone, from 0 to 1."""
        return (self.disparity > 0) / np.square(1 + self.error / np.float32(ERROR_TOLERANCE))


def get_map_size(image_size: Size) -> Size:
    """Return the size of the layers, and of the maps, of a rendered image."""
    return limit_size(image_size, LAYER_PIXELS)


@kernel
def _add_parallax_error(
    disparity: Float32[np.ndarray, "h w"],
    epipole: Float64[np.ndarray, "3"],
    sigma: Float32[np.ndarray, "h w"],
    error: Float32[np.ndarray, "h w"],
) -> None:
    """Convert `sigma` in place from log disparity to a position error, and add that to `error`."""
    epipole_x, epipole_y, epipole_z = np.float32(epipole[0]), np.float32(epipole[1]), np.float32(epipole[2])
    for y in range(disparity.shape[0]):
        dy = epipole_y - np.float32(y) * epipole_z
        for x in range(disparity.shape[1]):
            dx = epipole_x - np.float32(np.int32(x)) * epipole_z
            parallax = disparity[y, x] * np.sqrt(dx * dx + dy * dy)
            error[y, x] += parallax * max(sigma[y, x], np.float32(_MIN_LOG_SIGMA))
            sigma[y, x] *= parallax
