"""Camera paths: splines through keyframes, and named trajectories scaled to a view's depth range."""

from dataclasses import dataclass

import cv2
import numpy as np

from ugg4d.geometry.poses import blend_poses, make_poses, to_rotation_matrix
from ugg4d.geometry.projection import fill_depth_holes
from ugg4d.runtime.array_types import Intrinsics, Map, Points, Pose, Poses, Series, Size

_MAX_PARALLAX, _MAX_DISOCCLUSION = 0.14, 0.045
"""Limits of a lateral move, as fractions of the frame: near-far parallax, and disocclusion at depth edges."""
_IMAGE_SHIFT = 0.12
"""The image shift of a move that does not track its subject, as a fraction of the frame."""
_ORBIT_ANGLE_RANGE = np.radians([10, 15])
_NORMAL_FIELD_SIZE = 0.55
_DOLLY_FRACTION = 0.28
"""The length of a dolly move, as a fraction of the near depth."""


def interpolate_keyframe_poses(c2w: Poses, frame_count: int) -> Poses:
    """Return `frame_count` poses on a spline through the keyframes `c2w`, which are evenly spaced in time."""
    return interpolate_pose_spline(np.arange(frame_count), compute_keyframe_times(len(c2w), frame_count), c2w)


def compute_keyframe_times(keyframe_count: int, frame_count: int) -> Series:
    """Return evenly spaced keyframe times, rounded to frames unless `keyframe_count` exceeds `frame_count`."""
    times = np.linspace(0, max(frame_count - 1, 1), keyframe_count)
    return times.round() if keyframe_count <= frame_count else times


def interpolate_pose_spline(times: Series, known_times: Series, known: Poses) -> Poses:
    """Evaluate a Catmull-Rom spline (Barry-Goldman form) through the `known` poses, constant outside their range."""

    def blend(first: Pose, second: Pose, start: int, stop: int, time: float) -> Pose:
        fraction = (time - known_times[start]) / (known_times[stop] - known_times[start])
        return blend_poses(first, second, fraction)

    def evaluate_linear(index: int, time: float) -> Pose:
        return blend(known[index], known[index + 1], index, index + 1, time)

    def evaluate_quadratic(index: int, time: float) -> Pose:
        index = min(max(index, 1), len(known) - 2)
        return blend(evaluate_linear(index - 1, time), evaluate_linear(index, time), index - 1, index + 1, time)

    def evaluate_spline(time: float) -> Pose:
        index = int(np.searchsorted(known_times, time, "right")) - 1
        if time == known_times[index]:
            return known[index]
        if len(known) == 2:
            return evaluate_linear(index, time)
        return blend(evaluate_quadratic(index, time), evaluate_quadratic(index + 1, time), index, index + 1, time)

    return np.stack([evaluate_spline(time) for time in np.clip(times, known_times[0], known_times[-1])])


def interpolate_intrinsics(times: Series, known_times: Series, known: Intrinsics) -> Intrinsics:
    """Interpolate `known` linearly at `times`, constant outside `known_times`."""
    return np.apply_along_axis(lambda values: np.interp(times, known_times, values), 0, known)


@dataclass(frozen=True)
class DepthRange:
    """The depth statistics that scale a named path."""

    near: float
    subject: float
    far: float
    inverse_depth_step: float
    """The change of inverse depth across the larger depth edges."""
    field_size: float
    """The geometric mean of the image sides, in focal lengths."""

    @staticmethod
    def from_depth(depth: Map, intrinsics: Intrinsics, size: Size) -> "DepthRange":
        height, width = depth.shape
        centre = depth[height // 4 : height - height // 4, width // 4 : width - width // 4]
        near, far = np.quantile(depth[depth > 0], [0.05, 0.95])
        subject = np.quantile(centre[centre > 0], 0.4) if centre.any() else near
        # With this pivot, near objects shift no further than the horizon does in the opposite direction.
        subject = min(subject, 2 * near)
        window = np.ones((1 + round(np.sqrt(depth.size) / 20),) * 2, np.uint8)
        step = np.quantile(cv2.morphologyEx(1 / fill_depth_holes(depth), cv2.MORPH_GRADIENT, window), 0.985)
        return DepthRange(near, float(subject), far, float(step), np.sqrt(size[0] * size[1]) / intrinsics[0, 0])

    @property
    def baseline(self) -> float:
        """The lateral translation that gives clear parallax with little disocclusion."""
        parallax, disocclusion = 1 / self.near - 1 / self.far, self.inverse_depth_step
        inverse_baseline = max(parallax / _MAX_PARALLAX, disocclusion / _MAX_DISOCCLUSION) / self.field_size
        # With a long lens, the same angle shifts the image much further.
        angles = _ORBIT_ANGLE_RANGE * min(1.0, self.field_size / _NORMAL_FIELD_SIZE)
        return float(np.clip(1 / max(inverse_baseline, 1e-30), *(angles * self.subject)))


def create_named_path(name: str, frame_count: int, depths: DepthRange, amount: float = 1.0) -> tuple[Poses, Series]:
    """Return poses that start at the identity, and the focal length factor of each.

    A positive `amount` moves right, forward or up; a dolly zoom moves backward.
    """
    time = np.linspace(0, 1, frame_count)
    # The mean of linear and cosine easing: smooth at both ends, without static first frames.
    progress = amount * (time + (1 - np.cos(np.pi * time)) / 2) / 2
    right, down, forward = progress[:, None] * np.eye(3)[:, None]
    truck_length = min(depths.baseline, _IMAGE_SHIFT * depths.field_size * depths.subject)
    zoom = np.ones(frame_count)
    match name:
        case "orbit":
            poses = _rotate_about_pivot(depths.subject, -down * depths.baseline / depths.subject)
        case "crane":
            poses = _rotate_about_pivot(depths.subject, -right * 0.8 * depths.baseline / depths.subject)
        case "truck":
            poses = make_poses(np.eye(3), right * truck_length)
        case "dolly":
            poses = make_poses(np.eye(3), forward * _DOLLY_FRACTION * depths.near)
        case "pan":
            poses = _rotate_about_pivot(0.0, down * _IMAGE_SHIFT * depths.field_size)
        case "spiral":
            poses = _create_spiral(depths, frame_count, amount)
        case "dolly-zoom":
            zoom = (1 + _DOLLY_FRACTION * depths.near / depths.subject) ** progress
            poses = make_poses(np.eye(3), np.outer(1 - zoom, [0, 0, depths.subject]))
        case _:
            raise ValueError(f"unknown camera path {name!r}")
    return poses, zoom


def compute_parallax_angle(c2w: Poses, distance: float) -> float:
    """Return the angle, in radians, that the path's largest offset from its start subtends at `distance`."""
    return float(np.linalg.norm(c2w[:, :3, 3] - c2w[0, :3, 3], axis=1).max() / distance)


def _rotate_about_pivot(distance: float, rotation_vectors: Points) -> Poses:
    """Rotate the camera by each rotation vector about the point at `distance` on its optical axis."""
    rotations = np.stack([to_rotation_matrix(vector) for vector in rotation_vectors])
    pivot = np.array([0, 0, distance])
    return make_poses(rotations, pivot - rotations @ pivot)


def _create_spiral(depths: DepthRange, frame_count: int, amount: float) -> Poses:
    """Create one seamless loop around the line of sight to the subject, with some forward motion."""
    phase = 2 * np.pi * np.arange(frame_count) / frame_count
    rise = (1 - np.cos(phase)) / 2
    rotation_vectors = -np.stack([0.6 * abs(amount) * rise, 0.7 * amount * np.sin(phase), 0 * phase], -1)
    max_advance = abs(amount) * _DOLLY_FRACTION * depths.near / 2
    dolly = make_poses(np.eye(3), np.outer(np.sqrt(rise) * rise, [0, 0, max_advance]))
    return _rotate_about_pivot(depths.subject, rotation_vectors * depths.baseline / depths.subject) @ dolly
