"""The cost volume of a view against its sources, over a band of disparities around a prior surface.

Windows follow the prior surface: they share its slant, and end at its discontinuities.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from ugg4d.geometry.posed_image import PosedImage
from ugg4d.matching.patch_tracking import pack_quads
from ugg4d.runtime.array_types import Float, Image, Map, UInt8
from ugg4d.runtime.kernels import inline_kernel, kernel

MAX_COST = 255
_RADIUS = 2
_TAPS = 2 * _RADIUS + 1
_COLOUR_SCALE = 40.0
_NOISE_VARIANCE = 4.0
"""In squared grey levels. A window with less variance is textureless."""
_BRIGHTNESS_COST, _BRIGHTNESS_RANGE = 0.12, 30.0
_OUT_OF_VIEW_COST, _OUT_OF_VIEW_WEIGHT = 0.55, 0.1
_OCCLUSION_SCALE = 0.07
"""A source's weight halves where its own surface is nearer by this fraction."""
_VIEW_SELECTION_COST = 0.6
"""A source whose cost at a pixel is well above this is downweighted there, as it is probably occluded."""


def compute_cost_volume(
    view: PosedImage, sources: Sequence[PosedImage], steps: Map, label_count: int, jumps: Float[np.ndarray, "2 H W"]
) -> UInt8[np.ndarray, "H W K"]:
    """Return the cost of each label k, which is the disparity `view.disparity + (k - label_count // 2) * steps`.

    `jumps` is nonzero where the surface is discontinuous between a pixel and its left or its upper neighbour.
    """
    transfers = np.array([view.camera.compute_transfer_matrix(source.camera) for source in sources], np.float32)
    sizes = np.array([source.camera.size for source in sources], np.int32)
    starts = np.cumsum([0, *sizes.prod(1)])
    greys, visibilities = zip(*(_prepare_source(view, source) for source in sources), strict=True)
    rounded = (np.pad((grey + 0.5).clip(0, 255).astype(np.uint8), (0, 1), "edge") for grey in greys)
    quads = np.concatenate([pack_quads(grey).ravel() for grey in rounded])
    windows, visible = (view.grey - np.float32(128), view.image, jumps), np.stack(visibilities)
    return _sweep_labels(*windows, view.disparity, steps, label_count, transfers, sizes, starts, quads, visible)


def _prepare_source(view: PosedImage, source: PosedImage) -> tuple[Map, Map]:
    """Return the grey image of `source` at the exposure of `view`, and a visibility weight per pixel of `view`."""
    small = view.downsample(view.disparity.size // 9)
    reprojection = small.reproject(source.camera)
    nearer = np.maximum(reprojection.sample(source.disparity) / reprojection.disparity - 1, 0)
    visible = 1 / (1 + np.square(nearer / _OCCLUSION_SCALE))
    covisible = reprojection.inside & (visible > 0.5)
    gain = np.median(((small.grey + 4) / (reprojection.sample(source.grey) + 4))[covisible]) if covisible.any() else 1
    return source.grey * gain, cv2.resize(np.maximum(visible, 0.1), view.camera.size)


@kernel
def _sweep_labels(
    grey: Map,
    colour: Image,
    jumps: np.ndarray,
    base: Map,
    steps: Map,
    label_count: int,
    transfers: np.ndarray,
    sizes: np.ndarray,
    starts: np.ndarray,
    quads: np.ndarray,
    visible: np.ndarray,
) -> np.ndarray:
    """Compute costs row by row, keeping `_TAPS` rows of each warped source in a ring buffer."""
    height, width = grey.shape
    costs = np.empty((height, width, label_count), np.uint8)
    warped = np.zeros((len(transfers), label_count, _TAPS, width), np.float32)
    in_view = np.zeros(warped.shape, np.uint8)
    reference = np.zeros((_TAPS, width), np.float32)
    indices, fractions = np.empty(width, np.uint32), np.empty((2, width), np.float32)
    weights_y, weights_x = np.empty((_TAPS, width), np.float32), np.empty((_TAPS, width), np.float32)
    columns = np.zeros((3, width + 2 * _RADIUS), np.float32)
    reference_moments, source_moments = np.empty((3, width), np.float32), np.empty((3, width), np.float32)
    sums = np.empty((2, width), np.float32)
    row_costs = np.empty((label_count, width), np.uint8)
    for newest in range(height + _RADIUS):
        if newest < height:
            slot = newest % _TAPS
            reference[slot] = grey[newest]
            for s in range(len(transfers)):
                image = quads[starts[s] : starts[s + 1]]
                for k in range(label_count):
                    label = np.float32(k - label_count // 2)
                    row_in_view = in_view[s, k, slot]
                    _project_row(transfers[s], sizes[s], newest, base, steps, label, indices, fractions, row_in_view)
                    _sample_bilinear(image, indices, fractions, warped[s, k, slot])
        if newest < _RADIUS:
            continue
        y = newest - _RADIUS
        _compute_window_weights(colour, jumps, y, weights_y, weights_x)
        _compute_moments(reference, reference, weights_y, weights_x, columns, reference_moments)
        for k in range(label_count):
            sums[0], sums[1] = _OUT_OF_VIEW_COST * _OUT_OF_VIEW_WEIGHT, _OUT_OF_VIEW_WEIGHT
            for s in range(len(transfers)):
                _compute_moments(reference, warped[s, k], weights_y, weights_x, columns, source_moments)
                _accumulate_cost(reference_moments, source_moments, in_view[s, k, y % _TAPS], visible[s, y], sums)
            for x in range(width):
                row_costs[k, x] = np.int32(np.float32(MAX_COST) * sums[0, x] / sums[1, x])
        for x in range(width):
            for k in range(label_count):
                costs[y, x, k] = row_costs[k, x]
    return costs


@kernel
def _project_row(
    m: np.ndarray,
    size: np.ndarray,
    y: int,
    base: Map,
    steps: Map,
    label: float,
    indices: np.ndarray,
    fractions: np.ndarray,
    in_view: np.ndarray,
) -> None:
    """Project row `y` by the transfer matrix `m`, and store pixel `indices`, subpixel `fractions` and `in_view`."""
    zero, half, v = np.float32(0), np.float32(0.5), np.float32(y + 0.5)
    a, b, c = m[0, 1] * v + m[0, 2], m[1, 1] * v + m[1, 2], m[2, 1] * v + m[2, 2]
    au, bu, cu, ad, bd, cd = m[0, 0], m[1, 0], m[2, 0], m[0, 3], m[1, 3], m[2, 3]
    stride, right, bottom = size[0], np.float32(size[0] - 1), np.float32(size[1] - 1)
    for x in range(len(indices)):
        u, d = np.float32(np.int32(x)) + half, max(base[y, x] + label * steps[y, x], zero)
        scale = np.float32(1) / max(c + cu * u + cd * d, np.float32(1e-6))
        px, py = (a + au * u + ad * d) * scale - half, (b + bu * u + bd * d) * scale - half
        cx, cy = min(max(px, zero), right), min(max(py, zero), bottom)
        column, row = np.int32(cx), np.int32(cy)
        indices[x] = row * stride + column
        fractions[0, x], fractions[1, x] = cx - np.float32(column), cy - np.float32(row)
        in_view[x] = abs(px - cx) + abs(py - cy) < half


@inline_kernel
def _extract_byte(quad: int, shift: int) -> np.float32:
    return np.float32(np.int32(quad >> shift & 255))


@kernel
def _sample_bilinear(quads: np.ndarray, indices: np.ndarray, fractions: np.ndarray, out: np.ndarray) -> None:
    for x in range(len(out)):  # the gather has its own loop, so that the next one vectorises
        indices[x] = quads[indices[x]]
    for x in range(len(out)):
        a, b = _extract_byte(indices[x], 0), _extract_byte(indices[x], 8)
        c, d = _extract_byte(indices[x], 16), _extract_byte(indices[x], 24)
        upper, lower = a + (b - a) * fractions[0, x], c + (d - c) * fractions[0, x]
        out[x] = upper + (lower - upper) * fractions[1, x] - np.float32(128)


@kernel
def _compute_window_weights(
    colour: Image, jumps: np.ndarray, y: int, weights_y: np.ndarray, weights_x: np.ndarray
) -> None:
    """Compute separable adaptive weights (after Yoon and Kweon 2006). `weights_y` is in ring-buffer order."""
    height, width = colour.shape[:2]
    for x in range(width):
        weights_y[y % _TAPS, x] = weights_x[_RADIUS, x] = 1
        sum_y = sum_x = 1.0
        for direction in (-1, 1):
            connected_y = connected_x = True
            for distance in range(1, _RADIUS + 1):
                v, u = y + direction * distance, x + direction * distance
                connected_y = connected_y and 0 <= v < height and jumps[1, v + (direction < 0), x] == 0
                connected_x = connected_x and 0 <= u < width and jumps[0, y, u + (direction < 0)] == 0
                weights_y[v % _TAPS, x] = _compute_colour_weight(colour, y, x, v, x) if connected_y else 0
                weights_x[_RADIUS + u - x, x] = _compute_colour_weight(colour, y, x, y, u) if connected_x else 0
                sum_y += weights_y[v % _TAPS, x]
                sum_x += weights_x[_RADIUS + u - x, x]
        for tap in range(_TAPS):
            weights_y[tap, x] /= sum_y
            weights_x[tap, x] /= sum_x


@inline_kernel
def _compute_colour_weight(colour: Image, y: int, x: int, v: int, u: int) -> float:
    difference = np.int32(0)
    for c in range(3):
        difference += abs(np.int32(colour[y, x, c]) - np.int32(colour[v, u, c]))
    return 1 / (1 + (difference / (3 * _COLOUR_SCALE)) ** 2)


@kernel
def _compute_moments(
    reference: np.ndarray,
    other: np.ndarray,
    weights_y: np.ndarray,
    weights_x: np.ndarray,
    columns: np.ndarray,
    out: np.ndarray,
) -> None:
    """Store each window's weighted means of `other`, of its square, and of its product with `reference`."""
    width = reference.shape[1]
    for x in range(width):
        mean = square = product = np.float32(0)
        for tap in range(_TAPS):
            weighted = weights_y[tap, x] * other[tap, x]
            mean += weighted
            square += weighted * other[tap, x]
            product += weighted * reference[tap, x]
        columns[0, x + _RADIUS], columns[1, x + _RADIUS], columns[2, x + _RADIUS] = mean, square, product
    for moment in range(3):
        for x in range(width):
            total = np.float32(0)
            for tap in range(_TAPS):
                total += weights_x[tap, x] * columns[moment, x + tap]
            out[moment, x] = total


@kernel
def _accumulate_cost(
    reference: np.ndarray, source: np.ndarray, in_view: np.ndarray, visible: np.ndarray, sums: np.ndarray
) -> None:
    """Add to `sums` the cost from two windows' moments: their difference's variance over their summed variances."""
    one, fraction = np.float32(1), np.float32(_BRIGHTNESS_COST)
    for x in range(len(in_view)):
        a, b = reference[0, x], source[0, x]
        variances = reference[1, x] - a * a + source[1, x] - b * b
        difference = (variances - np.float32(2) * (source[2, x] - a * b)) / (variances + np.float32(_NOISE_VARIANCE))
        brightness = min(abs(a - b) * np.float32(1 / _BRIGHTNESS_RANGE), one)
        cost = (one - fraction) * min(max(difference, np.float32(0)), one) + fraction * brightness
        weight = np.float32(in_view[x]) * visible[x] / (cost * cost + np.float32(_VIEW_SELECTION_COST**2))
        sums[0, x] += weight * cost
        sums[1, x] += weight
