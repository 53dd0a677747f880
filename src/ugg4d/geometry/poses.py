"""Rigid poses as 4 x 4 matrices."""

import cv2
import numpy as np

from ugg4d.runtime.array_types import Float, Points, Pose, Poses, Series

type Rotations = Float[np.ndarray, "*T 3 3"]

OPENCV_TO_OPENGL = np.diag([1.0, -1, -1, 1])
"""`c2w @ OPENCV_TO_OPENGL` has y up and z backward. It is its own inverse."""


_CROSS = np.cross(np.eye(3), np.eye(3)[:, None]).reshape(3, 9)


def make_poses(rotation: Rotations, translation: Points) -> Poses:
    poses = np.zeros((*np.broadcast_shapes(rotation.shape[:-2], translation.shape[:-1]), 4, 4))
    poses[..., :3, :3], poses[..., :3, 3], poses[..., 3, 3] = rotation, translation, 1
    return poses


def make_identity_poses(count: int) -> Poses:
    return np.tile(np.eye(4), (count, 1, 1))


def invert_poses(poses: Poses) -> Poses:
    rotation = poses[..., :3, :3].swapaxes(-1, -2)
    return make_poses(rotation, -(rotation @ poses[..., :3, 3:])[..., 0])


def compute_relative_pose(source_c2w: Poses, target_c2w: Poses) -> Poses:
    """Return the transform from the source camera's frame to the target camera's."""
    return invert_poses(target_c2w) @ source_c2w


def scale_translation(poses: Poses, scale: float) -> Poses:
    return make_poses(poses[..., :3, :3], poses[..., :3, 3] * scale)


def transform_points(pose: Pose, points: Points) -> Points:
    matrix = pose.astype(points.dtype)
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def project_to_rotation(matrix: Rotations) -> Rotations:
    u, _, vh = np.linalg.svd(matrix)
    u[..., 2] *= np.sign(np.linalg.det(u @ vh))[..., None]
    return u @ vh


def compute_rotation_angle(rotation: Rotations) -> Float[np.ndarray, "*T"]:
    """Return the angle in degrees. Unlike the arc cosine of the trace, this is accurate near zero."""
    sine = np.linalg.norm(rotation - rotation.swapaxes(-1, -2), axis=(-2, -1)) / np.sqrt(8)
    return np.degrees(np.arctan2(sine, (np.trace(rotation, axis1=-2, axis2=-1) - 1) / 2))


def normalise_vectors(vectors: Float[np.ndarray, "*N D"]) -> Float[np.ndarray, "*N D"]:
    """Scale to unit length along the last axis. Zero vectors stay zero."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-30)


def compute_angle_between(first: Points, second: Points) -> Float[np.ndarray, "*T"]:
    """Return the angle in degrees, from 0 to 180; 90 if either vector is zero."""
    sine, cosine = np.linalg.norm(np.cross(first, second), axis=-1), (first * second).sum(-1)
    return np.where(np.hypot(sine, cosine) > 0, np.degrees(np.arctan2(sine, cosine)), 90.0)


def to_rotation_matrix(vector: Float[np.ndarray, "3"]) -> Float[np.ndarray, "3 3"]:
    """Convert an axis-angle `vector`, in radians."""
    return cv2.Rodrigues(np.asarray(vector, float))[0]


def to_rotation_vector(rotation: Float[np.ndarray, "3 3"]) -> Float[np.ndarray, "3"]:
    return cv2.Rodrigues(np.ascontiguousarray(rotation, float))[0][:, 0]


def blend_poses(first: Pose, second: Pose, fraction: float) -> Pose:
    """Interpolate from `first` (`fraction` 0) to `second` (1): linear in translation, geodesic in rotation."""
    delta = to_rotation_vector(first[:3, :3].T @ second[:3, :3])
    centre = (1 - fraction) * first[:3, 3] + fraction * second[:3, 3]
    return make_poses(first[:3, :3] @ to_rotation_matrix(fraction * delta), centre)


def interpolate_poses(times: Series, known_times: Series, known: Poses) -> Poses:
    """Interpolate `known` piecewise linearly at `times`, constant outside `known_times`."""
    positions = np.interp(times, known_times, np.arange(len(known)))
    return np.stack([blend_poses(known[int(p)], known[int(np.ceil(p))], p % 1) for p in positions])


def make_cross_matrix(vectors: Points) -> Float[np.ndarray, "*T 3 3"]:
    """Return the skew-symmetric matrices M with M @ x = cross(`vectors`, x)."""
    return (vectors @ _CROSS).reshape(*vectors.shape, 3)


def compute_se3_exp(twist: Float[np.ndarray, "*T 6"]) -> Poses:
    """Return the SE(3) exponential of `twist` (translation, then rotation)."""
    skew = make_cross_matrix(twist[..., 3:])
    angle = np.linalg.norm(twist[..., 3:], axis=-1)[..., None, None].clip(1e-4)
    sine, versine = np.sin(angle) / angle, (1 - np.cos(angle)) / angle**2
    rotation = np.eye(3) + sine * skew + versine * skew @ skew
    left_jacobian = np.eye(3) + versine * skew + (1 - sine) / angle**2 * skew @ skew
    return make_poses(rotation, (left_jacobian @ twist[..., :3, None])[..., 0])


def compute_adjoint(poses: Poses) -> Float[np.ndarray, "*T 6 6"]:
    """Return the SE(3) adjoint: pose @ exp(twist) = exp(adjoint @ twist) @ pose."""
    matrix = np.zeros((*poses.shape[:-2], 6, 6))
    matrix[..., :3, :3] = matrix[..., 3:, 3:] = poses[..., :3, :3]
    matrix[..., :3, 3:] = make_cross_matrix(poses[..., :3, 3]) @ poses[..., :3, :3]
    return matrix
