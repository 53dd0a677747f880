"""SIFT (Lowe 2004), about three times as fast as OpenCV's.

Only the strongest blobs get an orientation, and every window is sampled on one small grid, whatever its scale.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from ugg4d.geometry.poses import normalise_vectors
from ugg4d.runtime.array_types import Float, Float32, Grey, Pixels, UInt8
from ugg4d.runtime.kernels import inline_kernel, kernel, scalar_kernel

DESCRIPTOR_NORM = 400

_MAX_FEATURES = 2500
_UPSAMPLING = 1.5  # of the first octave. Lowe's 2 finds no more matches
_LAYERS, _BASE_SIGMA = 3, 0.8 * _UPSAMPLING  # layers per octave; blur of the first
_SIGMAS = _BASE_SIGMA * 2 ** (np.arange(_LAYERS + 3) / _LAYERS)
_INPUT_SIGMA = 0.5 * _UPSAMPLING
_BORDER, _MIN_SIDE = 5, 16
_MIN_CONTRAST = 0.25  # grey levels
_EDGE_THRESHOLD = 10
_ANGLE_BINS, _PEAK_RATIO = 36, 0.8
_DESCRIPTOR_CLIP = 0.2


class Features(NamedTuple):
    keypoints: Float[np.ndarray, "N 5"]
    """x, y, diameter, angle in radians, and polarity (1 for a dark blob, -1 for a bright one). Strongest first."""
    descriptors: UInt8[np.ndarray, "N 128"]
    """RootSIFT."""

    @property
    def points(self) -> Pixels:
        return self.keypoints[:, :2]

    @property
    def unit_descriptors(self) -> Float[np.ndarray, "N 128"]:
        return self.descriptors * np.float32(1 / DESCRIPTOR_NORM)


def detect_features(image: Grey, max_count: int = _MAX_FEATURES) -> Features:
    octaves = list(_build_scale_space(image))
    blobs = [_find_blobs(octave) for octave in octaves]
    strengths = np.sort(np.abs(np.concatenate(blobs)[:, 3]))
    min_strength = strengths[-max_count] if len(strengths) > max_count else 0
    tables, histograms = [], []
    for index, (octave, octave_blobs) in enumerate(zip(octaves, blobs, strict=True)):
        table = _assign_orientations(octave, octave_blobs[np.abs(octave_blobs[:, 3]) >= min_strength])
        histograms.append(_compute_histograms(octave, table))
        x, y, layer, contrast, angle = table.T
        step = 2**index / _UPSAMPLING
        diameter = 2 * step * _BASE_SIGMA * 2 ** (layer / _LAYERS)
        tables.append(
            np.column_stack([step * x + 0.5 / _UPSAMPLING, step * y + 0.5 / _UPSAMPLING, diameter, angle, contrast])
        )
    keypoints = np.concatenate(tables)
    order = np.argsort(-np.abs(keypoints[:, 4]), kind="stable")[:max_count]
    keypoints[:, 4] = np.sign(keypoints[:, 4])
    roots = np.sqrt(np.minimum(normalise_vectors(np.concatenate(histograms)[order]), _DESCRIPTOR_CLIP))
    return Features(keypoints[order], np.rint(DESCRIPTOR_NORM * normalise_vectors(roots)).clip(0, 255).astype(np.uint8))


def _build_scale_space(image: Grey) -> Iterator[Float32[np.ndarray, "6 H W"]]:
    """Yield the Gaussian octaves. The first is upsampled by `_UPSAMPLING`."""

    def blur(source: np.ndarray, before: float, after: float, target: np.ndarray | None = None) -> np.ndarray:
        sigma = (after**2 - before**2) ** 0.5
        return cv2.GaussianBlur(source, (2 * round(3 * sigma) + 1,) * 2, sigma, target)

    base = blur(cv2.resize(image.astype(np.float32), None, fx=_UPSAMPLING, fy=_UPSAMPLING), _INPUT_SIGMA, _BASE_SIGMA)
    while True:
        octave = np.empty((len(_SIGMAS), *base.shape), np.float32)
        octave[0] = base
        for layer in range(1, len(octave)):
            blur(octave[layer - 1], _SIGMAS[layer - 1], _SIGMAS[layer], octave[layer])
        yield octave
        if min((base := octave[_LAYERS, ::2, ::2]).shape) < _MIN_SIDE:
            return


_F = np.float32


@kernel
def _find_blobs(octave: Float32[np.ndarray, "6 H W"]) -> Float32[np.ndarray, "N 4"]:
    """Return x, y, layer and contrast of each difference-of-Gaussians extremum."""
    _, height, width = octave.shape
    rows, candidates = np.zeros((3, width), _F), np.zeros(width, np.bool_)
    blobs, count = np.empty((_LAYERS * height * width // 2, 4), _F), 0
    cube, min_contrast = np.empty((3, 3, 3)), _F(_MIN_CONTRAST / 2)
    for layer in range(1, _LAYERS + 1):
        for y in range(_BORDER - 1, height - _BORDER + 1):
            above, middle, below = rows[(y + 1) % 3], rows[(y + 2) % 3], rows[y % 3]
            for x in range(width):
                below[x] = octave[layer + 1, y, x] - octave[layer, y, x]
            if y <= _BORDER:
                continue
            # This branch-free test within the layer rejects nearly every pixel.
            for x in range(width - 2):
                value, sign = abs(middle[x + 1]), _F(1) if middle[x + 1] > 0 else _F(-1)
                is_peak = (value > min_contrast) & (value > sign * middle[x]) & (value >= sign * middle[x + 2])
                for i in range(3):
                    is_peak &= (value > sign * above[x + i]) & (value >= sign * below[x + i])
                candidates[x + 1] = is_peak
            for x in range(_BORDER, width - _BORDER):
                if candidates[x] and _is_scale_extremum(octave, layer, y - 1, x, middle[x]):
                    blob = _refine_extremum(octave, layer, y - 1, x, cube)
                    for column in range(4):
                        blobs[count, column] = blob[column]
                    count += abs(blob[3]) >= _MIN_CONTRAST
    return blobs[:count].copy()


@inline_kernel
def _is_scale_extremum(octave: np.ndarray, layer: int, y: int, x: int, value: float) -> bool:
    for i in (0, -1, 1):
        for j in (0, -1, 1):
            for other in (layer - 1, layer + 1):
                if (octave[other + 1, y + i, x + j] - octave[other, y + i, x + j] - value) * value > 0:
                    return False
    return True


@inline_kernel
def _refine_extremum(octave: np.ndarray, layer: int, y: int, x: int, cube: np.ndarray) -> tuple[float, ...]:
    """Refine an extremum by a quadratic fit. The contrast is 0 if it lies on an edge or does not converge."""
    for _ in range(4):
        for k, i, j in np.ndindex(3, 3, 3):
            cube[k, i, j] = octave[layer + k, y + i - 1, x + j - 1] - octave[layer + k - 1, y + i - 1, x + j - 1]
        c = cube
        gx, gy, gs = (c[1, 1, 2] - c[1, 1, 0]) / 2, (c[1, 2, 1] - c[1, 0, 1]) / 2, (c[2, 1, 1] - c[0, 1, 1]) / 2
        xx, yy = c[1, 1, 2] + c[1, 1, 0] - 2 * c[1, 1, 1], c[1, 2, 1] + c[1, 0, 1] - 2 * c[1, 1, 1]
        ss = c[2, 1, 1] + c[0, 1, 1] - 2 * c[1, 1, 1]
        xy = (c[1, 2, 2] - c[1, 2, 0] - c[1, 0, 2] + c[1, 0, 0]) / 4
        xs = (c[2, 1, 2] - c[2, 1, 0] - c[0, 1, 2] + c[0, 1, 0]) / 4
        ys = (c[2, 2, 1] - c[2, 0, 1] - c[0, 2, 1] + c[0, 0, 1]) / 4
        determinant = xx * yy - xy * xy
        if (xx + yy) ** 2 * _EDGE_THRESHOLD >= (_EDGE_THRESHOLD + 1) ** 2 * determinant:
            break
        # p is the peak's offset within this layer, and q its derivative with respect to the layer.
        px, py = (xy * gy - yy * gx) / determinant, (xy * gx - xx * gy) / determinant
        qx, qy = (xy * ys - yy * xs) / determinant, (xy * xs - xx * ys) / determinant
        slope, curvature = gs + xs * px + ys * py, ss + xs * qx + ys * qy
        if abs(slope) >= _LAYERS * abs(curvature):
            break
        ds = -slope / curvature
        dx, dy = px + qx * ds, py + qy * ds
        if max(abs(dx), abs(dy), abs(ds)) < 0.6:
            return x + dx, y + dy, layer + ds, c[1, 1, 1] + (gx * dx + gy * dy + gs * ds) / 2
        x, y, layer = x + round(dx), y + round(dy), layer + round(ds)
        if not (0 < layer <= _LAYERS and 0 < x < octave.shape[2] - 1 and 0 < y < octave.shape[1] - 1):
            break
    return 0.0, 0.0, 0.0, 0.0


_GRID = 16  # gradients along a side, each between four samples
_OFFSET_Y, _OFFSET_X = np.indices((_GRID + 1, _GRID + 1), _F).reshape(2, -1) - _GRID / 2
_GRADIENT_POSITIONS = np.indices((_GRID, _GRID)).reshape(2, -1) - (_GRID - 1) / 2
# Grid steps are in units of the blob's sigma. A descriptor has 4x4 cells, each 3 units wide.
_ANGLE_STEP, _CELL_STEP = 0.5, 15 / _GRID
_ANGLE_WEIGHTS = np.exp(-np.square(_GRADIENT_POSITIONS * _ANGLE_STEP / 1.5).sum(0) / 2).astype(_F)
_CELL_OFFSETS = (np.arange(_GRID) - (_GRID - 1) / 2) * _CELL_STEP / 3
_CELL_WEIGHTS = (
    (1 - abs(_CELL_OFFSETS - np.arange(-1.5, 2)[:, None])).clip(0) * np.exp(-(_CELL_OFFSETS**2) / 8)
).astype(_F)


@kernel
def _assign_orientations(
    octave: Float32[np.ndarray, "6 H W"], blobs: Float32[np.ndarray, "N 4"]
) -> Float32[np.ndarray, "M 5"]:
    """Return each blob's row once per dominant gradient orientation, with that angle appended."""
    oriented, count = np.empty((len(blobs) * _ANGLE_BINS // 2, 5), _F), 0
    scratch, (magnitudes, orientations) = np.empty((4, len(_OFFSET_X)), _F), np.empty((2, _GRID**2), _F)
    votes, smooth = np.empty(_ANGLE_BINS, _F), np.empty(_ANGLE_BINS, _F)
    for blob in blobs:
        _read_gradients(octave, blob, _ANGLE_STEP, 0.0, scratch, magnitudes, orientations)
        votes[:] = 0
        for k in range(_GRID**2):
            votes[int(orientations[k] * _ANGLE_BINS + 0.5) % _ANGLE_BINS] += magnitudes[k] * _ANGLE_WEIGHTS[k]
        min_peak = 0.0
        for k in range(_ANGLE_BINS):
            smooth[k - 2] = votes[k] + votes[k - 4] + 4 * (votes[k - 1] + votes[k - 3]) + 6 * votes[k - 2]
            min_peak = max(min_peak, _PEAK_RATIO * smooth[k - 2])
        for k in range(_ANGLE_BINS):
            before, value, after = smooth[k - 2], smooth[k - 1], smooth[k]
            if value > max(before, after, min_peak):
                peak = k - 1 + (before - after) / (2 * (before - 2 * value + after))
                for column in range(4):
                    oriented[count, column] = blob[column]
                oriented[count, 4], count = 2 * np.pi * peak / _ANGLE_BINS, count + 1
    return oriented[:count]


@kernel
def _compute_histograms(
    octave: Float32[np.ndarray, "6 H W"], blobs: Float32[np.ndarray, "N 5"]
) -> Float32[np.ndarray, "N 128"]:
    histograms = np.zeros((len(blobs), 4, 4, 8), _F)
    scratch, (magnitudes, orientations) = np.empty((4, len(_OFFSET_X)), _F), np.empty((2, _GRID**2), _F)
    weights, bands = np.empty(_GRID**2, _F), np.empty(_GRID, _F)
    for n in range(len(blobs)):
        _read_gradients(octave, blobs[n], _CELL_STEP, blobs[n, 4], scratch, magnitudes, orientations)
        for angle_bin in range(8):
            for k in range(_GRID**2):
                distance = abs(_F(8) * orientations[k] - _F(angle_bin))
                weights[k] = magnitudes[k] * max(_F(1) - min(distance, _F(8) - distance), _F(0))
            for row in range(4):
                for j in range(_GRID):
                    total = _F(0)
                    for i in range(_GRID):
                        total += _CELL_WEIGHTS[row, i] * weights[i * _GRID + j]
                    bands[j] = total
                for column in range(4):
                    total = _F(0)
                    for j in range(_GRID):
                        total += _CELL_WEIGHTS[column, j] * bands[j]
                    histograms[n, row, column, angle_bin] = total
    return histograms.reshape(-1, 128)


@kernel
def _read_gradients(
    octave: np.ndarray,
    blob: np.ndarray,
    step: float,
    angle: float,
    scratch: np.ndarray,
    magnitudes: np.ndarray,
    orientations: np.ndarray,
) -> None:
    """Write gradient `magnitudes` and `orientations` (0 to 1) on a grid around `blob`, rotated by `angle`."""
    image, step = octave[round(blob[2])], step * _BASE_SIGMA * 2 ** (blob[2] / _LAYERS)
    cos, sin, side = _F(step * np.cos(angle)), _F(step * np.sin(angle)), _GRID + 1
    right, bottom = _F(image.shape[1] - 1.01), _F(image.shape[0] - 1.01)
    flat, stride, one = image.reshape(-1), np.uint32(image.shape[1]), np.uint32(1)
    offsets, centre_x, centre_y = scratch[0].view(np.uint32), blob[0], blob[1]
    fraction_x, fraction_y, patch = scratch[1], scratch[2], scratch[3]
    for k in range(side**2):
        x = min(max(centre_x + cos * _OFFSET_X[k] - sin * _OFFSET_Y[k], _F(0)), right)
        y = min(max(centre_y + sin * _OFFSET_X[k] + cos * _OFFSET_Y[k], _F(0)), bottom)
        u, v = np.int32(x), np.int32(y)
        offsets[k], fraction_x[k], fraction_y[k] = v * stride + u, x - _F(u), y - _F(v)
    for k in range(side**2):
        top, below = offsets[k], offsets[k] + stride
        upper = flat[top] + fraction_x[k] * (flat[top + one] - flat[top])
        lower = flat[below] + fraction_x[k] * (flat[below + one] - flat[below])
        patch[k] = upper + fraction_y[k] * (lower - upper)
    for i in range(_GRID):
        for j in range(_GRID):
            index = i * side + j
            diagonal, antidiagonal = patch[index + side + 1] - patch[index], patch[index + 1] - patch[index + side]
            magnitudes[i * _GRID + j], orientations[i * _GRID + j] = diagonal + antidiagonal, diagonal - antidiagonal
    for k in range(_GRID**2):
        x, y = magnitudes[k], orientations[k]
        magnitudes[k], orientations[k] = np.sqrt(x * x + y * y), _compute_orientation(x, y)


@scalar_kernel
def _compute_orientation(x: np.float32, y: np.float32) -> np.float32:
    """Approximate atan2(y, x) / 2 pi in [0, 1], to a quarter of a degree, with vectorisable operations."""
    slope = min(abs(x), abs(y)) / (max(abs(x), abs(y)) + _F(1e-12))
    angle = slope * (_F(0.125) + _F(0.0435) * (_F(1) - slope))
    angle = _F(0.25) - angle if abs(y) > abs(x) else angle
    angle = _F(0.5) - angle if x < 0 else angle
    return _F(1) - angle if y < 0 else angle
