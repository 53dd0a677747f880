"""Two-view geometry: the relative pose of two frames from their matches."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from ugg4d.geometry.poses import invert_poses, make_cross_matrix, make_poses, normalise_vectors, project_to_rotation
from ugg4d.geometry.projection import compute_pixel_rays, project_points
from ugg4d.matching.matches import Matches
from ugg4d.runtime.array_types import Flags, Float, Intrinsics, Pixels, Points, Pose

MIN_TWO_VIEW_MATCHES = 16

_MIN_DISPLACEMENT, _MATCH_NOISE = 0.15, 1.0  # pixels
_MAX_VOTE_PARALLAX = 20.0  # pixels
_LOG_FOCAL_SIGMA = 0.1
_NOISE_LEVELS = np.geomspace(8, 1, 8).tolist() + [1.0] * 6
_DIFFERENCE_STEP = 1e-6


@dataclass(frozen=True)
class TwoView:
    """A relative pose with both cameras' intrinsics. Each field may have leading batch axes."""

    pose: Pose
    """From the source camera's frame to the target's."""
    source: Intrinsics
    target: Intrinsics

    @property
    def rotation(self) -> Float[np.ndarray, "*B 3 3"]:
        return self.pose[..., :3, :3]

    @property
    def direction(self) -> Points:
        """The unit translation, or 0."""
        return normalise_vectors(self.pose[..., :3, 3])

    @property
    def median_intrinsics(self) -> tuple[Intrinsics, Intrinsics]:
        return np.median(self.source, axis=0), np.median(self.target, axis=0)

    def reverse(self) -> "TwoView":
        return TwoView(invert_poses(self.pose), self.target, self.source)

    def __getitem__(self, index: int | slice | tuple) -> "TwoView":
        return TwoView(self.pose[index], self.source[index], self.target[index])


def has_parallax(matches: Matches, source: Intrinsics, target: Intrinsics) -> bool:
    """Return whether the matches move, and a fifth of them fit no pure rotation at any focal length."""
    sample = matches.subsample(300)
    if np.median(np.linalg.norm(sample.target - sample.source, axis=1)) < _MIN_DISPLACEMENT:
        return False

    def compute_residual(log_factor: float) -> np.ndarray:
        return _compute_rotation_residual(sample, _scale_focal(source, log_factor), _scale_focal(target, log_factor))

    log_factor = 0.0
    for step in (1, 1 / 3, 1 / 9, 1 / 27, 1 / 81):
        log_factor = min(log_factor + step * np.array([-2 / 3, 0, 2 / 3]), key=lambda z: np.median(compute_residual(z)))
    return bool(np.percentile(compute_residual(log_factor), 80) > _MATCH_NOISE)


def run_ransac(estimator: Callable, first: Pixels, second: Pixels, *settings: object) -> tuple[np.ndarray, Flags]:
    """Return the matrix and inlier mask from an OpenCV RANSAC `estimator`; no inliers if it fails."""
    try:
        matrix, inliers = estimator(first, second, *settings)
    except cv2.error:  # no point has moved, or every sample is degenerate
        matrix = None
    return (np.eye(3), np.zeros(len(first), bool)) if matrix is None else (matrix, inliers[:, 0] > 0)


def estimate_essential_pose(
    matches: Matches, source: Intrinsics, target: Intrinsics, threshold: float = 1.0, *, quick: bool = False
) -> TwoView | None:
    """Run five-point RANSAC with `threshold` in pixels: plain as in the paper, or locally optimised if `quick`."""
    if len(matches) < MIN_TWO_VIEW_MATCHES:
        return None
    sample = matches.subsample(6000)
    first, second = compute_pixel_rays(sample.source, source), compute_pixel_rays(sample.target, target)
    method, trials = (cv2.USAC_DEFAULT, 200) if quick else (cv2.RANSAC, 1000)
    settings = np.eye(3), method, 0.999, threshold / source[0, 0], trials
    essential, inlier_mask = run_ransac(cv2.findEssentialMat, first[:, :2], second[:, :2], *settings)
    if not inlier_mask.any():
        return None
    *rotations, direction = cv2.decomposeEssentialMat(essential[:3])
    # Unlike triangulation, this disambiguates the two rotations even without a baseline.
    rotation = max(rotations, key=lambda matrix: ((first[inlier_mask] @ matrix.T) * second[inlier_mask]).sum())
    return _resolve_cheirality(sample[inlier_mask], TwoView(make_poses(rotation, direction[:, 0]), source, target))


def estimate_homography_poses(
    matches: Matches, source: Intrinsics, target: Intrinsics, threshold: float
) -> list[TwoView]:
    """Decompose a homography, if one fits most matches. The sign of each translation is ambiguous."""
    first, second = compute_pixel_rays(matches.source, source)[:, :2], compute_pixel_rays(matches.target, target)[:, :2]
    settings = cv2.USAC_DEFAULT, threshold / target[0, 0], None, 50
    homography, inlier_mask = run_ransac(cv2.findHomography, first, second, *settings)
    if inlier_mask.mean() < 0.5:
        return []
    _, rotations, translations, _ = cv2.decomposeHomographyMat(homography, np.eye(3))
    poses = make_poses(np.array(rotations), np.array(translations)[..., 0])[::2]
    poses = poses[np.isfinite(poses).all((1, 2))]
    # OpenCV returns the homography itself as the rotation if it is orthonormal to within 1e-3.
    poses[:, :3, :3] = project_to_rotation(poses[:, :3, :3])
    return [TwoView(pose, source, target) for pose in poses]


def refine_two_view(matches: Matches, initial: TwoView) -> TwoView:
    """Minimise a robust Sampson error by Gauss-Newton from each of [S] `initial`, and return the best result."""
    precision = np.array([1, 1, 1, 1, 1, 1, 1 / _LOG_FOCAL_SIGMA**2])
    perturbations = np.vstack([np.zeros(7), _DIFFERENCE_STEP * np.eye(7)])
    update = np.zeros((len(initial.pose), 7))
    for noise in _NOISE_LEVELS:
        perturbed = _apply_update(initial[:, None], update[:, None] + perturbations)
        errors = compute_sampson_error(matches, perturbed) / noise
        error, jacobian = errors[:, :1], (errors[:, 1:] - errors[:, :1]) / _DIFFERENCE_STEP
        weighted = jacobian / (1 + error**2) ** 2
        gradient = weighted @ error.swapaxes(1, 2) + (precision * update)[..., None]
        update -= np.linalg.solve(weighted @ jacobian.swapaxes(1, 2) + np.diag(precision), gradient)[..., 0]
    solved = _apply_update(initial, update)
    squared = (compute_sampson_error(matches, solved) / noise) ** 2
    cost = (squared / (1 + squared)).sum(1) + precision[-1] * update[:, -1] ** 2
    best = int(cost.argmin())
    return _resolve_cheirality(matches[squared[best] < 4], solved[best])


def compute_sampson_error(matches: Matches, two_view: TwoView) -> Float[np.ndarray, "*B N"]:
    """Return the signed Sampson distance, in pixels."""
    essential = make_cross_matrix(two_view.direction) @ two_view.rotation
    fundamental = np.linalg.inv(two_view.target).swapaxes(-1, -2) @ essential @ np.linalg.inv(two_view.source)
    source, target = (np.vstack([pixels.T, np.ones(len(pixels))]) for pixels in (matches.source, matches.target))
    lines, source_lines = fundamental @ source, fundamental.swapaxes(-1, -2)[..., :2, :] @ target
    gradient_norm = np.square(lines[..., :2, :]).sum(-2) + np.square(source_lines).sum(-2)
    return (lines * target).sum(-2) / np.sqrt(gradient_norm + 1e-30)


def decompose_flow(matches: Matches, two_view: TwoView) -> tuple[np.ndarray, np.ndarray]:
    """Return each source pixel's projection at infinite depth, and its derivative with respect to inverse depth."""
    far = compute_pixel_rays(matches.source, two_view.source) @ (two_view.target @ two_view.rotation).T
    epipole = two_view.target @ two_view.direction
    z = np.maximum(far[:, 2:], 1e-3)
    at_infinity = far[:, :2] / z
    return at_infinity, (epipole[:2] - at_infinity * epipole[2]) / z


def _resolve_cheirality(inliers: Matches, two_view: TwoView) -> TwoView:
    """Choose the sign of the translation that puts `inliers` in front of the cameras.

    Votes are weighted by parallax: the sign of a distant point follows the rotation's error, not the translation.
    """
    at_infinity, derivative = decompose_flow(inliers, two_view)
    parallax = ((inliers.target - at_infinity) * normalise_vectors(derivative)).sum(1)
    votes = parallax.clip(-_MAX_VOTE_PARALLAX, _MAX_VOTE_PARALLAX).sum()
    direction = np.copysign(1, votes) * two_view.direction
    return TwoView(make_poses(two_view.rotation, direction), two_view.source, two_view.target)


def _compute_rotation_residual(matches: Matches, source: Intrinsics, target: Intrinsics) -> Float[np.ndarray, " N"]:
    """Return the reprojection errors of a robustly fitted pure rotation."""
    first, second = compute_pixel_rays(matches.source, source), compute_pixel_rays(matches.target, target)
    weight = 1 / (np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1))
    distance = np.zeros(len(matches))
    for _ in range(5):
        robust_weight = weight / (1 + (distance / (np.median(distance) + 0.1)) ** 2) ** 2
        rotation = project_to_rotation((second.T * robust_weight) @ first)
        distance = np.linalg.norm(project_points(first @ rotation.T, target) - matches.target, axis=1)
    return distance


def _apply_update(two_view: TwoView, update: Float[np.ndarray, "*B 7"]) -> TwoView:
    """Apply `update`: 3 Cayley rotation parameters, 3 of translation, and a log focal factor."""
    skew = make_cross_matrix(update[..., :3] / 2)
    rotation = np.linalg.solve(np.eye(3) - skew, np.eye(3) + skew) @ two_view.rotation
    pose = make_poses(rotation, two_view.direction + update[..., 3:6])
    return TwoView(pose, _scale_focal(two_view.source, update[..., 6]), _scale_focal(two_view.target, update[..., 6]))


def _scale_focal(intrinsics: Intrinsics, log_factor: np.ndarray | float) -> Intrinsics:
    return intrinsics * np.exp(np.multiply.outer(log_factor, [1, 1, 0]))[..., None, :]
