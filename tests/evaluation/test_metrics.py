from itertools import combinations

import numpy as np
import pytest
from evo.core import metrics as evo
from evo.core.trajectory import PosePath3D
from scipy.optimize import linprog

from ugg4d.evaluation import depth_alignment
from ugg4d.evaluation.metrics import (
    apply_fit,
    compute_depth_errors,
    compute_trajectory_errors,
    compute_two_view_errors,
    fit_depth,
)
from ugg4d.evaluation.ugg_method import compute_expected_errors
from ugg4d.geometry.alignment import Similarity
from ugg4d.geometry.poses import make_identity_poses, make_poses, to_rotation_matrix


def generate_noisy_depth(seed, count):
    rng = np.random.default_rng(seed)
    predicted = rng.lognormal(0, 0.7, count)
    truth = (3 * predicted + 1) * rng.lognormal(0, 0.2, count)
    # Round to create ties, as in sensor depth and PNG files.
    digits = (0, 1, 6)[seed % 3]
    return (predicted.round(digits) + 0.1).astype(np.float32), (truth.round(digits) + 0.1).astype(np.float32)


def compute_min_l1_cost(design, truth):
    """Solve the dual linear program."""
    return -linprog(-truth, A_eq=design, b_eq=np.zeros(len(design)), bounds=(-1, 1)).fun


@pytest.mark.parametrize("shift", [True, False])
@pytest.mark.parametrize("count", [1, 2, 7, 500, 3001])
def test_depth_fit_is_exact_l1_optimum(count, shift):
    for seed in range(3):
        predicted, truth = generate_noisy_depth(seed, count)
        scale, offset = fit_depth(predicted, truth, shift)
        design = np.stack([predicted, np.ones(count)])[: 1 + shift]
        cost = np.abs(scale * predicted.astype(float) + offset - truth).sum()
        assert cost == pytest.approx(compute_min_l1_cost(design, truth.astype(float)), rel=1e-6, abs=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_banded_fit_matches_full_fit(seed):
    predicted, truth = generate_noisy_depth(seed, 100_000)
    truth[::46] *= 1.5  # the initial subsample contains only outliers
    x, y = predicted.astype(float), truth.astype(float)
    banded_fit, full_fit = depth_alignment.fit_scale_and_shift(predicted, truth), depth_alignment._bisect_slope(x, y)
    assert np.abs(np.polyval(banded_fit, x) - y).sum() == pytest.approx(
        np.abs(np.polyval(full_fit, x) - y).sum(), rel=1e-7
    )


def test_depth_errors_match_closed_form():
    errors = compute_depth_errors(np.array([1, 2.5, 2, 4.4]), np.array([1, 2, 4, 4]))
    assert errors == pytest.approx({"absrel": 0.85 / 4, "rmse": (4.41 / 4) ** 0.5, "delta": 0.5})


def test_invalid_pixel_counts_as_error_and_is_excluded_from_fit():
    predicted, truth = np.array([1.0, 2, 3, 0]), np.array([3.0, 5, 7, 1])
    errors = compute_depth_errors(apply_fit(predicted, *fit_depth(predicted, truth)), truth)
    assert (errors["absrel"], errors["delta"]) == pytest.approx((0.25, 0.75), abs=1e-5)


def generate_random_walk(rng, sigma):
    rotations = np.stack([to_rotation_matrix(vector) for vector in rng.normal(0, sigma, (30, 3))])
    return make_poses(rotations, rng.normal(0, sigma, (30, 3)).cumsum(0))


@pytest.mark.parametrize("seed", range(4))
def test_trajectory_errors_match_evo(seed):
    rng = np.random.default_rng(seed)
    truth = generate_random_walk(rng, 0.5)
    predicted_poses = Similarity(3.0, to_rotation_matrix([1, 2, 0]), np.ones(3)).transform_poses(
        truth @ generate_random_walk(rng, 0.05)
    )
    reference, estimate = PosePath3D(poses_se3=list(truth)), PosePath3D(poses_se3=list(predicted_poses))
    estimate.align(reference, correct_scale=True)
    errors, relation = compute_trajectory_errors(predicted_poses, truth), evo.PoseRelation
    for name, metric in {
        "ate": evo.APE(relation.translation_part),
        "rpe_t": evo.RPE(relation.translation_part, all_pairs=True),
        "rpe_r": evo.RPE(relation.rotation_angle_deg, all_pairs=True),
    }.items():
        metric.process_data((reference, estimate))
        assert errors[name] == pytest.approx(metric.get_statistic(evo.StatisticsType.rmse), abs=1e-9)


def test_collinear_trajectory_and_static_prediction_are_scored():
    truth = make_poses(np.eye(3), np.outer(range(5), [0, 0, 1.0]))
    assert compute_trajectory_errors(truth, truth) == pytest.approx(
        dict.fromkeys(("ate", "ate_percent", "rpe_t", "rpe_r"), 0)
    )
    assert compute_trajectory_errors(make_identity_poses(5), truth)["ate_percent"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("translation", "angle"), [((5, 0, 0), 0), ((1, 1, 0), 45), ((-1, 0, 0), 180), ((0, 0, 0), 90)]
)
def test_translation_angle_ranges_to_180_degrees(translation, angle):
    truth = np.stack([np.eye(4), make_poses(np.eye(3), np.array([1.0, 0, 0]))])
    predicted_poses = np.stack([np.eye(4), make_poses(to_rotation_matrix([0, np.pi / 6, 0]), np.array(translation))])
    world = make_poses(to_rotation_matrix([1, 2, 3]), np.zeros(3))
    assert compute_two_view_errors(world @ predicted_poses, truth) == pytest.approx({"tae": angle, "rpe_r": 30})


def test_search_curve_averages_all_subsets():
    errors, scores = np.random.default_rng(0).random((2, 6))
    means = [
        np.mean([errors[min(subset, key=scores.__getitem__)] for subset in combinations(range(6), count)])
        for count in range(1, 7)
    ]
    assert compute_expected_errors(errors, scores) == pytest.approx(means)
