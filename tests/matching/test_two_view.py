import numpy as np
import pytest

from ugg4d.geometry.poses import (
    compute_angle_between,
    compute_rotation_angle,
    make_poses,
    to_rotation_matrix,
    transform_points,
)
from ugg4d.geometry.projection import compute_pixel_rays, make_intrinsics, project_points
from ugg4d.matching.matches import Matches
from ugg4d.matching.two_view import (
    TwoView,
    estimate_essential_pose,
    estimate_homography_poses,
    has_parallax,
    refine_two_view,
)
from ugg4d.search.appearance import make_colour_difference, make_feature_difference
from ugg4d.search.depth_score import compute_depth_residuals, rank_across_pairs

INTRINSICS, WRONG_INTRINSICS = make_intrinsics(300, (384, 288)), make_intrinsics(345, (384, 288))
ROTATION = to_rotation_matrix([0.15, -0.3, 0.05])


def make_exact_matches(translation):
    rng = np.random.default_rng(0)
    source, depth = rng.uniform(0, (384, 288), (300, 2)), rng.uniform(3, 9, 300)
    pose = make_poses(ROTATION, np.array(translation))
    target = project_points(transform_points(pose, compute_pixel_rays(source, INTRINSICS) * depth[:, None]), INTRINSICS)
    return Matches.from_points(source, target), depth, TwoView(pose, INTRINSICS, INTRINSICS)


def test_essential_pose_recovers_translation_direction():
    matches, _, truth = make_exact_matches([1, 0.2, 0.3])
    assert (
        compute_angle_between(estimate_essential_pose(matches, INTRINSICS, INTRINSICS).direction, truth.direction) < 0.5
    )


def test_refinement_tolerates_outliers_wrong_focal_and_reversed_translation():
    matches, _, truth = make_exact_matches([1, 0.6, 0.3])
    matches.target[::3] = np.random.default_rng(1).uniform(0, 288, (100, 2))
    start = make_poses(to_rotation_matrix([0.14, -0.27, 0.05]), -np.array([1, 0.5, 0.4]))
    solved = refine_two_view(matches, TwoView(start, WRONG_INTRINSICS, WRONG_INTRINSICS)[None])
    assert compute_angle_between(solved.direction, truth.direction) < 1
    assert compute_rotation_angle(solved.rotation @ ROTATION.T) < 1
    assert solved.source[0, 0] == pytest.approx(300, rel=0.05)


def test_pure_rotation_has_no_parallax_despite_wrong_focal():
    assert not has_parallax(make_exact_matches([0, 0, 0])[0], WRONG_INTRINSICS, WRONG_INTRINSICS)
    assert has_parallax(make_exact_matches([0.3, 0, 0])[0], WRONG_INTRINSICS, WRONG_INTRINSICS)


def test_true_depth_explains_parallax_up_to_an_affine_map_of_its_inverse():
    matches, depth, truth = make_exact_matches([0.5, 0.1, 0])
    candidates = np.stack([depth, 1 / (3 / depth + 0.2), depth[::-1]])
    residuals = compute_depth_residuals(matches, np.ones(300), candidates, truth)[:, 0]
    assert residuals[:2].max() < 1e-6 < 1 < residuals[2]


def test_pairs_are_weighted_by_interquartile_range():
    informative, constant = np.array([[3.0], [1], [2]]), np.ones((3, 1))
    np.testing.assert_allclose(rank_across_pairs([informative, constant]), [1, 0, 0.5], atol=1e-9)


def test_appearance_differences_sample_bilinearly():
    image = np.array([[[0, 0, 0], [100, 20, 0]]], np.uint8)
    left, middle, outside = np.array([[[0.5, 0.5]], [[1.0, 0.5]], [[99.0, -3]]])
    assert make_colour_difference(image, image)(left, middle) == pytest.approx(60)
    grid = np.eye(2)[None]
    assert make_feature_difference(grid, grid, (2, 1))(left, middle) == pytest.approx(1 - 0.5**0.5)
    assert make_feature_difference(grid, grid, (2, 1))(left, outside) == pytest.approx(1)


def test_homography_of_repeated_view_gives_orthonormal_rotation():
    source = make_exact_matches([0, 0, 0])[0].source
    poses = estimate_homography_poses(Matches.from_points(source, source * (1.0003, 1)), INTRINSICS, INTRINSICS, 1.0)
    np.testing.assert_allclose(poses[0].rotation @ poses[0].rotation.T, np.eye(3), atol=1e-12)
