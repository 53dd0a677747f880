"""Estimate a shot's up vector by maximum likelihood from its surfaces, line segments and camera poses.

Each cue is a mixture of an inlier model and a uniform outlier term, so no single cue can overrule the others.
Errors within a cue are strongly correlated, so it is weighted as a few observations however many it has.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from ugg4d.fusion.point_cloud import RgbdFrame
from ugg4d.geometry.gravity_alignment import Direction
from ugg4d.geometry.poses import normalise_vectors
from ugg4d.geometry.projection import compute_depth_normals, compute_pixel_rays, unproject_depth
from ugg4d.geometry.vanishing_points import detect_line_segments
from ugg4d.runtime.array_types import Float, Points, Poses, Series
from ugg4d.runtime.subsampling import sample_uniform_indices

type Cue = Callable[[Points], Series]
"""Maps [N,3] candidate up vectors to their log-likelihoods."""

_PATCH_SIDE = 4
_MAX_PATCHES, _MAX_LINES = 1200, 500
_SURFACE_WEIGHT, _LINE_WEIGHT = 4.0, 12.0
_DIRECTION_COUNT, _CANDIDATE_COUNT = 1200, 30
_DAMPING = 1.5
_MODE_RADIUS = np.radians(15)


@dataclass(frozen=True)
class SurfacePatches:
    """Small patches of static surface, in the world frame."""

    points: Points
    normals: Points
    camera_centres: Points
    """The centre of the camera that observed each patch."""

    @staticmethod
    def from_views(views: Sequence[RgbdFrame]) -> "SurfacePatches":
        parts = []
        for view in views:
            width, height = (max(side // _PATCH_SIDE, 3) for side in view.camera.size)
            camera = view.camera.resize(size := (width, height))
            # Averaging disparity, unlike depth or normals, preserves the slope of a noisy plane.
            depth = 1 / cv2.resize(1 / np.maximum(view.depth, 1e-12), size, interpolation=cv2.INTER_AREA)
            fully_static = cv2.resize(view.static_mask * np.uint8(255), size, interpolation=cv2.INTER_AREA) == 255
            interior = cv2.erode(fully_static.view(np.uint8), np.ones((3, 3), np.uint8)).view(bool)
            rotation, centre = camera.c2w[:3, :3], camera.c2w[:3, 3]
            points, normals = (
                compute(depth, camera.intrinsics)[interior] @ rotation.T
                for compute in (unproject_depth, compute_depth_normals)
            )
            parts.append((points + centre, normals, np.broadcast_to(centre, points.shape)))
        points, normals, centres = map(np.concatenate, zip(*parts, strict=True))
        return SurfacePatches(points=points, normals=normals, camera_centres=centres)


def estimate_up(structure_cues: Sequence[Cue], other_cues: Sequence[Cue]) -> Direction | None:
    """Return the most likely up vector, or None if less than half of the probability mass lies near it.

    `structure_cues` peak on all three axes of a room, and a peak's sharpness says little about which axis is up.
    So they are damped while the axis is selected, and have full weight while it is refined.
    """

    def sum_cues(cues: Sequence[Cue], ups: Points) -> Series:
        return np.sum([cue(ups.astype(np.float32)) for cue in cues], axis=0)

    sphere = _sample_fibonacci_sphere(_DIRECTION_COUNT)
    structure_scores = sum_cues(structure_cues, sphere)
    scores = sum_cues(other_cues, sphere) + _DAMPING * np.arcsinh(structure_scores / _DAMPING)
    likelihoods = np.exp(scores - scores.max())
    candidates = sphere[np.argsort(-scores)[:_CANDIDATE_COUNT]]
    masses = (candidates @ sphere.T > np.cos(_MODE_RADIUS)) @ likelihoods / likelihoods.sum()
    if masses.max() < 0.5:
        return None
    start = sphere[(likelihoods * (sphere @ candidates[masses.argmax()] > np.cos(_MODE_RADIUS))).argmax()]
    return _refine_direction(lambda ups: sum_cues([*structure_cues, *other_cues], ups), start)


def compute_peak_contrast(cues: Sequence[Cue], up: Direction, degrees: float) -> float:
    """Return the minimum decrease in the log-likelihood of `cues` when `up` is tilted by `degrees`."""
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    tilts = np.column_stack([np.cos(angles), np.sin(angles)]) @ np.linalg.svd(up[None])[2][1:]
    ups = np.vstack([up, normalise_vectors(up + np.radians(degrees) * tilts)]).astype(np.float32)
    scores = np.sum([cue(ups) for cue in cues], axis=0)
    return float(scores[0] - scores[1:].max())


def build_surface_cue(patches: SurfacePatches) -> Cue:
    """Build the cue that most surfaces are floors or walls, and few are ceilings."""
    normals = patches.normals[sample_uniform_indices(len(patches.normals), _MAX_PATCHES)].astype(np.float32)
    weight = _SURFACE_WEIGHT * min(len(patches.normals) / 200, 1) / max(len(normals), 1)

    def score(ups: Points) -> Series:
        cosines = ups @ normals.T
        prior = np.where(cosines > 0, np.float32(0.3), np.float32(0.02))  # floor, ceiling
        horizontal_density = prior * _compute_spherical_density(np.abs(cosines), 6)
        return weight * np.log(0.33 + horizontal_density + 0.35 * 2 * _compute_student_density(cosines, 6)).sum(1)

    return score


def build_line_cue(views: Sequence[RgbdFrame]) -> Cue:
    """Build the cue that many line segments are vertical, and so point at the vanishing point of up."""
    endpoints = np.concatenate([_find_segment_rays(view) for view in views])
    lengths = np.linalg.norm(endpoints[:, 0] - endpoints[:, 1], axis=1)
    endpoints = endpoints[np.argsort(-lengths)[:_MAX_LINES]].astype(np.float32)
    plane_normals = normalise_vectors(np.cross(endpoints[:, 0], endpoints[:, 1]))
    midpoints = normalise_vectors(endpoints.sum(1))
    weight = _LINE_WEIGHT / max(len(endpoints), 30)

    def score(ups: Points) -> Series:
        residuals = ups @ plane_normals.T / np.sqrt(np.maximum(1 - np.square(ups @ midpoints.T), 1e-4))
        return weight * np.log(0.75 + 0.25 * np.pi * _compute_student_density(residuals, 1)).sum(1)

    return score


def build_orientation_cue(c2w: Poses) -> Cue:
    """Build the cue that camera roll is near a multiple of 90 degrees, and pitch is more often down than up."""
    right, down, forward = c2w[sample_uniform_indices(len(c2w), 32), :3, :3].transpose(2, 0, 1).astype(np.float32)
    # Cameras with similar headings count as one observation.
    heading_weights = 1 / np.exp((right @ right.T - 1) / np.radians(25) ** 2).sum(1)

    def compute_densities(x_axis: Points, y_axis: Points, ups: Points) -> tuple[np.ndarray, np.ndarray]:
        roll, pitch = ups @ x_axis.T, np.arctan2(ups @ forward.T, -ups @ y_axis.T)
        pitch_modes = ((0.64, -5, 14), (0.28, -35, 20), (0.06, 25, 15), (0.01, -90, 8))  # weight, mean, sigma
        densities = [
            weight * _compute_gaussian_density(pitch - np.radians(mean), sigma) for weight, mean, sigma in pitch_modes
        ]
        return (
            2 * (0.6 * _compute_student_density(roll, 2) + 0.4 * _compute_student_density(roll, 10)),
            0.01 + 2 * np.pi * np.sum(densities, axis=0),
        )

    def score(ups: Points) -> Series:
        orientations = ((0.94, right, down), (0.02, down, -right), (0.02, -down, right), (0.01, -right, -down))
        rolls, pitches = np.array(
            [compute_densities(x_axis, y_axis, ups) for _, x_axis, y_axis in orientations]
        ).swapaxes(0, 1)
        weights = np.array([weight for weight, *_ in orientations])[:, None, None]
        joint, roll = (np.log(0.01 + (weights * density).sum(0)) for density in (rolls * pitches, rolls))
        # An orbiting camera keeps its pitch, so pitch counts as one observation.
        return roll @ heading_weights + (joint - roll).mean(1)

    return score


def build_path_cue(c2w: Poses, scene_depth: float) -> Cue:
    """Build the cue that a camera mostly keeps its height, if its path is long relative to `scene_depth`."""
    variances, axes = np.linalg.eigh(np.cov(c2w[:, :3, 3].T / scene_depth, bias=True))
    weights = np.minimum(variances[1:] / 0.2**2, 1)

    def score(ups: Points) -> Series:
        slopes = ups @ axes[:, 1:]
        density = 0.4 * _compute_student_density(slopes, 2) + 0.4 * _compute_student_density(slopes, 12)
        return np.log(0.2 + 2 * density) @ weights

    return score


def build_measurement_cue(up: Direction, sigma_degrees: float) -> Cue:
    return lambda ups: np.log(1e-3 + _compute_spherical_density(ups @ up, sigma_degrees))


def _find_segment_rays(view: RgbdFrame) -> Float[np.ndarray, "N 2 3"]:
    """Return the world-frame rays through the endpoints of the long line segments on static pixels."""
    endpoints = detect_line_segments(view.image)
    x, y = endpoints.mean(1).astype(int).clip(0, np.array(view.camera.size) - 1).T
    # The borders of the image and of masks are vertical in the image whatever the camera's roll.
    interior = cv2.erode(view.motion_free_mask.view(np.uint8), np.ones((5, 5), np.uint8), borderValue=0)
    rays = compute_pixel_rays(endpoints[interior[y, x] > 0], view.camera.intrinsics)
    return normalise_vectors(rays) @ view.camera.c2w[:3, :3].T


def _refine_direction(score: Cue, start: Direction) -> Direction:
    steps = np.mgrid[-2:3, -2:3].reshape(2, -1).T
    for degrees in (3, 1.5, 0.7, 0.3, 0.1):
        candidates = normalise_vectors(start + np.radians(degrees) * steps @ np.linalg.svd(start[None])[2][1:])
        start = candidates[score(candidates).argmax()]
    return start


def _sample_fibonacci_sphere(count: int) -> Points:
    """Return `count` unit vectors, distributed evenly over the sphere."""
    z, azimuth = 1 - (2 * np.arange(count) + 1) / count, np.arange(count) * np.pi * (3 - 5**0.5)
    return np.column_stack([np.sqrt(1 - z * z) * np.cos(azimuth), np.sqrt(1 - z * z) * np.sin(azimuth), z])


def _compute_gaussian_density(angles: np.ndarray, sigma_degrees: float) -> np.ndarray:
    sigma = float(np.radians(sigma_degrees))
    return np.exp(-0.5 * np.square(angles / sigma)) / (2.5066 * sigma)


def _compute_student_density(sines: np.ndarray, sigma_degrees: float) -> np.ndarray:
    """Return the density of small angles under Student's t distribution with three degrees of freedom."""
    sigma = float(np.radians(sigma_degrees))
    return 0.3676 / sigma / np.square(1 + sines * sines / (3 * sigma**2))


def _compute_spherical_density(cosines: np.ndarray, sigma_degrees: float) -> np.ndarray:
    """Return the equivalent heavy-tailed density of directions, relative to the uniform density on the sphere."""
    variance = float(np.radians(sigma_degrees)) ** 2
    falloff = 1 + (1 - cosines) / (2 * variance)
    return 2 / variance / (falloff * falloff * falloff)
