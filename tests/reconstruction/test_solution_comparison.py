"""Whether a solution with its dominant moving object masked replaces the first one, on synthetic problems."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.sfm.synthetic import make_synthetic_problem, replace_matches
from ugg4d.geometry.poses import compute_se3_exp
from ugg4d.matching.matches import Matches
from ugg4d.reconstruction.estimate import Estimate
from ugg4d.reconstruction.shot import Shot
from ugg4d.reconstruction.solution_comparison import is_improvement
from ugg4d.runtime.stack import Stack
from ugg4d.segmentation.dominant_motion import DominantMotionConfig
from ugg4d.sfm.bundle.adjust import NormalEquations
from ugg4d.sfm.reconstruction import Reconstruction

KEYFRAMES, CONFIG = np.arange(8), DominantMotionConfig()


def make_shot(problem, state, roll_degrees=0):
    """Return a shot solved at `state`, with each camera rolled by its entry of `roll_degrees`."""
    state = replace(state, c2w=state.c2w @ compute_se3_exp(np.outer(np.radians(roll_degrees), np.eye(6)[5])))
    edges = {
        pair: replace(edge, flows=Stack.wrap(np.zeros((2, 1, 1, 2)))) for pair, edge in problem.graph.edges.items()
    }
    problem = replace(problem, graph=replace(problem.graph, edges=edges))
    reconstruction = Reconstruction(problem, NormalEquations.linearise(problem, state).solution, state)
    prior = Estimate(KEYFRAMES, state.c2w, state.intrinsics, Stack.wrap([]))
    return Shot(SimpleNamespace(input_indices=KEYFRAMES), KEYFRAMES, prior, [], reconstruction)


@pytest.mark.parametrize(
    ("roll_degrees", "expected"),
    [(0, []), (KEYFRAMES, ["followed"]), (5 * (KEYFRAMES > 3), ["passing"])],
    ids=["same path", "small change in every step", "gross change in one step"],
)
def test_each_motion_kind_requires_its_change_of_path(roll_degrees, expected):
    problem, truth, _ = make_synthetic_problem()
    original, shots = make_shot(problem, truth, roll_degrees), [make_shot(problem, truth)]
    assert [kind for kind in CONFIG.kinds if is_improvement(kind, original, shots, CONFIG)] == expected


def test_non_rigid_fragmented_or_unsolved_shot_is_rejected():
    problem, truth, _ = make_synthetic_problem(outliers=0.6)
    original, shot = make_shot(problem, truth, KEYFRAMES), make_shot(problem, truth)
    lenient = replace(CONFIG, min_inlier_ratio=0.2)
    assert is_improvement("followed", original, [shot], lenient)
    assert not is_improvement("followed", original, [shot], CONFIG)
    assert not is_improvement("followed", original, [replace(shot, frame_indices=KEYFRAMES[:6])], lenient)
    assert not is_improvement("followed", original, [replace(shot, reconstruction=None)], lenient)


@pytest.mark.parametrize(
    ("step_degrees", "wide_pair_noise", "expected"), [(8, 0, True), (5.5, 0, False), (8, 30, False)]
)
def test_turntable_requires_wide_orbit_with_rigid_wide_pairs(step_degrees, wide_pair_noise, expected):
    (problem, truth, _), rng = make_synthetic_problem(), np.random.default_rng(0)
    orbit = replace(truth, c2w=compute_se3_exp(np.outer(np.radians(step_degrees) * KEYFRAMES, [-1.2, 0, 0, 0, 1, 0])))

    def project_matches(keyframe, other, matches):
        depth = np.exp(-truth.log_inverse_depth[keyframe])
        points = problem.get_camera(orbit, keyframe).unproject(matches.source, depth)
        noise = rng.normal(0, wide_pair_noise * (abs(other - keyframe) > 1), matches.source.shape)
        return Matches.from_points(matches.source, problem.get_camera(orbit, other).project(points)[0] + noise, 0.2)

    shot = make_shot(replace_matches(problem, project_matches, problem.graph.edges), orbit)
    assert is_improvement("turntable", make_shot(problem, truth), [shot], CONFIG) == expected
