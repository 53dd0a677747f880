"""Camera trajectories: named motions and a random handheld one."""

from typing import Literal

import numpy as np

from ugg4d.data.procedural.rng import Rng
from ugg4d.geometry.poses import Rotations, make_poses, to_rotation_matrix
from ugg4d.runtime.array_types import Float, Points, Pose, Poses, Series

CameraMotion = Literal["walk", "orbit", "truck", "pan", "still"]


def compute_clip_times(frame_count: int) -> Series:
    """Return times from -0.5 at the first frame to 0.5 at the last."""
    return (np.arange(frame_count) - (frame_count - 1) / 2) / max(frame_count - 1, 1)


def look_at(eye: Points, subject: Points) -> Pose:
    """Return a pose without roll, in a y-up world."""
    forward = (subject - eye) / np.linalg.norm(subject - eye)
    right = np.array([-forward[2], 0, forward[0]]) / np.hypot(forward[0], forward[2])
    return make_poses(np.stack([right, np.cross(forward, right), forward], 1), eye)


def sample_named_trajectory(rng: Rng, motion: CameraMotion, times: Series, distance: float, amount: float) -> Poses:
    """Return poses relative to the camera at time 0.

    `amount` is the path length over the subject's `distance`, or a pan's angle in radians.
    """
    progress = times[:, None] * amount
    side = rng.sign()
    sway = np.sin(times[:, None] * rng.log_uniform3(4, 9) + rng.symmetric3(3, 3, 3)) * min(amount, 0.5)
    rotation_vectors, centre = np.zeros((2, len(times), 3))
    if motion == "walk":
        centre = distance * (progress * (side * rng.uniform(0.35, 0.7), -0.07, 0.75) + sway * (0.06, 0.03, 0))
        rotation_vectors = progress * (0, -side * rng.uniform(0.2, 0.5), 0) + sway[:, ::-1] * 0.06
    elif motion == "orbit":
        rotation_vectors = progress * (0, side, 0)
        centre = distance * np.hstack([-np.sin(side * progress), 0.05 * sway[:, :1], 1 - np.cos(progress)])
    elif motion == "truck":
        centre = distance * progress * (side, 0, 0)
    elif motion == "pan":
        rotation_vectors = progress * (0, side, 0) + sway * (0.08, 0, 0.03)
    elif motion != "still":
        raise ValueError(f"unknown camera motion {motion!r}")
    return make_poses(np.stack([to_rotation_matrix(vector) for vector in rotation_vectors]), centre)


def sample_handheld_trajectory(rng: Rng, eye: Points, subject: Points, times: Series, speed: float) -> Poses:
    """Return world poses. `speed` scales the translation and the rotation; 1 suits nine keyframes."""
    time = times[:, None]
    to_subject = subject - eye
    distance = float(np.linalg.norm(to_subject))
    direction = np.array(rng.symmetric3(1, 0.35, 1))
    if rng.bernoulli(0.3):
        direction = 0.1 * direction + to_subject * (1, 0, 1) / distance * (1 if rng.bernoulli(0.8) else -1)
    jitter = rng.log_uniform(0.0003, 0.015) * np.random.default_rng(rng.getrandbits(32)).normal(size=(2, len(time), 3))
    curvature = (0.25 - time**2) * rng.symmetric3(0.8, 0.3, 0.8) + np.sin(7 * time) * rng.symmetric3(0.05, 0.03, 0.05)
    path_length = 0 if rng.bernoulli(0.08) else distance * rng.log_uniform(0.03, 1.1) * speed
    centres = eye + path_length * (time * direction / np.linalg.norm(direction) + curvature + jitter[0])

    view_directions = to_subject - (centres - eye) * (rng.uniform(0.6, 1) if rng.bernoulli(0.5) else 0)
    pitch = -np.arctan2(view_directions[:, 1], np.hypot(view_directions[:, 0], view_directions[:, 2]))
    roll = np.pi + rng.gauss(0, rng.log_uniform(0.003, 0.2))
    angles = np.stack([pitch, np.arctan2(view_directions[:, 0], view_directions[:, 2]), np.full(len(time), roll)], 1)
    if path_length or rng.bernoulli(0.6):
        sweep = np.array(rng.symmetric3(0.6, 1, 0.3)) * rng.log_uniform(0.02, 0.6)
        sweep[1] += rng.symmetric(1.8) if rng.bernoulli(0.25) else 0
        wobble = np.sin(time * rng.log_uniform3(3, 9) + rng.symmetric3(3, 3, 3)) * rng.log_uniform(0.002, 0.07)
        angles += speed * (time * sweep + wobble) + jitter[1]
    return make_poses(compute_euler_rotations(angles), centres)


def compute_euler_rotations(angles: Float[np.ndarray, "N 3"]) -> Rotations:
    """Return rotations about z, then x, then y, by the `angles` (x, y, z) in radians."""
    rotations = np.tile(np.eye(3), (3, len(angles), 1, 1))
    for axis, (rotation, angle) in enumerate(zip(rotations, angles.T, strict=True)):
        a, b = (axis + 1) % 3, (axis + 2) % 3
        rotation[:, a, a] = rotation[:, b, b] = np.cos(angle)
        rotation[:, b, a] = np.sin(angle)
        rotation[:, a, b] = -np.sin(angle)
    return rotations[1] @ rotations[0] @ rotations[2]
