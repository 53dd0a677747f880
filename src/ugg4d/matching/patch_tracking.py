"""Sub-pixel patch tracking of one point per grid cell, with per-match uncertainty."""

from functools import cached_property

import cv2
import numpy as np

from ugg4d.matching.matches import Matches
from ugg4d.runtime.array_types import Float32, Flow, Grey, Pixels, UInt8, UInt32
from ugg4d.runtime.kernels import inline_kernel, kernel, scalar_kernel

CELL_SIZE = 8

_RADIUS = 5
_MIN_CORRELATION, _MIN_EARLY_CORRELATION = 0.75, 0.55  # at convergence, and after two iterations
_MIN_CONTRAST = 1.0  # grey levels
_SENSOR_NOISE = 2
_ERROR_INFLATION = 8  # neighbouring pixels' errors are not independent
_ALIASING_FRACTION = 0.02
_MIN_SIGMA = 0.15  # pixels


def select_grid_points(image: Grey) -> Pixels:
    """Return [P,2]: the pixel with the highest Shi-Tomasi response in each cell, in raster order."""
    response = cv2.cornerMinEigenVal(image, 7)
    response[:_RADIUS] = response[-_RADIUS:] = response[:, :_RADIUS] = response[:, -_RADIUS:] = -1
    rows, columns = image.shape[0] // CELL_SIZE, image.shape[1] // CELL_SIZE
    best = response.reshape(rows, CELL_SIZE, columns, CELL_SIZE).swapaxes(1, 2).reshape(rows, columns, -1).argmax(-1)
    y, x = np.mgrid[:rows, :columns] * CELL_SIZE + np.divmod(best, CELL_SIZE)
    return np.stack([x, y], -1).reshape(-1, 2).astype(np.float32) + 0.5


def sample_half_size_map(values: np.ndarray, points: Pixels, interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
    """Sample the half-size map `values` at full-size `points`."""
    return cv2.remap(values, points[None] / 2 - 0.5, None, interpolation, borderMode=cv2.BORDER_REPLICATE)[0]


class PatchImage:
    """A padded, packed image for patch sampling. A slight blur removes bilinear bias towards integer positions."""

    def __init__(self, image: Grey) -> None:
        self._image = image
        padded = cv2.copyMakeBorder(
            cv2.GaussianBlur(image, (3, 3), 0.6), *[_MARGIN, _MARGIN + 1] * 2, cv2.BORDER_REPLICATE
        )
        self.quads = pack_quads(padded)

    @cached_property
    def half_size(self) -> "PatchImage":
        return PatchImage(cv2.resize(self._image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA))


@kernel
def pack_quads(image: UInt8[np.ndarray, "H+1 W+1"]) -> UInt32[np.ndarray, "H W"]:
    """Pack each 2x2 neighbourhood into a word. From the lowest byte: the pixel, right, below and below right."""
    quads = np.empty((image.shape[0] - 1, image.shape[1] - 1), np.uint32)
    for y in range(len(quads)):
        for x in range(quads.shape[1]):
            quads[y, x] = image[y, x] | image[y, x + 1] << 8 | image[y + 1, x] << 16 | image[y + 1, x + 1] << 24
    return quads


def match_points(
    first: PatchImage, second: PatchImage, points: Pixels, initial_flow: Flow, *, search: bool = False
) -> Matches:
    """Track `points` from `first` to `second`, given a half-size `initial_flow` accurate to about 2 pixels.

    With `search`, a half-resolution pass widens that range to about 5 pixels.
    """
    targets = points + 2 * sample_half_size_map(initial_flow, points)
    # The flow's Jacobian gives each patch's affine shape. The median filter suppresses depth edges.
    coarse = cv2.resize(initial_flow, None, fx=2 / CELL_SIZE, fy=2 / CELL_SIZE, interpolation=cv2.INTER_AREA)
    derivatives = [
        cv2.Sobel(coarse, -1, *order, ksize=1, scale=1 / CELL_SIZE, borderType=cv2.BORDER_REPLICATE)
        for order in ((1, 0), (0, 1))
    ]
    jacobians = cv2.medianBlur(cv2.merge(derivatives), 5)
    if search:
        coarse_rows = _align_patches(
            first.half_size.quads, second.half_size.quads, points, targets, jacobians, 0.5, 0.1
        )
        targets = np.where(coarse_rows[:, 2:3] > 0, coarse_rows[:, :2], targets)
    rows = _align_patches(first.quads, second.quads, points, targets, jacobians, 1.0, 0.03)
    return Matches(points, rows[:, :2], rows[:, 2:])


_F = np.float32
_MARGIN = 4 * _RADIUS
_SIDE = 2 * _RADIUS + 1
_AREA = _SIDE * _SIDE
_LANES = 128  # a patch's pixels, padded to a multiple of the SIMD width
_LANE_MASK = (np.arange(_LANES) < _AREA).astype(_F)
_OFFSET_Y, _OFFSET_X = (np.array(np.divmod(np.arange(_LANES), _SIDE), _F) - _RADIUS) * _LANE_MASK
_TEMPLATE, _GRAD_X, _GRAD_Y, _FRACTION_X, _FRACTION_Y = range(0, 5 * _LANES, _LANES)


@scalar_kernel
def _read_byte(quad: np.uint32, index: int) -> np.float32:
    return _F(np.int32(np.uint32(quad >> np.uint32(8 * index)) & np.uint32(255)))


@kernel
def _align_patches(
    first: UInt32[np.ndarray, "H W"],
    second: UInt32[np.ndarray, "H W"],
    points: Float32[np.ndarray, "P 2"],
    targets: Float32[np.ndarray, "P 2"],
    jacobians: Float32[np.ndarray, "rows columns 4"],
    scale: float,
    tolerance: float,
) -> Float32[np.ndarray, "P 5"]:
    """Run inverse-compositional Lucas-Kanade on affine patches, invariant to gain and bias.

    The images are at `scale` times the resolution of `points`. Returns `Matches.rows`.
    """
    rows = np.zeros((len(points), 5), _F)
    scratch, words = np.zeros(5 * _LANES, _F), np.zeros(2 * _LANES, np.uint32)
    flat, stride = second.reshape(-1), second.shape[1]
    width, height = second.shape[1] - 2 * _MARGIN, second.shape[0] - 2 * _MARGIN
    for point in range(len(points)):
        jacobian = jacobians[int(points[point, 1]) // CELL_SIZE, int(points[point, 0]) // CELL_SIZE]
        affine = (_F(1) + jacobian[0], jacobian[2], jacobian[1], _F(1) + jacobian[3])
        x, y = scale * targets[point, 0], scale * targets[point, 1]
        area = affine[0] * affine[3] - affine[1] * affine[2]
        stretch = max(abs(affine[0]) + abs(affine[1]), abs(affine[2]) + abs(affine[3]))
        if not (area > 0.15 and stretch < 3.5 and 3 < x < width - 3 and 3 < y < height - 3):
            continue
        column, row = int(scale * points[point, 0]), int(scale * points[point, 1])
        energy, xx, xy, yy, gain_dx, gain_dy = _read_template(first, column, row, words, scratch)
        if energy < _AREA * _MIN_CONTRAST**2:
            continue
        # Marginalise the gain: a shift that resembles a change of contrast is unobservable.
        xx, xy, yy = xx - gain_dx * gain_dx / energy, xy - gain_dx * gain_dy / energy, yy - gain_dy * gain_dy / energy
        damping = 0.01 * (xx + yy) + 1e-3
        inverse_det = 1 / ((xx + damping) * (yy + damping) - xy * xy)

        # The template is centred on an integer pixel, so compensate for the point's sub-pixel offset.
        offset_x, offset_y = scale * points[point, 0] - column - 0.5, scale * points[point, 1] - row - 0.5
        shift_x = _MARGIN - 0.5 - affine[0] * offset_x - affine[1] * offset_y
        shift_y = _MARGIN - 0.5 - affine[2] * offset_x - affine[3] * offset_y
        for iteration in range(7):
            patch_energy, product, product_x, product_y = _correlate_patch(
                flat, stride, _F(x + shift_x), _F(y + shift_y), affine, words, scratch
            )
            gain = np.sqrt(energy / (max(patch_energy, 0.0) + 1e-6))
            correlation = gain * product / energy
            if iteration > 1 and correlation < _MIN_EARLY_CORRELATION:
                break
            error_x, error_y = gain * product_x - correlation * gain_dx, gain * product_y - correlation * gain_dy
            step_x = ((yy + damping) * error_x - xy * error_y) * inverse_det
            step_y = ((xx + damping) * error_y - xy * error_x) * inverse_det
            x -= affine[0] * step_x + affine[1] * step_y
            y -= affine[2] * step_x + affine[3] * step_y
            if not (3 < x < width - 3 and 3 < y < height - 3):
                break
            # Measure the step in the Hessian's metric, because motion along an edge changes nothing.
            if xx * step_x**2 + 2 * xy * step_x * step_y + yy * step_y**2 < tolerance**2 * (xx + yy):
                if correlation > _MIN_CORRELATION:
                    a, b, c = _compute_whiteners(xx, xy, yy, 2 * max(1 - correlation, 0.0) * energy / _AREA, affine)
                    rows[point, 0], rows[point, 1] = x / scale, y / scale
                    rows[point, 2], rows[point, 3], rows[point, 4] = a, b, c
                break
    return rows


@inline_kernel
def _read_template(
    image: np.ndarray, column: int, row: int, words: np.ndarray, scratch: np.ndarray
) -> tuple[float, ...]:
    """Store the zero-mean patch and its gradients in `scratch`, and return the sums of their pairwise products."""
    for i in range(_SIDE):
        v, left = np.uint64(row + i + _MARGIN - _RADIUS), column + _MARGIN - _RADIUS
        for j in range(_SIDE):
            words[i * _SIDE + j] = image[v, np.uint64(left + j)]
            words[_LANES + i * _SIDE + j] = image[v - np.uint64(1), np.uint64(left + j - 1)]
    mean = mean_x = mean_y = _F(0)
    for k in range(_LANES):
        quad, upper_left = words[k], words[_LANES + k]
        value = scratch[_TEMPLATE + k] = _read_byte(quad, 0)
        dx = scratch[_GRAD_X + k] = _F(0.5) * (_read_byte(quad, 1) - _read_byte(upper_left, 2))
        dy = scratch[_GRAD_Y + k] = _F(0.5) * (_read_byte(quad, 2) - _read_byte(upper_left, 1))
        weight = _LANE_MASK[k] * _F(1 / _AREA)
        mean, mean_x, mean_y = mean + weight * value, mean_x + weight * dx, mean_y + weight * dy
    energy = xx = xy = yy = gain_dx = gain_dy = _F(0)
    for k in range(_LANES):
        value = scratch[_TEMPLATE + k] = _LANE_MASK[k] * (scratch[_TEMPLATE + k] - mean)
        dx = scratch[_GRAD_X + k] = _LANE_MASK[k] * (scratch[_GRAD_X + k] - mean_x)
        dy = scratch[_GRAD_Y + k] = _LANE_MASK[k] * (scratch[_GRAD_Y + k] - mean_y)
        energy, gain_dx, gain_dy = energy + value * value, gain_dx + dx * value, gain_dy + dy * value
        xx, xy, yy = xx + dx * dx, xy + dx * dy, yy + dy * dy
    return float(energy), np.float64(xx), np.float64(xy), np.float64(yy), float(gain_dx), float(gain_dy)


@inline_kernel
def _correlate_patch(
    flat: np.ndarray,
    stride: int,
    x: np.float32,
    y: np.float32,
    affine: tuple[np.float32, ...],
    words: np.ndarray,
    scratch: np.ndarray,
) -> tuple[np.floating, ...]:
    """Return the energy of the patch at (x, y), and its dot products with the template and its gradients."""
    for k in range(_LANES):
        u = x + affine[0] * _OFFSET_X[k] + affine[1] * _OFFSET_Y[k]
        v = y + affine[2] * _OFFSET_X[k] + affine[3] * _OFFSET_Y[k]
        left, top = np.int32(u), np.int32(v)
        scratch[_FRACTION_X + k], scratch[_FRACTION_Y + k] = u - _F(left), v - _F(top)
        words[_LANES + k] = top * stride + left
    for k in range(_LANES):
        words[k] = flat[words[_LANES + k]]
    centre = _read_byte(words[_AREA // 2], 0)  # subtracted first, to keep the squares' precision
    total = squares = product = product_x = product_y = _F(0)
    for k in range(_LANES):
        quad, fraction_x = words[k], scratch[_FRACTION_X + k]
        upper = _read_byte(quad, 0) + fraction_x * (_read_byte(quad, 1) - _read_byte(quad, 0))
        lower = _read_byte(quad, 2) + fraction_x * (_read_byte(quad, 3) - _read_byte(quad, 2))
        value = _LANE_MASK[k] * (upper + scratch[_FRACTION_Y + k] * (lower - upper) - centre)
        total, squares, product = total + value, squares + value * value, product + value * scratch[_TEMPLATE + k]
        product_x, product_y = product_x + value * scratch[_GRAD_X + k], product_y + value * scratch[_GRAD_Y + k]
    return squares - total * total / _AREA, product, product_x, product_y


@scalar_kernel
def _compute_whiteners(
    xx: float, xy: float, yy: float, variance: float, affine: tuple[np.float32, ...]
) -> tuple[float, float, float]:
    """Return a match's whiteners, from its structure tensor (xx, xy, yy), residual variance and `affine` shape."""
    # Aliasing gives a straight edge a spurious gradient along itself, which is subtracted.
    mean, half_gap = (xx + yy) / 2, np.sqrt(((xx - yy) / 2) ** 2 + xy * xy) + 1e-9
    bias = min(_ALIASING_FRACTION * (mean + half_gap), 0.99 * (mean - half_gap)) / (2 * half_gap)
    xx, xy, yy = xx - bias * (mean + half_gap - xx), xy + bias * xy, yy - bias * (mean + half_gap - yy)
    xx, yy = xx + 1e-3, yy + 1e-3
    noise = _ERROR_INFLATION * (variance + _SENSOR_NOISE) / max(xx * yy - xy * xy, 1e-6)
    p, q, r, s = affine
    variance_x = noise * (yy * p * p - 2 * xy * p * q + xx * q * q) + _MIN_SIGMA**2
    variance_y = max(noise * (yy * r * r - 2 * xy * r * s + xx * s * s), 0.0) + _MIN_SIGMA**2
    shear = noise * (yy * p * r - xy * (p * s + q * r) + xx * q * s) / variance_y
    a = 1 / np.sqrt(max(variance_x - shear**2 * variance_y, _MIN_SIGMA**2))
    return a, -a * shear, 1 / np.sqrt(variance_y)
