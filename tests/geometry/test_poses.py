import cv2
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import expm
from scipy.spatial.transform import Rotation

from ugg4d.geometry.alignment import Similarity, align_points
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.poses import (
    compute_adjoint,
    compute_rotation_angle,
    compute_se3_exp,
    invert_poses,
    make_cross_matrix,
    to_rotation_vector,
)
from ugg4d.geometry.projection import fill_depth_holes, make_pixel_centres, resize_depth, unproject_depth

INTRINSICS = np.array([[50.0, 0, 17], [0, 52, 11], [0, 0, 1]])
twists = st.lists(st.floats(-1.5, 1.5), min_size=6, max_size=6).map(np.array)
quick = settings(derandomize=True, max_examples=30, deadline=None)


@quick
@given(twists)
def test_se3_exp_matches_matrix_exponential(twist):
    generator = np.zeros((4, 4))
    generator[:3, :3], generator[:3, 3] = make_cross_matrix(twist[3:]), twist[:3]
    pose = compute_se3_exp(twist)
    np.testing.assert_allclose(pose, expm(generator), atol=1e-7)
    np.testing.assert_allclose(compute_rotation_angle(pose[:3, :3]), np.degrees(np.linalg.norm(twist[3:])), atol=1e-6)


@quick
@given(twists, twists)
def test_adjoint_matches_conjugation(first, twist):
    pose = compute_se3_exp(first)
    np.testing.assert_allclose(
        compute_se3_exp(compute_adjoint(pose) @ twist), pose @ compute_se3_exp(twist) @ invert_poses(pose), atol=1e-7
    )


@quick
@given(twists, st.floats(0.01, 100))
def test_similarity_is_recovered_and_inverted(twist, scale):
    similarity = Similarity(scale, Rotation.from_rotvec(twist[3:]).as_matrix(), twist[:3])
    points = np.random.default_rng(0).normal(size=(10, 3))
    estimated = align_points(points, similarity.transform_points(points))
    np.testing.assert_allclose(
        estimated.invert().transform_points(similarity.transform_points(points)), points, atol=1e-8
    )


def test_rigid_flow_agrees_with_opencv():
    depth = np.random.default_rng(0).uniform(1, 3, (24, 32)).astype(np.float32)
    pose = compute_se3_exp(np.array([0.2, -0.1, 0.1, 0.05, 0.1, -0.2]))
    points = unproject_depth(depth, INTRINSICS).reshape(-1, 3)
    expected = cv2.projectPoints(points, to_rotation_vector(pose[:3, :3]), pose[:3, 3], INTRINSICS, None)[0]
    actual = Camera(pose, INTRINSICS, (32, 24)).compute_rigid_flow(
        Camera(np.eye(4), INTRINSICS, (32, 24)), depth
    ) + make_pixel_centres((32, 24))
    np.testing.assert_allclose(actual, expected.reshape(24, 32, 2), atol=1e-3)


def test_resizing_and_filling_depth_create_no_new_values():
    depth = np.repeat([[1.0, 0.0, 5.0]], 4, 1).repeat(6, 0).astype(np.float32)
    assert set(np.unique(resize_depth(depth, (50, 23)).round(4))) == {0, 1, 5}
    np.testing.assert_array_equal(fill_depth_holes(depth)[0], [1] * 6 + [5] * 6)
