from dataclasses import replace

import numpy as np
import pytest

from tests.accuracy import compute_ate_percent
from tests.sfm.synthetic import make_synthetic_problem, replace_matches
from ugg4d.geometry.poses import compute_se3_exp, make_identity_poses, transform_points
from ugg4d.geometry.projection import compute_pixel_rays, project_points
from ugg4d.matching.matches import Matches
from ugg4d.sfm.bundle.adjust import COARSE_SCHEDULE, NormalEquations, adjust_bundle
from ugg4d.sfm.bundle.residuals import PRIOR_STRENGTH, linearise
from ugg4d.sfm.degenerate import select_motion_model
from ugg4d.sfm.intrinsics_selection import has_focal_diverged, select_intrinsics_model
from ugg4d.sfm.reconstruction import Reconstruction


@pytest.mark.parametrize(("keyframe_count", "readout", "outliers"), [(8, 0, 0), (8, 0.6, 0), (8, 0, 0.2), (80, 0, 0)])
def test_adjustment_recovers_ground_truth_from_perturbed_start(keyframe_count, readout, outliers):
    problem, truth, start = make_synthetic_problem(keyframe_count, readout, outliers)
    state = adjust_bundle(problem, start, COARSE_SCHEDULE, 10).solution.state
    assert compute_ate_percent(state.c2w, truth.c2w) < 0.2
    assert state.intrinsics[0, 0, 0] == pytest.approx(350, rel=0.005)
    assert state.readout == pytest.approx(readout, abs=0.02)


@pytest.mark.parametrize("distortion", [0, -0.4])
def test_gradient_matches_finite_differences(distortion):
    problem, truth, _ = make_synthetic_problem(readout=0.5, distortion=distortion)
    state, packed = replace(truth, readout=0.4, distortion=truth.distortion + 0.002), problem.packed_matches[3]
    edges = problem.build_edges(state, 3, packed.targets, packed.points, packed.rows)
    depths = truth.log_inverse_depth[3][packed.read_matched()[0]] + 0.01

    def linearise_at(step):
        optics = edges.optics.copy()
        for rows, change in ((optics[1:], step[6:12]), (optics[:1], step[12:])):
            rows[:, :2] *= np.exp(change[0])
            rows[:, 2:6] += change[1:5]
            rows[:, 1] *= np.exp(change[5])
        moved = edges._replace(source_to_targets=compute_se3_exp(step[:6]) @ edges.source_to_targets, optics=optics)
        return linearise(moved, depths, depths, np.full_like(depths, 1e-5), 3.0, 0)

    # Each step shifts the projections by about 0.01 pixels, because the residuals are in single precision.
    sizes = np.array([*[3e-5] * 6, *[1e-4, 1e-2, 1e-2, 3e-3, 3e-4, 1e-4] * 2])
    changes = [linearise_at(step).cost[0] - linearise_at(-step).cost[0] for step in np.diag(sizes)]
    gradient = linearise_at(np.zeros(18)).gradient
    by_term = np.append(gradient[:-6].reshape(-1, 12).sum(0), gradient[-6:])
    np.testing.assert_allclose(4 * by_term * sizes, changes, rtol=0.03, atol=0.05)


@pytest.mark.parametrize("distortion", [-0.6, 0.5])
def test_cost_of_static_camera_does_not_depend_on_distortion(distortion):
    problem, truth, _ = make_synthetic_problem(3)
    rng = np.random.default_rng(0)

    def add_noise(keyframe, other, matches):
        return Matches.from_points(matches.source, matches.source + rng.normal(0, 0.2, matches.source.shape), 0.2)

    problem = replace_matches(problem, add_noise, problem.graph.edges)
    pinhole = replace(truth, c2w=make_identity_poses(3))
    expected, actual = (
        NormalEquations.linearise(problem, state).solution.match_cost
        for state in (pinhole, replace(pinhole, distortion=np.full(3, distortion)))
    )
    assert actual == pytest.approx(expected, rel=0.005)


def test_hessian_matches_schur_complement_of_numerical_jacobian():
    problem, truth, _ = make_synthetic_problem(point_count=140)
    packed, camera = problem.packed_matches[3], problem.get_camera(truth, 3)
    edges = problem.build_edges(truth, 3, packed.targets, packed.points, packed.rows)
    depths, basis = truth.log_inverse_depth[3][packed.read_matched()[0]], packed.priors[2:]
    poses = [column for edge in range(len(packed.targets)) for column in range(12 * edge, 12 * edge + 6)]

    def compute_residuals(step):
        twists, alignment, changes = np.split(step, [len(poses), len(poses) + 4])
        points = compute_pixel_rays(packed.points.astype(float), camera.intrinsics) / np.exp(depths + changes)[:, None]
        transforms = compute_se3_exp(twists.reshape(-1, 6)) @ edges.source_to_targets
        pixels = [project_points(transform_points(transform, points), camera.intrinsics) for transform in transforms]
        return np.append(
            (pixels - packed.rows[..., :2]) / 0.2, PRIOR_STRENGTH**0.5 * (changes - alignment @ basis) / 0.15
        )

    steps = 1e-6 * np.eye(len(poses) + 4 + len(depths))
    jacobian = np.array([compute_residuals(step) - compute_residuals(-step) for step in steps]) / 2e-6
    cameras, points = np.split(jacobian, [len(poses) + 4])
    coupling = cameras @ points.T
    expected = cameras @ cameras.T - coupling / np.square(points).sum(1) @ coupling.T
    hessian = linearise(edges, depths, depths, np.full_like(depths, 0.15), 3.0, 0, basis=basis).hessian
    kept, scale = [*poses, -4, -3, -2, -1], np.sqrt(np.outer(*[expected.diagonal()] * 2))
    np.testing.assert_allclose(hessian[kept][:, kept] / scale, expected / scale, atol=1e-4)


def test_sampled_hessian_converges_to_same_solution_as_full_hessian(monkeypatch):
    def solve():
        problem, _, start = make_synthetic_problem(noise=0.2, outliers=0.1, point_count=2000)
        return adjust_bundle(problem, start, COARSE_SCHEDULE, 10).state, len(problem.packed_matches[3].sample_weights)

    actual, sampled_count = solve()
    monkeypatch.setattr("ugg4d.sfm.bundle.packed_matches._SAMPLES_PER_TARGET", 10**6)
    reference, full_count = solve()
    assert 5 * sampled_count < full_count == 2000
    assert compute_ate_percent(actual.c2w, reference.c2w) < 0.02
    np.testing.assert_allclose(actual.intrinsics, reference.intrinsics, atol=0.1)


@pytest.mark.parametrize("rotation_only", [False, True])
@pytest.mark.parametrize("max_direct_cameras", [0, 1000])
def test_sparse_solvers_match_dense_solver(monkeypatch, rotation_only, max_direct_cameras):
    problem, _, start = make_synthetic_problem(70)
    problem = replace(problem, rotation_only=rotation_only)
    reference = NormalEquations.linearise(problem, start, 10).apply_step(1.0)
    monkeypatch.setattr("ugg4d.sfm.bundle.adjust._MAX_DENSE_UNKNOWNS", 0)
    monkeypatch.setattr("ugg4d.sfm.bundle.sparse._MAX_DIRECT_CAMERAS", max_direct_cameras)
    monkeypatch.setattr("ugg4d.sfm.bundle.sparse._MAX_DIRECT_BLOCKS", 0)
    actual = NormalEquations.linearise(problem, start, 10).apply_step(1.0)
    np.testing.assert_allclose(actual.c2w, reference.c2w, atol=1e-3)
    np.testing.assert_allclose(actual.intrinsics, reference.intrinsics, atol=0.05)


def test_fixed_poses_and_intrinsics_are_unchanged():
    problem, truth, start = make_synthetic_problem()
    fixed = np.arange(8) % 3 == 0
    start = replace(start, c2w=np.where(fixed[:, None, None], truth.c2w, start.c2w), intrinsics=truth.intrinsics)
    problem = replace(
        problem, fixed_pose=fixed, intrinsics_model=replace(problem.intrinsics_model, known=np.ones(8, bool))
    )
    state = adjust_bundle(problem, start, COARSE_SCHEDULE, 10).solution.state
    np.testing.assert_array_equal(state.c2w[fixed], truth.c2w[fixed])
    np.testing.assert_array_equal(state.intrinsics, truth.intrinsics)
    np.testing.assert_allclose(state.c2w, truth.c2w, atol=1e-3)


def test_initial_state_is_kept_if_its_cost_is_lower():
    problem, truth, perturbed = make_synthetic_problem()
    selected, _ = select_motion_model(Reconstruction(problem, adjust_bundle(problem, perturbed, (), 0).solution, truth))
    np.testing.assert_array_equal(selected.state.c2w, truth.c2w)


@pytest.mark.parametrize(
    ("lens", "expected_terms"),
    [
        ({}, set()),
        ({"zoom": 1.4}, {"zoom"}),
        ({"distortion": -0.2}, {"distorted"}),
        ({"distortion": -0.5}, {"distorted"}),
        ({"shift": (50, -30)}, {"off_centre"}),
        ({"aspect": 4 / 3}, {"squeezed"}),
        ({"shift": np.random.default_rng(1).normal(0, 25, (8, 2))}, {"reframed"}),
    ],
)
def test_model_selection_frees_only_true_intrinsics_terms(lens, expected_terms):
    problem, truth, start = make_synthetic_problem(noise=0.15, **lens)
    problem, system = select_intrinsics_model(problem, adjust_bundle(problem, start, COARSE_SCHEDULE, 4), "auto")
    assert {term for term, value in vars(problem.intrinsics_model).items() if value is True} == expected_terms
    state = adjust_bundle(problem, system.solution.state, (), 8).solution.state
    np.testing.assert_allclose(state.intrinsics, truth.intrinsics, atol=3)
    np.testing.assert_allclose(state.distortion, truth.distortion, atol=0.005)


@pytest.mark.parametrize(("before", "after", "expected"), [(1.1, 2.5, True), (2.5, 1.1, False), (1, 0.7, False)])
def test_focal_divergence_is_detected_only_away_from_prior(before, after, expected):
    problem, _, start = make_synthetic_problem()
    states = (replace(start, intrinsics=start.intrinsics * [zoom, zoom, 1]) for zoom in (before, after))
    assert has_focal_diverged(problem.intrinsics_model, *states) == expected
