"""Camera motions as functions of time in seconds."""

import math
from dataclasses import dataclass

import numpy as np

from ugg4d.data.procedural.rng import Rng, Vector
from ugg4d.data.procedural.trajectories import compute_euler_rotations
from ugg4d.geometry.poses import compute_relative_pose, make_poses, transform_points
from ugg4d.geometry.projection import make_pixel_centres, project_points, unproject_depth
from ugg4d.runtime.array_types import Intrinsics, Map, Points, Poses, Series

_MOTION_WEIGHTS = {"walk": 24, "truck": 24, "orbit": 12, "forward": 14, "drift": 10, "pan": 9, "tripod": 7}


@dataclass(frozen=True)
class CameraPath:
    eye: Points
    """The position at time 0."""
    angles: Vector
    """The pitch (positive is down), yaw and roll at time 0, in radians."""
    heading: float
    """The yaw of the direction of translation or, for a pan, of the direction in which the view moves."""
    speed: float
    yaw_rate: float
    turn_rate: float
    """The rate of change of `heading`, in radians per second."""
    shake: np.ndarray
    """[3, 6]: the amplitude, angular frequency and phase of a sinusoid for each of x, y, z, pitch, yaw and roll."""

    def compute_poses(self, times: Series) -> Poses:
        amplitude, frequency, phase = self.shake
        shake = amplitude * (np.sin(frequency * times[:, None] + phase) - np.sin(phase))
        centres = self.eye + compute_arc(self.heading, self.speed, self.turn_rate, times) + shake[:, :3]
        angles = np.add(self.angles, (0, 0, np.pi)) + np.outer(times, (0, self.yaw_rate, 0)) + shake[:, 3:]
        return make_poses(compute_euler_rotations(angles), centres)


def compute_arc(heading: float, speed: float, turn_rate: float, times: Series) -> Points:
    """Return the offsets from the position at time 0 along a horizontal circular arc."""
    chord_heading, chord = heading + turn_rate * times / 2, speed * times * np.sinc(turn_rate * times / (2 * np.pi))
    return chord[:, None] * np.stack([np.sin(chord_heading), np.zeros_like(times), np.cos(chord_heading)], 1)


def sample_camera_motion(rng: Rng) -> str:
    return rng.choices(list(_MOTION_WEIGHTS), list(_MOTION_WEIGHTS.values()))[0]


def sample_camera_path(rng: Rng, motion: str, eye: Points, pitch: float, yaw: float, distance: float) -> CameraPath:
    """`distance` is that of the main subject, in metres."""
    side, speed, yaw_rate, turn_rate = rng.sign(), rng.log_uniform(0.25, 1.6), 0.0, 0.0
    heading, unsteadiness = yaw + side * math.pi / 2, rng.choice([0.1, 0.5, 1.0])
    if distance > 5 and rng.bernoulli(0.3):
        speed *= 4
    if motion == "walk":
        heading, yaw_rate, turn_rate, unsteadiness = rng.angle(), rng.gauss(0, 0.12), rng.gauss(0, 0.2), 1.3
    elif motion == "truck":
        heading += rng.gauss(0, 0.15)
    elif motion == "orbit":
        yaw_rate = turn_rate = -side * speed / distance
    elif motion == "forward":
        heading = yaw + rng.gauss(0, 0.15) + math.pi * rng.bernoulli(0.25)
    elif motion == "drift":
        heading, speed, yaw_rate = rng.angle(), rng.log_uniform(0.02, 0.25), rng.gauss(0, 0.04)
    elif motion == "pan":
        speed, yaw_rate = 0, side * rng.log_uniform(0.06, 0.6)
    elif motion == "tripod":
        speed = unsteadiness = 0
    else:
        raise ValueError(f"motion must be one of {list(_MOTION_WEIGHTS)}, not {motion!r}")
    amplitude = [unsteadiness * rng.random() * bound for bound in (*[0.004 + 0.015 * min(speed, 1)] * 3, *[0.015] * 3)]
    shake = np.array([amplitude, [rng.log_uniform(2, 11) for _ in range(6)], [rng.angle() for _ in range(6)]])
    angles = (pitch, yaw, rng.gauss(0, rng.choice([0.01, 0.03, 0.08])))
    return CameraPath(eye, angles, heading, speed, yaw_rate, turn_rate, shake)


def compute_camera_flow(depth: Map, intrinsics: Intrinsics, c2w: Poses) -> np.ndarray:
    """Return [H * W, 2]: the flow in pixels of a static `depth` map from pose `c2w[0]` to pose `c2w[1]`."""
    points = transform_points(compute_relative_pose(c2w[0], c2w[1]), unproject_depth(depth.astype(float), intrinsics))
    return (project_points(points, intrinsics) - make_pixel_centres((depth.shape[1], depth.shape[0]))).reshape(-1, 2)
