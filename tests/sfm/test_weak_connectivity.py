"""Groups of cameras that fit their own matches, but are joined to the rest weakly or at a wrong rotation."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from tests.sfm.synthetic import make_synthetic_problem, replace_matches
from ugg4d.geometry.poses import compute_se3_exp
from ugg4d.matching.matches import Matches
from ugg4d.reconstruction.config import ValidationConfig
from ugg4d.reconstruction.validation import compute_verdict, validate_keyframes
from ugg4d.sfm.bundle.adjust import NormalEquations
from ugg4d.sfm.reconstruction import Reconstruction
from ugg4d.sfm.repeated_structure import OverlapVerifier

KEYFRAME_COUNT, GROUP = 9, [6, 7, 8]


def validate_state(problem, state):
    reconstruction = Reconstruction(problem, NormalEquations.linearise(problem, state).solution, state)
    validation = validate_keyframes(reconstruction, is_sequential=False, config=ValidationConfig())
    return validation, compute_verdict(validation.trusted, validation.findings)


def is_cut_edge(keyframe, other):
    return (keyframe in GROUP) != (other in GROUP)


@pytest.mark.parametrize("shared", [True, False])
def test_group_joined_by_one_pair_is_good_only_with_three_view_points(shared):
    problem, truth, _ = make_synthetic_problem(KEYFRAME_COUNT, noise=0.1)

    def partition_matches(keyframe, other, matches):
        return matches.mask_valid(shared | (is_cut_edge(keyframe, other) == (np.arange(len(matches)) % 3 == 0)))

    pairs = [pair for pair in problem.graph.edges if pair == (5, 6) or not is_cut_edge(*pair)]
    validation, verdict = validate_state(replace_matches(problem, partition_matches, pairs), truth)
    findings = [(finding.code, finding.frames) for finding in validation.findings]
    assert (verdict, findings) == (("good", []) if shared else ("doubtful", [("weakly-joined", (6, 7, 8))]))


@pytest.mark.parametrize(
    ("moving", "opposing_score", "supporting_score", "is_disputed"),
    [(False, 0, 0, True), (False, 20, 30, True), (True, 0, 0, False), (False, -50, 0, False), (False, 0, 30, False)],
)
def test_group_misplaced_by_false_pairs_is_disputed(moving, opposing_score, supporting_score, is_disputed, monkeypatch):
    """Two pairs support a rotation. A third contradicts it, unless its points are `moving` or its overlap is worse."""
    scores = defaultdict(lambda: supporting_score, {(5, 7): opposing_score})
    monkeypatch.setattr(OverlapVerifier, "score_pair", lambda _, pair: scores[pair])
    problem, truth, _ = make_synthetic_problem(KEYFRAME_COUNT, noise=0.1)
    c2w = truth.c2w.copy()
    c2w[GROUP] = compute_se3_exp(np.array([0, 0, 0, 0.2, 0, 0])) @ c2w[GROUP]
    wrong = replace(truth, c2w=c2w)

    def make_false_matches(keyframe, other, matches):
        on_object = moving & (np.arange(len(matches)) < 70)
        if keyframe + other == 12 and is_cut_edge(keyframe, other):
            return matches.mask_valid(on_object | (not moving))
        points = problem.get_camera(wrong, keyframe).unproject(
            matches.source, np.exp(-truth.log_inverse_depth[keyframe])
        )
        return Matches.from_points(matches.source, problem.get_camera(wrong, other).project(points)[0], 0.2).mask_valid(
            ~on_object
        )

    problem = replace_matches(problem, make_false_matches, problem.graph.edges)
    validation, _ = validate_state(problem.select_pairs(set(problem.graph.edges) - {(5, 7)}), wrong)
    assert np.flatnonzero(~validation.trusted).tolist() == (GROUP if is_disputed else [])
    assert [finding.code for finding in validation.findings] == (["placement-disputed"] if is_disputed else [])
