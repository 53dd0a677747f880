"""Inpaint holes with patches of the surrounding image: Wexler's iteration (2007), with PatchMatch's search (2009)."""

import cv2
import numpy as np

from ugg4d.geometry.projection import find_nearest_known
from ugg4d.geometry.viewport import resize_image
from ugg4d.imaging.morphology import compute_distance_to, dilate_mask, interpolate_push_pull
from ugg4d.runtime.array_types import Float32, Image, Int32, Map, Mask, UInt8
from ugg4d.runtime.kernels import inline_kernel, kernel

_RADIUS = 3
_SIDE = 2 * _RADIUS + 1
_CHANNELS = 5
"""Red, green, blue and texture energy, which are synthesised, and log disparity, which only guides."""
_DISPARITY_WEIGHT = 100.0
"""Grey levels per unit of log disparity. This term keeps foreground texture out of the background."""
_ENERGY_WEIGHT = 1.3
"""Without texture energy as a feature, the iteration converges on the smoothest patches."""
_DISTANCE_COST = 2e4
"""The cost of a patch from one image side away, in squared grey levels. It favours the hole's surroundings."""
_HOLE_WEIGHT = 0.25
"""The matching weight of a synthesised pixel, relative to a known one."""
_SMOOTH_WEIGHT = 0.3
"""The pull towards the interpolated colours of the hole's border, which stops conspicuous patches from spreading."""
_COHERENCE = 0.7
"""A patch that does not continue a neighbour's must cut the cost by this factor, or one patch would be tiled."""
_MIN_LEVEL_SIDE, _ITERATIONS = 120, 4


def inpaint_by_patches(image: Image, disparity: Map, hole: Mask, known: Mask, source: Mask) -> Image | None:
    """Return `image` with `hole` filled by patches from within `source` that continue the `known` pixels.

    The other arrays may be smaller than `image`. Returns None if `source` contains no patch.
    """
    colour = resize_image(image, hole.shape[::-1]).astype(np.float32)
    grey = cv2.cvtColor(colour, cv2.COLOR_RGB2GRAY)
    gradient = cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones((2, 2)))
    interior = (~dilate_mask(hole, 1)).astype(np.float32)
    energy = _ENERGY_WEIGHT * cv2.blur(gradient * interior, (5, 5)) / (cv2.blur(interior, (5, 5)) + 0.05)
    values = interpolate_push_pull(np.dstack([colour, energy]), known)
    np.copyto(values, np.dstack([colour, energy]), where=~hole[..., None])
    features = np.dstack([values, _DISPARITY_WEIGHT * np.log(disparity)]).astype(np.float32)
    if (offsets := _estimate_offsets(features, hole, known, source)) is None:
        return None
    result = image.copy()
    _copy_patches(image, offsets, hole.view(np.uint8), result)
    return result


def _estimate_offsets(features: np.ndarray, hole: Mask, known: Mask, source: Mask) -> np.ndarray | None:
    """Return [h,w,2]: the (x, y) offset to each patch's best match, solved from coarse to fine."""
    window = np.ones((_SIDE, _SIDE), np.uint8)
    allowed = cv2.erode(source.view(np.uint8), window, borderValue=0)
    if not allowed.any():
        return None
    size, coarse_offsets = hole.shape[::-1], None
    if min(size) >= _MIN_LEVEL_SIDE and compute_distance_to(~hole).max() > _RADIUS:
        half = (size[0] // 2, size[1] // 2)
        fractions = (resize_image(mask * np.uint8(255), half) for mask in (hole, known, source))
        masks = (fraction > limit for fraction, limit in zip(fractions, (0, 250, 160), strict=True))
        coarse_features = np.dstack([resize_image(features[..., :4], half), resize_image(features[..., 4], half)])
        coarse_offsets = _estimate_offsets(coarse_features, *masks)
    nearest = np.argwhere(allowed)[find_nearest_known(allowed.view(bool))][..., ::-1]
    offsets = (nearest - np.indices(hole.shape)[::-1].transpose(1, 2, 0)).astype(np.int32, order="C")
    initial = offsets if coarse_offsets is None else 2 * cv2.resize(coarse_offsets, size, interpolation=0)
    weight = np.where(hole, _HOLE_WEIGHT, known).astype(np.float32)
    vote_weight = np.float32(1.3) ** -compute_distance_to(known).clip(0, 100)
    targets = np.argwhere(cv2.dilate(hole.view(np.uint8), window)).astype(np.int32, order="C")
    pad = [(_RADIUS, _RADIUS)] * 2
    padded = np.pad(features, [*pad, (0, 0)], "edge")
    padded_weight = np.repeat(np.pad(weight, pad), _CHANNELS, 1)
    _adopt_offsets(initial, allowed, offsets)
    for iteration in range(_ITERATIONS):
        if iteration or coarse_offsets is not None:
            _vote_features(padded, features, offsets, targets, vote_weight, hole.view(np.uint8))
        _search_patches(padded.reshape(len(padded), -1), padded_weight, allowed, targets, iteration, offsets)
    return offsets


@inline_kernel
def _is_allowed(allowed: np.ndarray, y: int, x: int) -> bool:
    return 0 <= y < allowed.shape[0] and 0 <= x < allowed.shape[1] and allowed[y, x] > 0


@kernel
def _adopt_offsets(
    initial: Int32[np.ndarray, "h w 2"], allowed: UInt8[np.ndarray, "h w"], offsets: Int32[np.ndarray, "h w 2"]
) -> None:
    for y in range(allowed.shape[0]):
        for x in range(allowed.shape[1]):
            if _is_allowed(allowed, y + initial[y, x, 1], x + initial[y, x, 0]):
                offsets[y, x, 0], offsets[y, x, 1] = initial[y, x, 0], initial[y, x, 1]


@kernel
def _search_patches(
    features: Float32[np.ndarray, "h+6 C*(w+6)"],
    weight: Float32[np.ndarray, "h+6 C*(w+6)"],
    allowed: UInt8[np.ndarray, "h w"],
    targets: Int32[np.ndarray, "P 2"],
    iteration: int,
    offsets: Int32[np.ndarray, "h w 2"],
) -> None:
    """Improve each target's offset from those of its two preceding neighbours, and from random perturbations."""
    height, width = allowed.shape
    step, state = 1 - 2 * (iteration % 2), iteration + 1
    for index in range(len(targets)):
        y, x = targets[index if step > 0 else len(targets) - 1 - index]
        best_cost, radius = np.float32(1e30), max(height, width) // 2
        for trial in range(7):
            row = min(max(y - step * (trial == 1), 0), height - 1)
            column = min(max(x - step * (trial == 2), 0), width - 1)
            dx, dy = np.int64(offsets[row, column, 0]), np.int64(offsets[row, column, 1])
            if trial > 2:
                state = (state * 48271) % 2147483647
                dx, dy = dx + state % (2 * radius + 1) - radius, dy + (state >> 12) % (2 * radius + 1) - radius
                radius = radius // 4 + 1
                best_cost *= np.float32(_COHERENCE if trial == 3 else 1)
            is_repeated = trial > 0 and dx == offsets[y, x, 0] and dy == offsets[y, x, 1]
            if is_repeated or not _is_allowed(allowed, y + dy, x + dx):
                continue
            cost = np.float32(_DISTANCE_COST * (dx * dx + dy * dy) / (height * width))
            for i in range(_SIDE):
                target, weights = features[y + i, _CHANNELS * x :], weight[y + i, _CHANNELS * x :]
                candidate = features[y + dy + i, _CHANNELS * (x + dx) :]
                for j in range(_CHANNELS * _SIDE):
                    cost += weights[j] * (candidate[j] - target[j]) ** 2
                if cost >= best_cost:
                    break
            if cost < best_cost:
                best_cost, offsets[y, x, 0], offsets[y, x, 1] = cost, dx, dy


@kernel
def _vote_features(
    features: Float32[np.ndarray, "h+6 w+6 C"],
    smooth: Float32[np.ndarray, "h w C"],
    offsets: Int32[np.ndarray, "h w 2"],
    targets: Int32[np.ndarray, "P 2"],
    weight: Float32[np.ndarray, "h w"],
    hole: UInt8[np.ndarray, "h w"],
) -> None:
    """Set each pixel of `hole` to the weighted mean of the patches that overlap it, mixed with `smooth`."""
    height, width = hole.shape
    for y, x in targets:
        if not hole[y, x]:
            continue
        red = green = blue = energy = total = np.float32(0)
        for row in range(max(y - 2, y % 2), min(y + 3, height), 2):
            for column in range(max(x - 2, x % 2), min(x + 3, width), 2):
                vote = weight[row, column]
                v, u = y + _RADIUS + offsets[row, column, 1], x + _RADIUS + offsets[row, column, 0]
                red, green = red + vote * features[v, u, 0], green + vote * features[v, u, 1]
                blue, energy, total = blue + vote * features[v, u, 2], energy + vote * features[v, u, 3], total + vote
        for c, voted in enumerate((red, green, blue, energy)):
            features[y + _RADIUS, x + _RADIUS, c] = voted / total + _SMOOTH_WEIGHT * (smooth[y, x, c] - voted / total)


@kernel
def _copy_patches(
    image: UInt8[np.ndarray, "H W 3"],
    offsets: Int32[np.ndarray, "h w 2"],
    hole: UInt8[np.ndarray, "h w"],
    result: UInt8[np.ndarray, "H W 3"],
) -> None:
    """Fill `hole` at the image's resolution, by interpolating between the patches of every second cell."""
    height, width = hole.shape
    scale_y, scale_x = image.shape[0] / height, image.shape[1] / width
    for y in range(image.shape[0]):
        cell_y = (y + 0.5) / scale_y
        for x in range(image.shape[1]):
            cell_x = (x + 0.5) / scale_x
            if not hole[int(cell_y), int(cell_x)]:
                continue
            red = green = blue = 0.5
            # The ramp is steeper than linear, as the mean of several patches has less contrast.
            fraction_y, fraction_x = (
                min(max(1.5 * (cell_y / 2 % 1) - 0.25, 0), 1),
                min(max(1.5 * (cell_x / 2 % 1) - 0.25, 0), 1),
            )
            for i in range(2):
                for j in range(2):
                    row, column = (
                        min(2 * (int(cell_y) // 2 + i), height - 1),
                        min(2 * (int(cell_x) // 2 + j), width - 1),
                    )
                    weight = abs(1 - i - fraction_y) * abs(1 - j - fraction_x)
                    v = min(max(y + round(offsets[row, column, 1] * scale_y), 0), image.shape[0] - 1)
                    u = min(max(x + round(offsets[row, column, 0] * scale_x), 0), image.shape[1] - 1)
                    red, green = red + weight * image[v, u, 0], green + weight * image[v, u, 1]
                    blue += weight * image[v, u, 2]
            result[y, x, 0], result[y, x, 1], result[y, x, 2] = red, green, blue
