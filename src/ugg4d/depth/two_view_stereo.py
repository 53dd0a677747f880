"""Wide-baseline stereo for two photos: measure depth where they overlap, and extrapolate the correction.

Predicted depth has the right shapes at the wrong distances. Warping by it first removes most of the viewpoint change,
so that patches can be matched across baselines too wide for optical flow.
"""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from ugg4d.depth.mvs.costs import MAX_COST, compute_cost_volume
from ugg4d.depth.mvs.depth_fusion import blend_depths
from ugg4d.depth.mvs.disparity_search import compute_parallax_rates, search_band
from ugg4d.geometry.posed_image import PosedImage, Reprojection
from ugg4d.geometry.projection import make_pixel_centres
from ugg4d.imaging.filters import compute_edge_distances, interpolate_edge_aware
from ugg4d.runtime.array_types import Image, Map
from ugg4d.runtime.threads import threaded_map

_BASELINES = np.geomspace(0.02, 4, 110)
"""The baselines to try, in median depths."""
_DEFAULT_FOCAL = 0.7
"""As a fraction of the image's longer side."""
_SCALE_PIXELS = 7000
_LEVELS = ((10_000, 0.9, 4.0), (30_000, 0.35, 2.5), (120_000, 0.15, 1.5))
"""For each level: the pixel count, the relative disparity range and the smoothness weight."""
_MIN_LABELS, _MAX_LABELS = 64, 256
_MIN_CONFIDENCE = 0.003
_HALF_WEIGHT_DENSITY = 0.25
_HALF_SUPPORT = 0.05
_SIGMA_PER_LOG_DISPARITY = 0.1

_MATCHED_SIGMA, _UNMATCHED_SIGMA = 0.015, 0.15
"""The expected error of log disparity."""
_MATCHED_PIXELS = 0.5


class _StereoMatch(NamedTuple):
    """A photo, and the result of the disparity search on its downsampled copy."""

    photo: PosedImage
    small: PosedImage
    offsets: Map
    distinctness: Map
    reprojection: Reprojection


def estimate_pair_depth(first: PosedImage, second: PosedImage) -> list[PosedImage] | None:
    """Return both photos with refined disparity, or None if too little matches. The input disparity's scale is free."""
    first, second = (
        replace(view, disparity=view.disparity ** _compute_relief_exponent(view)) for view in (first, second)
    )
    candidates = list(threaded_map(lambda pair: _find_candidate_scales(*pair), [(first, second), (second, first)]))
    for level in _LEVELS:
        matches = [
            list(threaded_map(partial(_match_photo, others[0], *level), photos))
            for photos, others in zip(candidates, candidates[::-1], strict=True)
        ]
        pair = max(product(*matches), key=lambda pair: np.prod([side.mean() for side in _compute_confidences(*pair)]))
        confidences = _compute_confidences(*pair)
        lower, higher = sorted(confidence.mean() for confidence in confidences)
        if lower == 0 or higher < _MIN_CONFIDENCE:
            return None
        corrections, supports = zip(*map(_interpolate_offsets, pair, confidences), strict=True)
        candidates = [[match.photo.scale_disparity(change)] for match, change in zip(pair, corrections, strict=True)]
    parallax = _compute_median_parallax(pair[0].small, pair[1].small)
    sigma = min(_MATCHED_SIGMA, _MATCHED_PIXELS / parallax)
    return [_attach_uncertainty(photo, support, sigma) for [photo], support in zip(candidates, supports, strict=True)]


def _compute_relief_exponent(photo: PosedImage) -> float:
    """The model assumes about `_DEFAULT_FOCAL`, so at longer focal lengths it exaggerates the relative depth range."""
    return min(1.0, _DEFAULT_FOCAL * max(photo.camera.size) / float(photo.camera.intrinsics[0, 0]))


def _find_candidate_scales(photo: PosedImage, other: PosedImage) -> list[PosedImage]:
    """Return `photo` at up to three disparity scales: the prominent peaks of its photo-consistency with `other`."""
    baseline = np.linalg.norm(photo.camera.c2w[:3, 3] - other.camera.c2w[:3, 3])
    log_factors = np.log(_BASELINES / baseline / np.median(photo.disparity))
    source, target = photo.downsample(_SCALE_PIXELS), _clear_disparity(other.downsample(_SCALE_PIXELS))
    scores = np.array([[_compute_photo_consistency(source.scale_disparity(factor), target) for factor in log_factors]])
    blur = partial(cv2.GaussianBlur, scores, (0, 0), borderType=cv2.BORDER_REPLICATE)
    prominence = blur(1.5) - blur(15)
    is_peak = prominence == cv2.dilate(prominence, np.ones((1, 21)))
    peaks = [index for index in np.argsort(-prominence[0]) if is_peak[0, index]]
    secondary = [index for index in peaks[1:3] if prominence[0, index] > prominence.max() / 3]
    return [photo.scale_disparity(log_factors[index]) for index in (peaks[0], *secondary)]


def _clear_disparity(photo: PosedImage) -> PosedImage:
    """Zero the disparity, because depth of unknown scale cannot predict occlusion."""
    return replace(photo, disparity=np.zeros_like(photo.disparity))


def _compute_photo_consistency(photo: PosedImage, other: PosedImage) -> float:
    """Return the fraction of `photo` that is textured and matches `other` at its current disparity."""
    jumps = np.zeros((2, *photo.disparity.shape), np.int16)
    costs = compute_cost_volume(photo, [other], photo.disparity, 1, jumps)[..., 0]
    grey = photo.grey
    variance = cv2.blur(grey * grey, (5, 5)) - np.square(cv2.blur(grey, (5, 5)))
    return float((np.maximum(1 - costs / (0.5 * MAX_COST), 0) ** 2 * variance / (variance + 30)).mean())


def _match_photo(
    other: PosedImage, max_pixels: int, search_range: float, smoothness: float, photo: PosedImage
) -> _StereoMatch:
    small, other = photo.downsample(max_pixels), _clear_disparity(other.downsample(max_pixels))
    label_count = int(np.clip(2.5 * search_range * _compute_median_parallax(small, other), _MIN_LABELS, _MAX_LABELS))
    steps = small.disparity * (2 * search_range / label_count)
    disparity, distinctness = search_band(small, [other], steps, label_count, smoothness)
    reprojection = replace(small, disparity=disparity).reproject(other.camera)
    return _StereoMatch(photo, small, np.log(disparity / small.disparity), distinctness, reprojection)


def _compute_median_parallax(photo: PosedImage, other: PosedImage) -> float:
    """Return the median distance, in pixels of `other`, between a point's projection and its point at infinity."""
    return float(np.median(compute_parallax_rates(photo, other.camera)) * np.median(photo.disparity))


def _compute_confidences(first: _StereoMatch, second: _StereoMatch) -> tuple[Map, Map]:
    return _compute_confidence(first, second), _compute_confidence(second, first)


def _compute_confidence(source: _StereoMatch, target: _StereoMatch) -> Map:
    """Return values from 0 to 1, high where a match is distinct, left-right consistent and similar in chroma."""
    forward, backward = source.reprojection, target.reprojection
    error = np.linalg.norm(forward.sample(backward.pixels) - make_pixel_centres(source.small.camera.size), axis=-1)
    confidence = source.distinctness * np.exp(-np.square(error / 1.5)) * forward.inside
    change = _compute_chroma(source.small.image) - _compute_chroma(forward.sample(target.small.image))
    change -= (change * confidence[..., None]).sum((0, 1)) / (confidence.sum() + 1e-6)  # white balance
    return confidence * np.exp(-np.square(change / 0.12).sum(-1))


def _compute_chroma(image: Image) -> np.ndarray:
    brightness = np.log(cv2.blur(image, (3, 3)) + np.float32(30))
    return brightness - brightness.mean(-1, keepdims=True)


def _interpolate_offsets(match: _StereoMatch, confidence: Map) -> tuple[Map, Map]:
    """Return a dense log-disparity correction and its support: a linear trend plus edge-aware residuals."""
    log_disparity, offsets = np.log(match.small.disparity), match.offsets
    trend = _fit_trend(log_disparity, offsets, confidence)
    weights = confidence / (1 + np.square((offsets - trend) / 0.2))
    distances, radius = compute_edge_distances(match.small.image, log_disparity), np.sqrt(log_disparity.size) / 22
    residual, support = interpolate_edge_aware(offsets - trend, weights, distances, radius, 0.01)
    # Dense matches are used directly, which preserves outlines and thin structures.
    density = np.minimum(cv2.GaussianBlur(confidence, (0, 0), 2), 2 * confidence)
    interpolated = np.exp(trend + residual)
    mixed = blend_depths(interpolated, np.exp(offsets), density / (density + _HALF_WEIGHT_DENSITY))
    return cv2.medianBlur(np.log(mixed), 3), support


def _fit_trend(log_disparity: Map, offsets: Map, confidence: Map) -> Map:
    """Fit a robust line to `offsets` against `log_disparity`. Noise biases the slope down, so it is clamped at 0."""
    centred = log_disparity - np.average(log_disparity, weights=confidence)
    weights, slope = confidence, 0.0
    for _ in range(4):
        intercept = np.average(offsets - slope * centred, weights=weights)
        variance = np.average(np.square(centred), weights=weights) + 0.02
        slope = max(np.average(centred * (offsets - intercept), weights=weights) / variance, 0)
        trend = (intercept + slope * centred).astype(np.float32)
        weights = confidence / (1 + np.abs(offsets - trend) / 0.05)
    return trend


def _attach_uncertainty(photo: PosedImage, support: Map, matched_sigma: float) -> PosedImage:
    """Set `log_sigma`: high where `support` is low, and highest in front of the matched surfaces."""
    log_disparity = np.log(cv2.resize(photo.disparity, support.shape[::-1], interpolation=cv2.INTER_AREA))
    front = np.quantile(log_disparity, 0.8, weights=support, method="inverted_cdf")
    unmatched = 1 / (1 + np.square(support / _HALF_SUPPORT))
    prior_sigma = _UNMATCHED_SIGMA + _SIGMA_PER_LOG_DISPARITY * np.maximum(log_disparity - front, 0)
    return replace(photo, log_sigma=matched_sigma + unmatched * prior_sigma * _compute_relief_exponent(photo))
