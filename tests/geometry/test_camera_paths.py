from typing import get_args

import numpy as np
import pytest

from ugg4d.geometry.camera_paths import DepthRange, create_named_path, interpolate_keyframe_poses
from ugg4d.geometry.poses import compute_rotation_angle, invert_poses, make_poses, to_rotation_matrix, transform_points
from ugg4d.geometry.projection import make_intrinsics, project_points
from ugg4d.options import CameraMove

SIZE = (320, 180)
INTRINSICS = make_intrinsics(260, SIZE)
DEPTH = np.geomspace(9, 2, 45)[:, None] * np.ones(80)
DEPTH_RANGE = DepthRange.from_depth(DEPTH, INTRINSICS, SIZE)


def make_circle_poses(angles):
    rotations = np.stack([to_rotation_matrix([0, angle, 0]) for angle in angles])
    return make_poses(rotations, -rotations[:, :, 2])


def project_along_path(point, name, amount=1.0):
    """Return the pixel of `point` in each frame of the path `name`."""
    c2w, zoom = create_named_path(name, 20, DEPTH_RANGE, amount)
    local = [transform_points(invert_poses(pose), np.array(point, float)) for pose in c2w]
    return np.stack(
        [project_points(position, make_intrinsics(260 * z, SIZE)) for position, z in zip(local, zoom, strict=True)]
    )


def test_spline_interpolates_keyframes_on_a_circle():
    keyframes = make_circle_poses(np.linspace(0, 2, 5))
    path = interpolate_keyframe_poses(keyframes, 41)
    truth = make_circle_poses(np.linspace(0, 2, 41))
    np.testing.assert_array_equal(path[::10], keyframes)
    assert np.abs(path - truth)[:, :3, 3].max() < 0.008  # straight lines would be off by 0.03
    assert compute_rotation_angle((invert_poses(truth) @ path)[:, :3, :3]).max() < 1e-6


def test_spline_velocity_is_continuous():
    keyframes = make_poses(np.eye(3), np.array([[0, 0, 0], [1, 0, 0], [1, 0, 1], [3, 1, 1.0]]))
    velocity = np.diff(interpolate_keyframe_poses(keyframes, 301)[:, :3, 3], axis=0)
    assert np.abs(np.diff(velocity, axis=0)).max() < 0.1 * np.linalg.norm(velocity, axis=1).mean()


@pytest.mark.parametrize(("keyframes", "count"), [(1, 4), (2, 1), (2, 7), (9, 3)])
def test_spline_has_requested_frame_count(keyframes, count):
    poses = make_circle_poses(np.linspace(0, 1, keyframes))
    path = interpolate_keyframe_poses(poses, count)
    assert len(path) == count
    np.testing.assert_array_equal(path[0], poses[0])
    np.testing.assert_array_equal(path[-1], poses[-1 if count > 1 else 0])


@pytest.mark.parametrize("name", get_args(CameraMove))
def test_named_paths_start_at_identity_and_are_scale_invariant(name):
    c2w, zoom = create_named_path(name, 20, DEPTH_RANGE)
    larger, same_zoom = create_named_path(name, 20, DepthRange.from_depth(100 * DEPTH, INTRINSICS, SIZE))
    np.testing.assert_allclose(c2w[0], np.eye(4), atol=1e-12)
    assert zoom[0] == 1
    np.testing.assert_allclose(larger, make_poses(c2w[:, :3, :3], 100 * c2w[:, :3, 3]), atol=1e-9)
    np.testing.assert_allclose(same_zoom, zoom)


@pytest.mark.parametrize("name", ["truck", "pan"])
def test_moving_right_shifts_a_point_left(name):
    assert (np.diff(project_along_path([0, 0, 4], name)[:, 0]) < 0).all()
    assert (np.diff(project_along_path([0, 0, 4], name, amount=-1)[:, 0]) > 0).all()


@pytest.mark.parametrize(("name", "axis", "sign"), [("orbit", 0, -1), ("crane", 1, 1)])
def test_orbit_fixes_subject_and_shifts_near_points_against_the_motion(name, axis, sign):
    assert np.ptp(project_along_path([0, 0, DEPTH_RANGE.subject], name), axis=0).max() < 1e-6
    assert (sign * np.diff(project_along_path([0, 0, DEPTH_RANGE.near], name)[:, axis]) > 0).all()


def test_dolly_zoom_keeps_subject_size_and_enlarges_background():
    assert np.ptp(project_along_path([1, 0, DEPTH_RANGE.subject], "dolly-zoom")[:, 0]) < 1e-6
    assert (np.diff(project_along_path([1, 0, DEPTH_RANGE.far], "dolly-zoom")[:, 0]) > 0).all()
