"""The one-parameter division model of distortion (Fitzgibbon 2001), which covers barrel and fisheye lenses.

The solver uses it, with radii in units of half the image diagonal. Results are converted to COLMAP's models.
"""

import numpy as np

from ugg4d.geometry.camera import Camera
from ugg4d.geometry.distortion import Distortion
from ugg4d.geometry.projection import make_pixel_centres
from ugg4d.runtime.array_types import Flow, Intrinsics, Map, Pixels, Series, Sizes

_FISHEYE_THRESHOLD = 0.5
"""A lens counts as a fisheye if its distortion is at least this fraction of an equidistant fisheye's."""


def compute_equidistant_coefficients(intrinsics: Intrinsics, sizes: Sizes) -> Series:
    """Return for each camera the coefficient that approximates an equidistant fisheye of its focal length."""
    return -np.square(sizes).sum(-1) / (12 * intrinsics[..., 0, 0] ** 2)


def undistort_pixels(pixels: Pixels, camera: Camera, coefficient: float) -> Pixels:
    centre, squared = _compute_squared_radii(pixels, camera)
    return centre + (pixels - centre) / np.maximum(1 + coefficient * squared, 0.1)


def distort_pixels(pixels: Pixels, camera: Camera, coefficient: float) -> Pixels:
    centre, squared = _compute_squared_radii(pixels, camera)
    return centre + (pixels - centre) * 2 / (1 + np.sqrt(np.maximum(1 - 4 * coefficient * squared, 0)))


def compute_distorted_flow(
    source: Camera, target: Camera, depth: Map, source_coefficient: float, target_coefficient: float
) -> Flow:
    """Return the flow of a static scene between two distorted images. `depth` has the size of `source`."""
    if not (source_coefficient or target_coefficient):
        return source.compute_rigid_flow(target, depth)
    pixels = make_pixel_centres(source.size)
    ideal = target.project(source.unproject(undistort_pixels(pixels, source, source_coefficient), depth))[0]
    return (distort_pixels(ideal, target, target_coefficient) - pixels).astype(np.float32)


def to_colmap_distortion(camera: Camera, coefficient: float, fisheye: bool | None = None) -> Distortion:
    """Fit COLMAP's radial or fisheye model with `camera`'s intrinsics. If `fisheye` is None, choose the closer one."""
    corner = np.hypot(*camera.size) / 2 / camera.intrinsics[0, 0]
    if fisheye is None:
        equidistant = compute_equidistant_coefficients(camera.intrinsics, np.array(camera.size))
        fisheye = bool(coefficient < _FISHEYE_THRESHOLD * equidistant)
    # Undistortion keeps the intrinsics, so the fit covers that pinhole's field of view.
    radii = np.linspace(0.02, 1, 50)
    distorted = corner * radii * 2 / (1 + np.sqrt(np.maximum(1 - 4 * coefficient * radii**2, 0)))
    undistorted = np.arctan(corner * radii) if fisheye else corner * radii
    k1, k2 = np.linalg.lstsq(np.column_stack([undistorted**3, undistorted**5]), distorted - undistorted)[0].tolist()
    return Distortion("RADIAL_FISHEYE" if fisheye else "RADIAL", (k1, k2))


def _compute_squared_radii(pixels: Pixels, camera: Camera) -> tuple[np.ndarray, np.ndarray]:
    centre = camera.intrinsics[:2, 2].astype(pixels.dtype)
    return centre, np.square(pixels - centre).sum(-1, keepdims=True) * (4 / float(np.square(camera.size).sum()))
