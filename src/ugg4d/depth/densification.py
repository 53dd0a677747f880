"""Fusion of a keyframe's predicted depth with its triangulated points, each weighted by its uncertainty.

The prediction has accurate outlines and smooth surfaces, but errors that vary slowly across each surface. The points
have independent errors, and outliers. So the points estimate a correction of the prediction, from coarse to fine.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from ugg4d.geometry.alignment import compute_depth_ratio
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.projection import make_pixel_centres, resize_depth, resize_sparse_depth
from ugg4d.imaging.filters import blur_edge_aware, compute_edge_distances, compute_local_range, interpolate_edge_aware
from ugg4d.imaging.morphology import compute_distance_to
from ugg4d.matching.patch_tracking import CELL_SIZE
from ugg4d.runtime.array_types import Float32, Image, Indices, Map, Mask, Pixels, Series
from ugg4d.runtime.kernels import kernel
from ugg4d.sfm.bundle.problem import Problem, Solution, State


class _Scale(NamedTuple):
    radius: float
    """In pixels at map size."""
    tolerance: float
    """In log depth: the expected error of the coarser estimate. A point with a larger residual is downweighted."""
    prior_weight: float
    """Of a zero correction, relative to one accurate point in every cell."""


_SCALES = (_Scale(60, 0.12, 1e-4), _Scale(20, 0.06, 2e-3), _Scale(8, 0.04, 0.1))
_GLOBAL_TOLERANCE, _GLOBAL_PRIOR_WEIGHTS = 0.15, np.array([1e-4, 6e-3, 6e-3, 6e-3])
_DISTANCE_PER_GREY_LEVEL, _DISTANCE_PER_LOG_DEPTH = 0.25, 300.0  # pixels
_MIN_POINT_SIGMA = 0.04  # in log depth; errors of the cameras do not average out between neighbouring points
_MIN_INFORMATION = 20.0  # with less, a point's depth is mostly its prior's
_MIN_MATCH_COST = 0.5
_MAX_SCATTER, _SCATTER_PRIOR_WEIGHT = 0.1, 0.02
_MIN_DEPTH_RATIO = 0.2  # a point's error is magnified in a view that is much nearer to it
_EDGE_TOLERANCE, _SURFACE_TOLERANCE = 0.07, 0.15  # in log depth
_MOTION_MARGIN = 3.0  # pixels; the patch of a point this near a moving object overlaps it
_MOTION_RADIUS, _MOTION_TOLERANCE = 20.0, 0.07
_HOLE_RADIUS, _HOLE_PRIOR_WEIGHT = 6.0, 1e-3
_CELL_AREA = (CELL_SIZE // 2) ** 2  # pixels at map size


class Measurements(NamedTuple):
    """Triangulated points in one view."""

    positions: Pixels
    """At map size."""
    log_depth: Series
    variance: Series
    weight: Series
    """From 0 to 1. It is low for a large `variance`, and for a point that contradicts its neighbours."""


class _Points(NamedTuple):
    pixels: Indices
    """Flat indices into the map."""
    residual: Series
    """Triangulated minus predicted log depth."""
    variance: Series
    weight: Series
    """From 0 to 1."""

    def compute_robust_weights(self, error: Series, tolerance: float) -> Series:
        return self.weight / (1 + np.square(error) / (self.variance + tolerance**2))


def align_prior(problem: Problem, state: State, keyframe: int, prior: Map) -> Map:
    """Return the log inverse of the predicted depth `prior`, corrected by `state.alignment`."""
    pixels, log_inverse_depth = 2 * make_pixel_centres((prior.shape[1], prior.shape[0])), -np.log(prior)
    basis = problem.compute_alignment_basis(keyframe, pixels, log_inverse_depth)
    return log_inverse_depth + np.tensordot(state.alignment[keyframe].astype(np.float32), basis, 1)


def read_measurements(problem: Problem, solution: Solution, keyframe: int, prior: Map, moving: Mask) -> Measurements:
    """Return the keyframe's points. Those in the `moving` mask are omitted, as their parallax includes its motion."""
    positions, information = problem.graph.points[keyframe] / 2, solution.information[keyframe]
    pixels, log_depth = _to_flat_indices(positions, prior), -solution.state.log_inverse_depth[keyframe]
    variance = compute_noise_factor(solution) ** 2 / np.maximum(information, 1e-9)
    weight = (information > _MIN_INFORMATION) / (1 + variance / _MIN_POINT_SIGMA**2)
    if moving.any():
        weight *= compute_distance_to(moving).take(pixels) > _MOTION_MARGIN
    grids = np.array([log_depth, log_depth - np.log(prior.take(pixels)), np.sqrt(weight)], np.float32)
    grids = grids[:, : prior.size // _CELL_AREA].reshape(3, 2 * len(prior) // CELL_SIZE, -1)
    weight[: grids[0].size] *= _compute_neighbour_support(np.pad(grids, ((0, 0), (2, 2), (2, 2)))).ravel()
    return Measurements(*(values[weight > 0] for values in (positions, log_depth, variance, weight)))


def compute_noise_factor(solution: Solution) -> float:
    """Return by how much blur, rolling shutter and lens errors raise the points' sigma above its nominal value."""
    return max(float(solution.mean_cost), _MIN_MATCH_COST)


def transfer_measurements(points: Measurements, source: Camera, target: Camera) -> Measurements:
    """Return those `points` of `source` that are within the image of `target`, which includes occluded ones."""
    homogeneous = np.column_stack([points.positions, np.ones_like(points.log_depth), np.exp(-points.log_depth)])
    projected = homogeneous @ source.compute_transfer_matrix(target)[:3].T
    ratio = projected[:, 2].clip(1e-6)
    moved = points._replace(positions=projected[:, :2] / ratio[:, None], log_depth=points.log_depth + np.log(ratio))
    inside = ((moved.positions >= 0) & (moved.positions < target.size)).all(1) & (ratio > _MIN_DEPTH_RATIO)
    return Measurements(*(values[inside] for values in moved))


def densify_depth(
    prior: Map,
    prior_sigma: Map | float,
    colour: Image,
    moving: Mask,
    views: Sequence[Measurements],
    noise_factor: float,
) -> tuple[Map, Map]:
    """Return `prior` corrected by the points of `views`, which have its scale, and the sigma of its log depth.

    The sigma is the scatter of the points on each surface, and `prior_sigma` where there are none.
    """
    log_prior, (positions, log_depth, variance, weight) = np.log(prior), map(np.concatenate, zip(*views, strict=True))
    if not len(pixels := _to_flat_indices(positions, prior)):
        return prior, np.full_like(prior, prior_sigma)
    # A patch that spans a depth edge is matched at the depth of either side.
    weight /= len(views) * (1 + np.square(compute_local_range(log_prior, 2).take(pixels) / _EDGE_TOLERANCE))
    points = _Points(pixels, log_depth - log_prior.take(pixels), variance, weight * ~moving.take(pixels))
    correction = _fit_global_correction(log_prior, points)
    if moving.any():
        # A shadow or a missed limb moves with the object. Near it, a large residual is motion, not a measurement.
        distance, error = (
            compute_distance_to(moving).take(points.pixels),
            points.residual - correction.take(points.pixels),
        )
        tolerance = _MOTION_TOLERANCE * np.exp(np.minimum(np.square(distance / _MOTION_RADIUS), 9))
        points = points._replace(weight=points.weight / (1 + (error / tolerance) ** 4))
    distances = compute_edge_distances(colour, log_prior, _DISTANCE_PER_GREY_LEVEL, _DISTANCE_PER_LOG_DEPTH)

    def blur_points(values: Series, weights: Series, radius: float) -> Sequence[Map]:
        sums = [
            np.bincount(pixels, _CELL_AREA * x, prior.size).reshape(prior.shape) for x in (weights * values, weights)
        ]
        return cv2.split(blur_edge_aware(np.dstack(sums), distances, radius))

    for radius, tolerance, prior_weight in _SCALES:
        error = points.residual - correction.take(pixels)
        total, density = blur_points(error, points.compute_robust_weights(error, tolerance), radius)
        correction += total / (density + prior_weight * noise_factor)
    total, density = blur_points(np.minimum(np.abs(error), _MAX_SCATTER), points.weight, radius)
    sigma = (total + _SCATTER_PRIOR_WEIGHT * prior_sigma) / (density + _SCATTER_PRIOR_WEIGHT)
    return prior * np.exp(correction), np.where(moving, prior_sigma, sigma)


def complete_depth(given: Map, estimate: Map, colour: Image) -> Map:
    """Fill the holes of `given` with `estimate`, scaled to be continuous at their borders."""
    if (given > 0).all():
        return given
    small = resize_sparse_depth(given, (estimate.shape[1], estimate.shape[0]))
    estimate = estimate * np.float32(compute_depth_ratio(estimate, small))
    offsets = np.log(np.where(small > 0, small, estimate) / estimate)
    weights, distances = (small > 0).astype(np.float32), compute_edge_distances(colour, np.log(estimate))
    change, _ = interpolate_edge_aware(offsets, weights, distances, _HOLE_RADIUS, _HOLE_PRIOR_WEIGHT)
    return np.where(given > 0, given, resize_depth(estimate * np.exp(change), (given.shape[1], given.shape[0])))


def _to_flat_indices(positions: Pixels, like: Map) -> Indices:
    return positions.astype(int) @ (1, like.shape[1])


def _fit_global_correction(log_prior: Map, points: _Points) -> Map:
    """Fit a scale, a depth range and two tilts by reweighted ridge regression."""
    contrast = (log_prior - np.median(log_prior[::4, ::4])).clip(-1.5, 1.5)
    x, y = np.meshgrid(*(np.linspace(-0.5, 0.5, side, dtype=np.float32) for side in log_prior.shape[::-1]))
    basis = np.stack([np.ones_like(contrast), contrast, x, y])
    design, coefficients = basis.reshape(len(basis), -1)[:, points.pixels], np.zeros(len(basis))
    ridge = np.diag(_GLOBAL_PRIOR_WEIGHTS) * log_prior.size / _CELL_AREA
    for _ in range(4):
        weighted = design * points.compute_robust_weights(points.residual - coefficients @ design, _GLOBAL_TOLERANCE)
        coefficients = np.linalg.solve(weighted @ design.T + ridge, weighted @ points.residual)
    return np.tensordot(coefficients.astype(np.float32), basis, 1)


@kernel
def _compute_neighbour_support(grids: Float32[np.ndarray, "3 rows+4 columns+4"]) -> Float32[np.ndarray, "rows columns"]:
    """Return each point's agreement with its neighbours, from 0 to 1, to suppress mismatches along epipolar lines.

    `grids` holds the points' log depth, its residual and their weight, padded with two zeros on each side.
    """
    support = np.empty((grids.shape[1] - 4, grids.shape[2] - 4), np.float32)
    for y in range(support.shape[0]):
        for x in range(support.shape[1]):
            log_depth, residual = grids[0, y + 2, x + 2], grids[1, y + 2, x + 2]
            agreeing = total = -grids[2, y + 2, x + 2]
            for i in range(5):
                for j in range(5):
                    difference = min(abs(grids[0, y + i, x + j] - log_depth), abs(grids[1, y + i, x + j] - residual))
                    agreeing += grids[2, y + i, x + j] / (
                        np.float32(1) + difference * difference * np.float32(_SURFACE_TOLERANCE**-2)
                    )
                    total += grids[2, y + i, x + j]
            support[y, x] = min(agreeing / (total + 1) / 0.35, 1) ** 2
    return support
