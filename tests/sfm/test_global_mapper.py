"""Relative poses, cycle filtering and motion averaging, on exact motions and matches."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from tests.accuracy import compute_ate_percent
from tests.sfm.synthetic import SIZE, make_synthetic_problem, replace_matches
from ugg4d.geometry.poses import (
    compute_relative_pose,
    compute_se3_exp,
    invert_poses,
    make_identity_poses,
    scale_translation,
)
from ugg4d.matching.matches import Matches
from ugg4d.sfm.bundle.adjust import adjust_bundle
from ugg4d.sfm.config import SfmConfig
from ugg4d.sfm.cycle_consistency import select_consistent_pairs
from ugg4d.sfm.degenerate import select_motion_model
from ugg4d.sfm.global_mapper import readjust_from_priors, run_global_mapper
from ugg4d.sfm.intrinsics_selection import is_distortion_observed
from ugg4d.sfm.motion_averaging import average_motions
from ugg4d.sfm.reconstruction import Reconstruction
from ugg4d.sfm.relative_pose import RelativeMotion

STEPS = {
    "ring": [0.3, 0, 0, 0, -2 * np.pi / 20, 0],
    "straight": [0, 0, 0.2, 0, 0, 0],
    "rotation": [0, 0, 0, 0, 0.2, 0],
}


def make_exact_motions(step, count=20, offsets=(1, 2), closed=False):
    """Return the poses, the log scale of each camera's depth, and the relative motions."""
    c2w = compute_se3_exp(np.arange(count)[:, None] * np.array(step, float))
    log_scales = np.random.default_rng(0).normal(0, 0.3, count)
    pairs = [
        sorted((a, (a + offset) % count)) for a in range(count) for offset in offsets if closed or a + offset < count
    ]
    motions = {
        (a, b): RelativeMotion(
            scale_translation(compute_relative_pose(c2w[a], c2w[b]), np.exp(-log_scales[a])),
            log_scales[b] - log_scales[a],
            200,
            "measured",
        )
        for a, b in pairs
    }
    return c2w, log_scales, motions


@pytest.mark.parametrize("path", STEPS)
def test_averaging_exact_motions_recovers_poses_and_scales(path):
    c2w, log_scales, motions = make_exact_motions(STEPS[path])
    estimated, scales = average_motions(motions, np.zeros(20, bool))
    np.testing.assert_allclose(scales, log_scales - log_scales.mean(), atol=1e-9)
    np.testing.assert_allclose(scale_translation(estimated, np.exp(log_scales.mean())), c2w, atol=1e-8)


def test_averaged_rotations_are_orthonormal_despite_rounding_errors():
    """Otherwise bundle adjustment has a gradient along the global scale, and diverges."""
    motions = make_exact_motions(STEPS["ring"])[2]
    motions = {pair: replace(motion, pose=np.diag([1.0001, 1, 1, 1]) @ motion.pose) for pair, motion in motions.items()}
    rotations = average_motions(motions, np.zeros(20, bool))[0][:, :3, :3]
    np.testing.assert_allclose(rotations @ rotations.swapaxes(1, 2) - np.eye(3), 0, atol=1e-12)


def test_loop_closure_distributes_rotation_and_scale_drift():
    c2w, _, motions = make_exact_motions(STEPS["ring"], offsets=(1,), closed=True)
    bias = compute_se3_exp(np.array([0, 0, 0, 0, 0.015, 0]))
    for pair in [(a, a + 1) for a in range(19)]:
        motions[pair] = replace(motions[pair], pose=bias @ motions[pair].pose, log_scale=motions[pair].log_scale + 0.03)
    assert select_consistent_pairs(motions, ()) == sorted(motions)
    closed = average_motions(motions, np.zeros(20, bool))[0]
    del motions[0, 19]
    open_loop = average_motions(motions, np.zeros(20, bool))[0]
    assert compute_ate_percent(closed, c2w) < 2 < 10 < compute_ate_percent(open_loop, c2w)


@pytest.mark.parametrize(("path", "false_pair"), [("ring", (2, 12)), ("ring", (3, 8)), ("straight", (4, 11))])
def test_cycle_filter_rejects_false_pair(path, false_pair):
    """A repeated structure, such as a symmetric building or a row of windows, matches as the same view."""
    _, _, motions = make_exact_motions(STEPS[path], closed=path == "ring")
    false_motion = RelativeMotion(invert_poses(compute_se3_exp(np.array([0.02, 0, 0, 0, 0, 0]))), 0.0, 400, "measured")
    assert select_consistent_pairs(motions | {false_pair: false_motion}, ()) == sorted(motions)


def test_mapper_needs_no_initial_poses():
    problem, truth, start = make_synthetic_problem(12, outliers=0.1, noise=0.1)
    problem = replace(problem, same_scale_pairs=np.empty((0, 2), int))
    state = run_global_mapper(problem, replace(start, c2w=make_identity_poses(12)), "auto").solution.state
    assert compute_ate_percent(state.c2w, truth.c2w) < 0.5
    assert state.intrinsics[0, 0, 0] == pytest.approx(350, rel=0.01)


def test_mapper_ignores_static_background_that_dominates_one_pair():
    """As on a turntable, where a wide-baseline pair has more matches on the background than on the subject."""
    problem, truth, start = make_synthetic_problem(8, noise=0.1, point_count=900)

    def add_static_background(keyframe, other, matches):
        static, kept = matches.source[:, 1] < 90, np.arange(len(matches)) % (5 if keyframe + other == 9 else 1) == 0
        target = np.where(static[:, None], matches.source, matches.target)
        return Matches.from_points(matches.source, target, 0.2).mask_valid(static | kept)

    problem = replace_matches(problem, add_static_background, set(problem.graph.edges) - {(3, 5), (4, 6)})
    assert compute_ate_percent(run_global_mapper(problem, start, "pinhole").solution.state.c2w, truth.c2w) < 1


def test_priors_undo_depth_reversal():
    problem, truth, _ = make_synthetic_problem(6, noise=0.1)
    # The opposite translation, with a rotation that cancels it at the mean depth, gives nearly the same flow.
    rotations = 2 * np.exp(np.mean(truth.log_inverse_depth)) * np.cross((0, 0, 1), truth.c2w[:, :3, 3])
    mirrored = replace(
        truth,
        c2w=scale_translation(truth.c2w, -1) @ compute_se3_exp(np.hstack([0 * rotations, rotations])),
        log_inverse_depth=[2 * values.mean() - values for values in truth.log_inverse_depth],
    )
    state = readjust_from_priors(problem, mirrored).state
    assert np.corrcoef(np.ravel(state.log_inverse_depth), np.ravel(truth.log_inverse_depth))[0, 1] > 0.99
    assert compute_ate_percent(state.c2w, truth.c2w) < 1


def test_diverged_focal_length_is_reset_for_static_camera():
    problem, _, start = make_synthetic_problem(6, point_count=400)

    def add_local_motion(keyframe, other, matches):
        displacement = 0.5 * (other - keyframe) * (abs(matches.source[:, :1] - 200) < 60)
        return Matches.from_points(matches.source, matches.source + displacement, 0.2)

    problem, start = (
        replace_matches(problem, add_local_motion, problem.graph.edges),
        replace(start, c2w=make_identity_poses(6)),
    )
    zoomed = replace(start, intrinsics=start.intrinsics * (20, 20, 1))
    selected, findings = select_motion_model(
        Reconstruction(problem, adjust_bundle(problem, zoomed, (), 3).solution, start)
    )
    assert selected.state.intrinsics[0, 0, 0] == pytest.approx(400, rel=0.1)
    assert {finding.code for finding in findings} == {"no-parallax", "focal-unobserved"}


def make_fisheye_pan(step_radians, focal=300.0):
    """Return a problem whose matches are those of a panning equidistant fisheye, and its initial state."""
    problem, _, start = make_synthetic_problem(6, point_count=300)
    rng, centre = np.random.default_rng(0), np.divide(SIZE, 2)

    def rotate_matches(keyframe, other, matches):
        offsets = (matches.source - centre) / focal
        angles = np.linalg.norm(offsets, axis=1, keepdims=True)
        rays = np.hstack([np.sin(angles) * offsets / angles, np.cos(angles)])
        rays = rays @ compute_se3_exp(np.array([0, 0, 0, 0, (other - keyframe) * step_radians, 0]))[:3, :3]
        intrinsics = np.array([[focal, 0, centre[0]], [0, focal, centre[1]], [0, 0, 1]])
        target = cv2.fisheye.distortPoints((rays[:, :2] / rays[:, 2:])[None], intrinsics, np.zeros(4))[0]
        return Matches.from_points(matches.source, target + rng.normal(0, 0.15, target.shape), 0.2)

    return replace_matches(problem, rotate_matches, problem.graph.edges), replace(start, c2w=make_identity_poses(6))


def test_panning_fisheye_is_not_solved_as_long_pinhole_lens():
    selected, findings = select_motion_model(run_global_mapper(*make_fisheye_pan(0.025), "auto"))
    assert selected.state.intrinsics[0, 0, 0] == pytest.approx(300, rel=0.02)
    assert is_distortion_observed(selected.problem, selected.solution)
    assert [finding.code for finding in findings] == ["no-parallax"]


@pytest.mark.parametrize("lens", ["auto", "radial", "fisheye"])
def test_static_camera_keeps_prior_intrinsics(lens):
    problem, start = make_fisheye_pan(0)
    problem = replace(problem, intrinsics_model=replace(problem.intrinsics_model, distorted=lens != "auto"))
    selected, _ = select_motion_model(run_global_mapper(problem, start, lens), lens)
    np.testing.assert_array_equal(selected.state.intrinsics, start.intrinsics)
    assert selected.is_focal_unobserved and not is_distortion_observed(selected.problem, selected.solution)


def test_mapper_fixes_unobserved_focal_length_that_diverges():
    """An orthographic camera fits these matches exactly, and any finite focal length slightly worse."""
    problem, _, start = make_synthetic_problem(6, point_count=300)

    def shift_matches(keyframe, other, matches):
        return Matches.from_points(matches.source, np.add(matches.source, (4 * (other - keyframe), 0)), 0.2)

    problem, start = (
        replace_matches(problem, shift_matches, problem.graph.edges),
        replace(start, c2w=make_identity_poses(6)),
    )
    unrestrained = replace(problem, config=SfmConfig(fix_diverged_focal=False))
    assert run_global_mapper(unrestrained, start, "auto").state.intrinsics[0, 0, 0] > 800
    mapped = run_global_mapper(problem, start, "auto")
    assert mapped.state.intrinsics[0, 0, 0] == pytest.approx(400) and mapped.is_focal_unobserved
