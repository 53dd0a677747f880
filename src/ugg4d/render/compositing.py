"""Sample textures at the output's resolution, given their disparities and weights at a lower one."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from ugg4d.geometry.camera import Camera
from ugg4d.geometry.projection import EDGE_RATIO
from ugg4d.render.blend import Blend
from ugg4d.render.layer import Layer
from ugg4d.runtime.array_types import Float32, Image, Map, UInt8
from ugg4d.runtime.kernels import inline_kernel, kernel

_BAND_ROWS = 48
_MIN_SKIPPED_CELLS = 16
_UNIT_GAIN = np.ones((1, 1, 3), np.float32)


@dataclass(frozen=True)
class TextureLayer:
    """Its maps cover the output's frame at any resolution."""

    texture: Image
    """With three channels it is added to the earlier layers. With a fourth, its opacity, it is drawn over them."""
    camera: Camera
    disparity: Map
    weight: Map
    gain: Float32[np.ndarray, "h w 3"] | None = None

    @staticmethod
    def from_layer(layer: Layer, camera: Camera, weight: Map, gain: np.ndarray | None = None) -> "TextureLayer":
        texture = layer.surface.get_texture(camera.intrinsics[0, 0])
        # Interpolated weights reach one cell into the holes.
        disparity = np.where(layer.disparity > 0, layer.disparity, cv2.dilate(layer.disparity, None))
        return TextureLayer(texture, layer.surface.view.camera, disparity, weight, gain)

    @staticmethod
    def from_image(image: Image, camera: Camera, weight: Map) -> "TextureLayer":
        """Wrap an `image` that already shows the view of `camera`."""
        return TextureLayer(image, camera, np.ones_like(weight), weight)


def composite_blend(blend: Blend, camera: Camera, filler: Image, filler_weight: Map, *overlays: TextureLayer) -> Image:
    """Render `blend` at the size of `camera`, mixed with the low-resolution `filler`, and draw `overlays` over it."""
    layers = [
        TextureLayer.from_layer(layer, camera, weight * (1 - filler_weight), gain)
        for layer, weight, gain in zip(blend.layers, blend.weights, blend.gains, strict=True)
    ]
    return composite_layers([*layers, TextureLayer.from_image(filler, camera, filler_weight), *overlays], camera)


def composite_layers(layers: Sequence[TextureLayer], camera: Camera) -> Image:
    """Warp each texture backwards into `camera`, in bands of rows and only where its weight is positive."""
    width, height = camera.size
    image = np.empty((height, width, 3), np.uint8)
    transfers = [np.float32(camera.compute_transfer_matrix(x.camera.resize_like(x.texture))) for x in layers]
    # Bilinear sampling takes half the time, and suffices for the layers that contribute less.
    main = max(layers, key=lambda layer: layer.weight[::4, ::4].sum())
    for top in range(0, height, _BAND_ROWS):
        band = np.zeros(image[top : top + _BAND_ROWS].shape, np.float32)
        for layer, transfer in zip(layers, transfers, strict=True):
            gain = _UNIT_GAIN if layer.gain is None else layer.gain
            interpolation = cv2.INTER_CUBIC if layer is main or layer.texture.shape[2] == 4 else cv2.INTER_LINEAR
            for left, right in _find_weighted_columns(layer.weight, top / height, (top + len(band)) / height, width):
                texels = np.empty((2, len(band), right - left), np.float32)
                _compute_texels(layer.disparity, transfer, left, top, width, height, texels)
                colour = cv2.remap(layer.texture, *texels, interpolation, borderMode=cv2.BORDER_REPLICATE)
                _accumulate_colour(colour, layer.weight, gain, left, top, height, band)
        cv2.convertScaleAbs(band, image[top : top + _BAND_ROWS])
    return image


@kernel
def _find_weighted_columns(
    weight: Float32[np.ndarray, "h w"], top: float, bottom: float, width: int
) -> list[tuple[int, int]]:
    """Return the ranges of output columns that have weight between two fractions of the height."""
    totals, scale = np.zeros(weight.shape[1], np.float32), width / weight.shape[1]
    for y in range(max(int(top * len(weight)) - 1, 0), min(int(bottom * len(weight)) + 2, len(weight))):
        for x in range(len(totals)):
            totals[x] += weight[y, x]
    ranges, first, last = [], -1, -1
    for x in range(len(totals) + _MIN_SKIPPED_CELLS + 1):
        if x < len(totals) and totals[x] > 0:
            first, last = x if first < 0 else first, x
        elif first >= 0 and x - last > _MIN_SKIPPED_CELLS:
            ranges.append((max(int((first - 1) * scale), 0), min(int((last + 2) * scale) + 1, width)))
            first = -1
    return ranges


@inline_kernel
def _locate_cells(start: int, count: int, size: int, cell_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, for `count` pixels from `start`, the two cells to interpolate between and the second's fraction."""
    first, second = np.empty(count, np.uint32), np.empty(count, np.uint32)
    fractions = np.empty(count, np.float32)
    for i in range(count):
        position = max((start + i + 0.5) * cell_count / size - 0.5, 0.0)
        first[i], second[i], fractions[i] = int(position), min(int(position) + 1, cell_count - 1), position % 1
    return first, second, fractions


@kernel
def _compute_texels(
    disparity: Float32[np.ndarray, "h w"],
    transfer: Float32[np.ndarray, "3 4"],
    left: int,
    top: int,
    width: int,
    height: int,
    texels: Float32[np.ndarray, "2 rows columns"],
) -> None:
    """Project a box of output pixels into a texture. `disparity` is interpolated, but stays a step at depth edges."""
    row_count, column_count = texels.shape[1:]
    above, below, row_fractions = _locate_cells(top, row_count, height, disparity.shape[0])
    before, after, fractions = _locate_cells(left, column_count, width, disparity.shape[1])
    values, half = np.empty(column_count, np.float32), np.float32(0.5)
    for y in range(row_count):
        upper, lower, fraction = disparity[above[y]], disparity[below[y]], row_fractions[y]
        for x in range(column_count):
            a, b, c, d = upper[before[x]], upper[after[x]], lower[before[x]], lower[after[x]]
            first, second = a + fraction * (c - a), b + fraction * (d - b)
            value = first + fractions[x] * (second - first)
            low, high = min(min(a, b), min(c, d)), max(max(a, b), max(c, d))
            step = high if value > half * (low + high) else low
            values[x] = step if high > np.float32(EDGE_RATIO) * low else value
        v = np.float32(top + y) + half
        to_x = transfer[0, 0], transfer[0, 1] * v + transfer[0, 2], transfer[0, 3]
        to_y = transfer[1, 0], transfer[1, 1] * v + transfer[1, 2], transfer[1, 3]
        to_z = transfer[2, 0], transfer[2, 1] * v + transfer[2, 2], transfer[2, 3]
        xs, ys = texels[0, y], texels[1, y]
        for x in range(column_count):
            u = np.float32(np.int32(left + x)) + half
            scale = np.float32(1) / max(to_z[0] * u + to_z[1] + to_z[2] * values[x], np.float32(1e-3))
            xs[x] = (to_x[0] * u + to_x[1] + to_x[2] * values[x]) * scale - half
            ys[x] = (to_y[0] * u + to_y[1] + to_y[2] * values[x]) * scale - half


@kernel
def _accumulate_colour(
    colour: UInt8[np.ndarray, "rows columns C"],
    weight: Float32[np.ndarray, "h w"],
    gain: Float32[np.ndarray, "h2 w2 3"],
    left: int,
    top: int,
    height: int,
    band: Float32[np.ndarray, "rows W 3"],
) -> None:
    row_count, column_count, channel_count = colour.shape
    above, below, row_fractions = _locate_cells(top, row_count, height, weight.shape[0])
    before, after, fractions = _locate_cells(left, column_count, band.shape[1], weight.shape[1])
    gain_above, gain_below, gain_row_fractions = _locate_cells(top, row_count, height, gain.shape[0])
    gain_before, gain_after, gain_fractions = _locate_cells(left, column_count, band.shape[1], gain.shape[1])
    for y in range(row_count):
        weights = weight[above[y]] + row_fractions[y] * (weight[below[y]] - weight[above[y]])
        gains = gain[gain_above[y]] + gain_row_fractions[y] * (gain[gain_below[y]] - gain[gain_above[y]])
        for x in range(column_count):
            alpha = weights[before[x]] + fractions[x] * (weights[after[x]] - weights[before[x]])
            if alpha == 0:
                continue
            kept, column = np.float32(1), np.uint64(left + x)
            if channel_count == 4:
                alpha *= colour[y, x, 3] * np.float32(1 / 255)
                kept -= alpha
            for c in range(3):
                first, second = gains[gain_before[x], c], gains[gain_after[x], c]
                value = np.float32(colour[y, x, c]) * (first + gain_fractions[x] * (second - first))
                band[y, column, c] = kept * band[y, column, c] + alpha * value
