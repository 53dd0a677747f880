from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest

from ugg4d.data.procedural import procedural_clip
from ugg4d.geometry.poses import invert_poses, make_poses, scale_translation, to_rotation_matrix
from ugg4d.geometry.projection import make_intrinsics
from ugg4d.matching.flow_estimators import DisEstimator
from ugg4d.matching.matches import Matches
from ugg4d.matching.pair_flows import PairFlows
from ugg4d.matching.two_view import TwoView, refine_two_view
from ugg4d.search.correspondences import extract_flow_matches, select_frame_pairs
from ugg4d.search.ranking import Ranking, rank_candidates
from ugg4d.search.selection import Selection
from ugg4d.search.verifier import VERIFIERS, VerifierInputs

SIZE = (224, 168)


class SmallDis(DisEstimator):
    area = SIZE[0] * SIZE[1]


def use_exact_flow(inputs, clip):
    """Substitute exact flow for RAFT: the paper's verifier needs better flow than DIS gives on wide baselines."""
    flows = PairFlows(SIZE, inputs.flows.get_image, lambda pairs: [clip.flow(*pair) for pair in pairs])
    return replace(inputs, flows=flows)


def make_inputs(frames):
    return VerifierInputs(PairFlows.from_estimator(frames, SIZE, SmallDis()), list(frames), SIZE)


@cache
def render_clip(seed, frames, camera):
    return procedural_clip(seed, frames=frames, camera=camera, amount=0.2, moving=0)


def make_scene(seed, frames=2, camera="random"):
    clip = render_clip(seed, frames, camera)
    return Selection(clip.c2w, clip.intrinsics, clip.depth), make_inputs(dict(enumerate(clip.rgb)))


def make_corrupted(truth, rng):
    """Perturb the translation direction by 10 to 30 degrees, rotations by about 2, and depth by about 20%."""
    c2w = invert_poses(truth.c2w[0]) @ truth.c2w
    axis = np.cross(c2w[-1, :3, 3], rng.normal(size=3))
    deviation = to_rotation_matrix(axis / np.linalg.norm(axis) * np.radians(rng.uniform(10, 30)))
    rotations = np.stack([np.eye(3), *(to_rotation_matrix(rng.normal(0, 0.02, 3)) for _ in c2w[1:])])
    warp = cv2.resize(rng.normal(0, 0.2, (4, 5)), SIZE, interpolation=cv2.INTER_CUBIC)
    poses = make_poses(c2w[:, :3, :3] @ rotations, c2w[:, :3, 3] @ deviation.T)
    return Selection(poses, truth.intrinsics, truth.depth * np.exp(warp))


def is_ground_truth_selected(name, seed, frames=2):
    truth, inputs = make_scene(seed, frames)
    if name == "paper":
        inputs = use_exact_flow(inputs, render_clip(seed, frames, "random"))
    rng = np.random.default_rng(seed)
    candidates = [make_corrupted(truth, rng) for _ in range(7)]
    candidates.insert(index := 1 + seed % 7, truth)
    ranking = rank_candidates(VERIFIERS[name](inputs), candidates)
    return ranking.get_winner("pose") == index, ranking.get_winner("depth") == index


@pytest.mark.parametrize("name", VERIFIERS)
def test_ground_truth_wins_among_corrupted_candidates(name):
    assert np.mean([is_ground_truth_selected(name, seed) for seed in range(10)], axis=0).min() >= 0.9


@pytest.mark.parametrize("name", VERIFIERS)
def test_ground_truth_wins_on_video(name):
    assert is_ground_truth_selected(name, 0, frames=4) == (True, True)


def test_only_robust_verifier_detects_roll_error():
    truth, inputs = make_scene(0)
    c2w = invert_poses(truth.c2w[0]) @ truth.c2w
    # Roll about the baseline, which leaves the translation direction unchanged in both cameras.
    axis = c2w[1, :3, 3] / np.linalg.norm(c2w[1, :3, 3])
    rolled = make_poses(to_rotation_matrix(0.2 * axis), np.zeros(3)) @ c2w[1]
    candidates = [Selection(np.stack([c2w[0], rolled]), truth.intrinsics, truth.depth), truth]
    paper, robust = (VERIFIERS[name](inputs).score_poses(candidates) for name in ("paper", "robust"))
    assert paper[0] == pytest.approx(paper[1])
    assert robust[0] > robust[1] + 3


def test_scores_ignore_a_candidates_scale():
    truth, inputs = make_scene(1)
    larger = Selection(scale_translation(truth.c2w, 64), truth.intrinsics, truth.depth * 64)
    ranking = rank_candidates(
        VERIFIERS["robust"](inputs), [truth, larger, make_corrupted(truth, np.random.default_rng(0))]
    )
    for scores in ranking.scores.values():
        assert scores[0] == pytest.approx(scores[1])
        assert scores[0] < scores[2]


def test_only_observed_frames_and_known_depth_are_read():
    truth, inputs = make_scene(2)
    candidates = []
    for candidate in (make_corrupted(truth, np.random.default_rng(0)), truth):
        padded = Selection(
            *(np.stack([x[0], x[0] * np.nan, x[1]]) for x in (candidate.c2w, candidate.intrinsics, candidate.depth))
        )
        padded.depth[..., :40] = padded.depth[..., -40:] = 0
        candidates.append(padded)
    sparse_inputs = make_inputs({0: inputs.flows.get_image(0), 2: inputs.flows.get_image(1)})
    ranking = rank_candidates(VERIFIERS["robust"](sparse_inputs), candidates)
    assert (ranking.get_winner("pose"), ranking.get_winner("depth")) == (1, 1)


@pytest.mark.parametrize("name", VERIFIERS)
@pytest.mark.parametrize("case", ["still", "pan", "blank", "single"])
def test_verifier_abstains_with_reason(name, case):
    truth, _ = make_scene(0)
    if case in ("still", "pan"):
        inputs = make_scene(0, camera=case)[1]
    else:
        inputs = make_inputs(dict.fromkeys(range(1 + (case == "blank")), np.full((168, 224, 3), 90, np.uint8)))
    ranking = rank_candidates(VERIFIERS[name](inputs), [make_corrupted(truth, np.random.default_rng(0)), truth])
    assert not ranking.scores
    expected = {"single": "two frames", "blank": "too few matches" if name == "robust" else "parallax"}.get(
        case, "parallax"
    )
    assert expected in ranking.abstentions["pose"]
    assert ranking.get_winner("pose") == ranking.get_winner("depth") == 0


@pytest.mark.parametrize("bias", [-0.5, 0.5])
def test_distant_points_do_not_reverse_the_reference_translation(bias):
    """Four fifths of the points are at infinity, with `bias` pixels of false parallax along the translation."""
    rng, intrinsics = np.random.default_rng(0), make_intrinsics(300, (384, 288))
    source = rng.uniform(0, (384, 288), (300, 2))
    parallax = np.where(np.arange(300) < 60, rng.uniform(30, 90, 300), bias)
    matches = Matches.from_points(source, source + parallax[:, None] * [1, 0])
    start = TwoView(make_poses(np.eye(3), np.array([1.0, 0, 0])), intrinsics, intrinsics)
    assert refine_two_view(matches, start[None]).direction[0] > 0.99


def test_frame_gaps_depend_on_flow_magnitude():
    class Sliding:
        def get_flows(self, pairs):
            return [np.full((4, 4, 2), (4.0 if first < 10 else 0.0, 0), np.float32) for first, _ in pairs]

    assert select_frame_pairs(Sliding(), range(30), anchor_count=3, target_motion=16) == [(0, 4), (14, 26), (28, 29)]


def test_flow_matches_are_consistent_and_in_bounds():
    forward = np.full((8, 16, 2), (4, 0), np.float32)
    backward = -forward
    backward[:4] = 0
    matches = extract_flow_matches(forward, backward)
    assert len(matches) == 2 * 6
    assert (matches.source.min(0) == (0.5, 4.5)).all()
    assert (matches.target - matches.source == (4, 0)).all()


def test_select_best_includes_each_subjects_winner():
    ranking = Ranking({"pose": np.array([3, 0, 1, 2, 4]), "depth": np.array([1, 4, 3, 2, 0])}, {})
    assert [ranking.select_best(count) for count in (1, 3, 4)] == [[1, 4], [1, 2, 4], [0, 1, 2, 4]]
