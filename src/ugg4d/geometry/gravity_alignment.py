"""Gravity-aligned axes, and an estimate of the up direction from camera orientations alone."""

import numpy as np

from ugg4d.runtime.array_types import Float, Poses

type Direction = Float[np.ndarray, " 3"]

_PRIOR_PRECISION = 0.03
"""The heading variance, in radians squared, at which the cameras' x axes weigh as much as their mean y axis."""


def compute_level_rotation(c2w: Poses, up: Direction | None = None) -> Float[np.ndarray, "3 3"]:
    """Return the rotation from the world to level axes: x right, y down, z along the first camera's heading.

    If `up` is a world axis, the rotation is a multiple of 90 degrees.
    """
    down = -(estimate_up_from_poses(c2w) if up is None else up)
    right = np.cross(down, c2w[0, :3, 2])
    if np.count_nonzero(down) == 1:
        right = np.eye(3)[1 if down[0] else 0]
    elif np.linalg.norm(right) < 0.5:  # For a downward camera, the heading is the top of the image.
        right = c2w[0, :3, 0] - down * (c2w[0, :3, 0] @ down)
    right /= np.linalg.norm(right)
    return np.stack([right, down, np.cross(right, down)])


def estimate_up_from_poses(c2w: Poses) -> Direction:
    """Estimate up as the normal of the cameras' x axes, because hand-held cameras pitch and yaw but seldom roll."""
    right, down = c2w[:, :3, 0], c2w[:, :3, 1].mean(0) + 1e-6 * c2w[0, :3, 1]
    down /= np.linalg.norm(down)
    sideways = right - np.outer(right @ down, down)
    normal_matrix = sideways.T @ sideways / len(c2w) + _PRIOR_PRECISION * np.eye(3)
    down -= np.linalg.solve(normal_matrix, sideways.T @ (right @ down) / len(c2w))
    return -down / np.linalg.norm(down)


def snap_to_axis(direction: Direction, degrees: float) -> Direction:
    """Return the world axis within `degrees` of `direction`, or else `direction`."""
    return np.sign(direction) * near if (near := abs(direction) > np.cos(np.radians(degrees))).any() else direction
