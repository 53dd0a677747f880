"""Sample a clip's camera path and subjects by rejection, so that the subjects are visible and collide with nothing."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from ugg4d.data.procedural.dynamic.cameras import (
    CameraPath,
    compute_arc,
    compute_camera_flow,
    sample_camera_motion,
    sample_camera_path,
)
from ugg4d.data.procedural.dynamic.stage import Stage, sample_stage
from ugg4d.data.procedural.dynamic.subjects import Subject, sample_heading
from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.trajectories import compute_euler_rotations
from ugg4d.geometry.poses import make_poses
from ugg4d.geometry.projection import resize_intrinsics
from ugg4d.runtime.array_types import Intrinsics, Map, Points, Poses, Series, Size

STATIC_FRACTION = 0.25
MIN_INTERVAL, MAX_INTERVAL = 0.05, 0.4
"""The range of the time between frames, in seconds."""
MAX_FLOW = 0.06
"""The limit of the median background flow between frames, as a fraction of the image width."""
_PROBE_SIZE = (28, 28)
_VIEWPOINT_ATTEMPTS, _POSITION_ATTEMPTS = 20, 8
_MAX_LAYOUT_INTERVALS = 7
"""Longer clips shorten the interval, so that collision-free paths exist."""


@dataclass(frozen=True)
class Layout:
    stage: Stage
    camera: CameraPath
    times: Series
    """In seconds; 0 at the middle of the clip."""
    c2w: Poses
    probe_depth: Map
    """A coarse depth map of the stage at time 0."""
    probe_intrinsics: Intrinsics
    focus: Points
    """The main subject's nominal position at time 0."""
    subjects: list[tuple[Subject, Poses]] = field(default_factory=list)
    """Each subject with the world poses of its root."""


def sample_layout(rng: Rng, frame_count: int, intrinsics: Intrinsics, size: Size, is_close_up: bool = False) -> Layout:
    """Static clips are composed in the same way as the others, with motionless subjects."""
    is_dynamic, is_indoor, motion = not rng.bernoulli(STATIC_FRACTION), rng.bernoulli(0.55), sample_camera_motion(rng)
    has_subject = is_dynamic or rng.bernoulli(0.65)
    probe_intrinsics = resize_intrinsics(intrinsics, size, _PROBE_SIZE)
    image_area = size[0] * size[1] / intrinsics[0, 0] ** 2
    while True:
        stage, subject = sample_stage(rng, is_indoor), Subject.sample(rng, is_indoor, is_dynamic)
        area_fraction = rng.log_uniform(0.25 if is_close_up else 0.015, 0.6)
        for _ in range(_VIEWPOINT_ATTEMPTS):
            distance = subject.compute_distance(area_fraction, image_area)
            layout = _sample_view(rng, stage, motion, subject, distance, frame_count, probe_intrinsics)
            if layout is None:
                continue
            if not has_subject:
                return layout
            if _add_subject(rng, layout, subject, distance, is_main=True):
                _add_secondary_subjects(rng, layout, is_dynamic, image_area)
                return layout
            area_fraction = min(1.2 * area_fraction, 0.6)


def _sample_view(
    rng: Rng, stage: Stage, motion: str, subject: Subject, distance: float, frame_count: int, intrinsics: Intrinsics
) -> Layout | None:
    """Aim a camera at `subject`, `distance` metres away. Returns None if the path or the view is obstructed."""
    eye, target = (np.array(point, float) for point in stage.environment.sample_viewpoint())
    yaw = math.atan2(target[0] - eye[0], target[2] - eye[2]) + rng.gauss(0, 0.2)
    eye, focus = stage.compute_ground_points(
        np.stack([eye, np.add(eye, (distance * math.sin(yaw), 0, distance * math.cos(yaw)))])
    )
    height, view_height = subject.size[1], distance * _PROBE_SIZE[1] / intrinsics[1, 1]
    eye_height = rng.uniform(1.1, 1.75) if rng.bernoulli(0.8) else rng.log_uniform(0.4, 2.2 if stage.is_indoor else 5)
    eye[1] += min(eye_height, height + rng.uniform(0, 0.45) * distance)
    focus[1] += max(height - view_height * rng.uniform(0.2, 0.5), height * rng.uniform(0.45, 0.7))
    pitch = math.atan2(eye[1] - focus[1], distance) + rng.gauss(0, 0.06)
    camera = sample_camera_path(rng, motion, eye, pitch, yaw, distance)

    view_width = distance * _PROBE_SIZE[0] / intrinsics[0, 0]
    interval_count = min(max(frame_count - 1, 1), _MAX_LAYOUT_INTERVALS)
    max_duration = 1.1 * view_width / max(subject.speed, camera.speed, 0.1)
    interval = min(rng.uniform(MIN_INTERVAL, MAX_INTERVAL), max_duration / interval_count)
    interval = max(interval, MIN_INTERVAL)
    steps = np.arange(frame_count) - (frame_count - 1) / 2
    steps *= interval_count / max(frame_count - 1, 1)
    if stage.measure_clearance(np.stack([eye, (eye + focus) / 2, focus])) < 0.15:
        return None
    poses = camera.compute_poses(np.array([0, interval]))
    depth = stage.render_depth(poses[0], intrinsics, _PROBE_SIZE)
    if np.mean(depth < min(0.7 * distance, 1.5)) > 0.25 or np.median(depth) < 1.2:
        return None
    flow = np.median(np.linalg.norm(compute_camera_flow(depth, intrinsics, poses), axis=1)) / _PROBE_SIZE[0]
    interval /= max(flow / (0.9 * MAX_FLOW), 1)
    times = interval * steps
    c2w = camera.compute_poses(times)
    centres = c2w[:, :3, 3]
    is_underground = (centres - stage.compute_ground_points(centres))[:, 1].min() < 0.25
    if interval < MIN_INTERVAL or is_underground or stage.measure_clearance(centres) < 0.25:
        return None
    return Layout(stage, camera, times, c2w, depth, intrinsics, focus)


def _add_secondary_subjects(rng: Rng, layout: Layout, is_dynamic: bool, image_area: float) -> None:
    moving_count = is_dynamic * rng.choice([0, 0, 0, 0, 1, 1, 2, 4])
    for is_moving in [True] * moving_count + [False] * rng.choice([0, 0, 1, 1, 2]):
        subject = Subject.sample(rng, layout.stage.is_indoor, is_moving)
        for _ in range(2):
            distance = subject.compute_distance(rng.log_uniform(0.01, 0.25), image_area)
            if _add_subject(rng, layout, subject, distance, is_main=False):
                break


def _add_subject(rng: Rng, layout: Layout, subject: Subject, distance: float, is_main: bool) -> bool:
    """Append `subject` to `layout.subjects` at about `distance` metres, and return whether a valid path was found."""
    camera, half_fov = layout.camera, math.atan(_PROBE_SIZE[0] / 2 / layout.probe_intrinsics[0, 0])
    heading = sample_heading(rng, camera)
    is_followed = math.cos(heading - camera.heading) > 0.95 and subject.speed > 0 and rng.bernoulli(0.5)
    if is_followed and camera.speed > 0.4:
        subject = replace(subject, speed=min(camera.speed * rng.uniform(0.85, 1.2), subject.type.speed_range[1]))
    times, turn_rate = (
        layout.times * subject.is_moving,
        rng.gauss(0, rng.choice([0.02, 0.02, 0.7]) / subject.size[2] ** 0.5),
    )
    turn_rate = turn_rate if subject.speed else 0.3 * turn_rate
    offsets = compute_arc(heading, subject.speed, turn_rate, times)
    rotations = compute_euler_rotations(np.outer(heading + turn_rate * times, (0, 1, 0)))
    for _ in range(_POSITION_ATTEMPTS):
        bearing = camera.angles[1] + rng.symmetric(half_fov * (0.65 if is_main else 0.95))
        start = camera.eye + distance * rng.log_uniform(0.85, 1.15) * np.array(
            [math.sin(bearing), 0, math.cos(bearing)]
        )
        poses = make_poses(rotations, layout.stage.compute_ground_points(start + offsets))
        if _is_visible(layout, subject, poses, 0.6 if is_main else 0.35) and _is_collision_free(layout, subject, poses):
            layout.subjects.append((subject, poses))
            return True
    return False


def _is_visible(layout: Layout, subject: Subject, poses: Poses, min_frame_fraction: float) -> bool:
    """Test points on the subject's vertical axis against each frame's frustum, and against `layout.probe_depth`."""
    points = poses[:, None, :3, 3] + np.outer([0.2, 0.45, 0.7, 0.9], (0, subject.size[1], 0))
    cameras = np.stack([layout.c2w, np.broadcast_to(layout.c2w[len(poses) // 2], layout.c2w.shape)])
    projected = (points - cameras[:, :, None, :3, 3]) @ cameras[..., :3, :3] @ layout.probe_intrinsics.T
    depth = projected[..., 2]
    pixels = projected[..., :2] / np.maximum(depth, 1e-3)[..., None]
    in_view = (depth > 0.2) & ((pixels >= 0) & (pixels < _PROBE_SIZE)).all(-1)
    if in_view[0].any(1).mean() < min_frame_fraction or not in_view[1].any():
        return False
    columns, rows = pixels[1][in_view[1]].astype(int).T
    return bool(np.mean(layout.probe_depth[rows, columns] > 0.95 * depth[1][in_view[1]]) > 0.7)


def _is_collision_free(layout: Layout, subject: Subject, poses: Poses) -> bool:
    width, height, length = subject.size
    axis = _compute_long_axis(subject, poses)
    if np.linalg.norm((axis - layout.c2w[:, None, :3, 3])[..., ::2], axis=-1).min() < width / 2 + 0.3:
        return False
    for other, other_poses in layout.subjects:
        gaps = np.linalg.norm(axis[:, None] - _compute_long_axis(other, other_poses)[:, :, None], axis=-1)
        if gaps.min() < 0.6 * (width + other.size[0]):
            return False
    ground = layout.stage.compute_ground_points(axis[len(axis) // 2])
    if np.ptp(ground[:, 1]) > 0.15:
        return False
    radius = min(0.4 * width, 0.22)
    probes = axis.reshape(-1, 1, 3) + np.outer(
        [radius + 0.13, max(0.55 * height, 0.4), max(0.85 * height, 0.4)], (0, 1, 0)
    )
    return layout.stage.measure_clearance(probes.reshape(-1, 3)) > radius and np.ptp(poses[:, 1, 3]) < 0.3 + length / 4


def _compute_long_axis(subject: Subject, poses: Poses) -> np.ndarray:
    """Return [T, 3, 3]: the rear, middle and front of the subject's footprint."""
    offsets = 0.4 * subject.size[2] * np.array([[-1], [0], [1]])
    return poses[:, None, :3, 3] + offsets * poses[:, None, :3, 2]
