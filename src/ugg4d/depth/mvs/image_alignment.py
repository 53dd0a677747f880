"""Align a source image with its reference view before stereo matching.

Rolling shutter, residual distortion or a small pose error moves real images off their epipolar lines by some tenths
of a pixel, which is much of the parallax of a short baseline.
"""

from dataclasses import replace

import cv2
import numpy as np

from ugg4d.geometry.posed_image import PosedImage
from ugg4d.geometry.projection import make_pixel_centres
from ugg4d.runtime.array_types import Map, Pixels, Size

_MAX_PIXELS = 250_000
_STRIDE = 4
_ITERATIONS = 6
_MIN_POINTS = 200
_FIELD_SIZE = (32, 24)


def align_source_image(source: PosedImage, view: PosedImage) -> PosedImage:
    """Warp `source` by the quadratic displacement field that best fits it to `view` at the disparity of `view`."""
    small_view, small_source = view.downsample(_MAX_PIXELS), source.downsample(_MAX_PIXELS)
    subsample = np.s_[1::_STRIDE, 1::_STRIDE]
    reprojection = small_view.reproject(small_source.camera)
    unoccluded = abs(reprojection.sample(small_source.disparity) / reprojection.disparity - 1) < 0.1
    visible, pixels = (reprojection.inside & unoccluded)[subsample], reprojection.pixels[subsample]
    if visible.sum() < _MIN_POINTS:
        return source

    epipole = small_view.camera.compute_transfer_matrix(small_source.camera)[:, 3]
    template, source_detail = _filter_band_pass(small_view.grey)[subsample], _filter_band_pass(small_source.grey)
    derivatives = (cv2.Sobel(source_detail, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    gradients = np.dstack([_sample_bilinear(derivative, pixels) for derivative in derivatives])
    contrast = _sample_bilinear(cv2.blur(source_detail * source_detail, (9, 9)), pixels) + 4
    size, small_size = source.camera.size, small_source.camera.size
    basis = _compute_shift_basis(pixels, small_size, epipole)
    jacobian = np.einsum("hwi,hwik->hwk", gradients, basis)[visible]
    coefficients = np.zeros(12, np.float32)
    for _ in range(_ITERATIONS):
        residuals = (template - _sample_bilinear(source_detail, pixels + np.tensordot(basis, coefficients, 1)))[visible]
        weighted = jacobian.T / (contrast[visible] + 4 * np.square(residuals))
        coefficients += np.linalg.solve(weighted @ jacobian + np.eye(12), weighted @ residuals - coefficients)

    # A shift along the epipolar lines may be a disparity error, so it is limited by the shift across them.
    basis = _compute_shift_basis(make_pixel_centres(_FIELD_SIZE) * small_size / _FIELD_SIZE, small_size, epipole)
    across, along = basis[..., :6] @ coefficients[:6], basis[..., 6:] @ coefficients[6:]
    field = across + along * min(1, 2 * np.square(across).sum() / (np.square(along).sum() + 1e-12))
    field = cv2.resize((field * size / small_size - 0.5).astype(np.float32), size)
    positions = make_pixel_centres(size) + field
    image = cv2.remap(source.image, positions, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    return replace(source, image=image)


def _compute_shift_basis(pixels: Pixels, size: Size, epipole: np.ndarray) -> np.ndarray:
    """Return [...,2,12]: each pixel's shift for six quadratic terms across its epipolar line and six along it."""
    along = epipole[:2] - pixels * epipole[2]
    along /= np.linalg.norm(along, axis=-1, keepdims=True) + 1e-30
    directions = np.stack([along[..., ::-1] * (-1, 1), along], -1).astype(np.float32)
    u, v = np.moveaxis((2 * pixels / size - 1).clip(-1, 1).astype(np.float32), -1, 0)
    monomials = np.stack([np.ones_like(u), u, v, u * u, u * v, v * v], -1)
    return (directions[..., None] * monomials[..., None, None, :]).reshape(*u.shape, 2, 12)


def _filter_band_pass(grey: Map) -> Map:
    return cv2.GaussianBlur(grey, (0, 0), 1) - cv2.blur(grey, (13, 13))


def _sample_bilinear(values: Map, pixels: Pixels) -> Map:
    return cv2.remap(values, (pixels - 0.5).astype(np.float32), None, cv2.INTER_LINEAR)
