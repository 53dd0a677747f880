"""Search along epipolar lines for a view's disparity, in a band around its current estimate."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from ugg4d.depth.mvs.costs import MAX_COST, compute_cost_volume
from ugg4d.depth.mvs.image_alignment import align_source_image
from ugg4d.depth.mvs.semi_global import match_semi_global
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.posed_image import PosedImage
from ugg4d.geometry.projection import compute_median_depth, resize_depth
from ugg4d.imaging.filters import blur_edge_aware, compute_edge_distances
from ugg4d.runtime.array_types import Int, Map

_MAX_STEP = 0.04
"""The upper limit on the disparity step per pixel of parallax, as a fraction of the median disparity."""
_SLOPE_COST, _JUMP_COST = 30, 300.0
_PRIOR_COST = 5.0
_MIN_JUMP = 1.5
"""In steps."""
_SMOOTHING_RADIUS = 1.5
_HALF_WEIGHT_PARALLAX = 3.0
"""In pixels."""


class SearchBand(NamedTuple):
    downsampling: int
    """The divisor of the pixel count."""
    label_count: int
    spacing: float
    """In pixels of parallax."""


def match_view(view: PosedImage, sources: Sequence[PosedImage], bands: Sequence[SearchBand]) -> tuple[Map, Map]:
    """Search `bands` in sequence, and return the disparity of `view` and its quality from 0 to 1."""
    prior, sources = view.disparity, [align_source_image(source, view) for source in sources]
    for band in bands:
        small, *others = (
            image.downsample(math.prod(image.camera.size) // band.downsampling) for image in (view, *sources)
        )
        small = replace(small, disparity=resize_depth(view.disparity, small.camera.size))
        rates = np.max([compute_parallax_rates(small, other.camera) for other in others], axis=0)
        step = band.spacing * min(1 / np.quantile(rates, 0.6), _MAX_STEP * compute_median_depth(prior[::4, ::4]))
        disparity, quality = search_band(small, others, np.full_like(small.disparity, step), band.label_count)
        view = replace(view, disparity=disparity)
    size = small.camera.size
    parallax = np.square(cv2.resize(rates, size) * np.maximum(disparity, cv2.resize(prior, size)))
    return disparity, quality * parallax / (parallax + _HALF_WEIGHT_PARALLAX**2)


def compute_parallax_rates(view: PosedImage, other: Camera) -> Map:
    """Return, on a coarse grid, the displacement in pixels of `other` per unit of disparity."""
    epipole = view.camera.compute_transfer_matrix(other)[:, 3].astype(np.float32)
    coarse = replace(view, disparity=cv2.resize(view.disparity, (32, 24)))
    reprojection = coarse.reproject(other)
    rates = np.linalg.norm(epipole[:2] - reprojection.pixels.clip(0, other.size) * epipole[2], axis=-1)
    return (rates * np.minimum(reprojection.disparity / coarse.disparity, 3) + 1e-20).astype(np.float32)


def search_band(
    view: PosedImage, sources: Sequence[PosedImage], steps: Map, label_count: int, smoothness: float = 1.0
) -> tuple[Map, Map]:
    """Return the best of `label_count` disparities around `view.disparity`, and its distinctness from 0 to 1.

    Each view's camera, image and disparity have the same size. `smoothness` multiplies the penalties for deviating
    from `view.disparity` and its shape.
    """
    jumps = _find_jumps(view.disparity, steps)
    costs = compute_cost_volume(view, sources, steps, label_count, jumps)
    offsets = np.arange(label_count) - label_count // 2
    label_costs = (smoothness * _PRIOR_COST * np.sqrt(abs(offsets) / (label_count // 2))).astype(np.int16)
    distances = compute_edge_distances(view.image)
    jump_costs = _SLOPE_COST + _JUMP_COST / (0.7 + 0.3 * distances) * np.where(jumps, np.float32(0.2), 1)
    labels, best_cost, mean_cost = match_semi_global(
        costs, label_costs, jumps, smoothness * jump_costs, int(smoothness * _SLOPE_COST)
    )
    quality = ((mean_cost - best_cost) / (0.25 * MAX_COST)).clip(0, 1) * (2 - best_cost / (0.3 * MAX_COST)).clip(0, 1)

    labels -= label_count // 2
    # Smooth the labels: smoothing the disparities would flatten the ends of slopes.
    distances = np.ones_like(distances) + 100 * (jumps != 0)
    distances[0, :, 1:] += np.square(np.diff(labels, axis=1))
    distances[1, 1:] += np.square(np.diff(labels, axis=0))
    weights = quality + np.float32(0.1)
    total = blur_edge_aware(np.dstack([labels * weights, weights]), distances, _SMOOTHING_RADIUS)
    disparity = view.disparity + steps * total[..., 0] / total[..., 1]
    return cv2.medianBlur(np.maximum(disparity, np.minimum(view.disparity, steps / 2)), 3), quality


def _find_jumps(disparity: Map, steps: Map) -> Int[np.ndarray, "2 H W"]:
    """Return the discontinuity, in `steps`, from each pixel's left and upper neighbour; 0 on a continuous slope."""
    jumps = np.zeros((2, *disparity.shape), np.float32)
    jumps[0, :, 1:], jumps[1, 1:] = np.diff(disparity, axis=1), np.diff(disparity, axis=0)
    jumps /= steps
    jumps -= np.stack([cv2.medianBlur(plane, 5) for plane in jumps])
    return (np.rint(jumps.clip(-999, 999)) * (abs(jumps) > _MIN_JUMP)).astype(np.int16)
