from dataclasses import replace

import numpy as np
import pytest

from ugg4d import Observation, Pipeline
from ugg4d.data.procedural import procedural_clip
from ugg4d.matching.flow_estimators import DisEstimator
from ugg4d.matching.pair_flows import PairFlows
from ugg4d.model.config import SamplerSettings
from ugg4d.options import ReconstructOptions
from ugg4d.sampling import window as windows
from ugg4d.sampling.schedule import Schedule
from ugg4d.sampling.window import Window
from ugg4d.search.appearance import make_dino_extractor
from ugg4d.search.pruning import plan_rounds
from ugg4d.search.ranking import Ranking
from ugg4d.search.selection import combine_winners, select_geometry


@pytest.fixture(scope="module")
def clip():
    return procedural_clip(0, frames=2, amount=0.2, moving=0)


@pytest.fixture(scope="module")
def small_model():
    """The nano model at a sixth of its image area."""
    return Pipeline.load("nano", device="cpu", frame_size=(112, 56)).model


def test_one_sample_computes_no_flow(tiny_release, clip):
    model = Pipeline.load(tiny_release, device="cpu").model
    window = Window(model, Observation({0: clip.rgb[0], 5: clip.rgb[1]}), ReconstructOptions())
    assert select_geometry(window).candidates == ()
    assert "flows" not in vars(window)


@pytest.mark.parametrize(("flow", "estimators"), [(None, []), ("raft", ["raft"])])
def test_verifier_uses_requested_flow_estimator_despite_given_flows(clip, monkeypatch, flow, estimators):
    model, loaded = Pipeline.load("nano", device="cpu", frame_size=(112, 56), flow=flow).model, []
    monkeypatch.setattr(windows, "load_flow_estimator", lambda name, device: loaded.append(name) or DisEstimator())
    flows = PairFlows.from_estimator(dict(enumerate(clip.rgb)), clip.rgb.shape[2:0:-1], DisEstimator())
    window = Window(model, Observation(clip.rgb), ReconstructOptions(samples=2, steps=1), flows=flows)
    assert loaded == []  # conditioning uses the flow that nano was trained with
    select_geometry(window)
    assert loaded == estimators


def test_pose_and_depth_winners_are_combined_at_one_scale(small_model, clip):
    window = Window(small_model, Observation(clip.rgb), ReconstructOptions(samples=2, steps=2))
    first, second = window.draw_samples()
    second = replace(second, decoding=replace(second.decoding, length_unit=7.0))
    selection = combine_winners(window, [first, second], Ranking({"pose": np.r_[0, 1], "depth": np.r_[1, 0]}, {}))
    np.testing.assert_array_equal(selection.c2w, first.c2w)
    assert np.ptp(selection.depth / second.depth) < 1e-5
    assert np.median(selection.depth / first.depth) == pytest.approx(1, abs=1e-3)
    assert [candidate.won for candidate in selection.candidates] == [("pose",), ("depth",)]


@pytest.mark.parametrize("batch", [1, 3])
def test_pruning_does_not_change_surviving_candidates(small_model, clip, batch, monkeypatch):
    window = Window(small_model, Observation(clip.rgb), ReconstructOptions(samples=5, prune=True))
    monkeypatch.setattr(Window, "batch_size", batch)
    survivors = select_geometry(window).candidates
    assert 1 <= len(survivors) <= 2
    for survivor, unpruned in zip(
        survivors, window.draw_samples(candidate.index for candidate in survivors), strict=True
    ):
        np.testing.assert_allclose(survivor.c2w, unpruned.c2w, atol=0.02 if batch > 1 else 0)


def test_rounds_follow_the_noise_level():
    assert plan_rounds(Schedule.from_settings(SamplerSettings(steps=40, shift=3)), 16) == {7: 4, 19: 1}
    assert plan_rounds(Schedule.from_settings(SamplerSettings(steps=3, shift=5)), 16) == {2: 4}
    assert plan_rounds(Schedule.from_settings(SamplerSettings(steps=1)), 16) == {}


def test_given_cameras_are_not_scored(small_model, clip):
    observation = Observation(clip.rgb, c2w=clip.c2w, intrinsics=clip.intrinsics)
    selection = select_geometry(
        Window(small_model, observation, ReconstructOptions(samples=2, steps=2), scene_depth=4.0)
    )
    assert all(candidate.scores.keys() == {"depth"} for candidate in selection.candidates)
    assert sorted(candidate.won for candidate in selection.candidates) == [(), ("pose", "depth")]


def test_single_frame_reports_search_abstained(small_model, clip):
    selection = select_geometry(Window(small_model, Observation(clip.rgb[:1]), ReconstructOptions(samples=2, steps=1)))
    [finding] = selection.findings
    assert finding.code == "search-abstained"
    assert [candidate.scores for candidate in selection.candidates] == [{}, {}]


def test_the_release_searches_two_cropped_frames_of_a_longer_window(tiny_release, clip):
    model = Pipeline.load(tiny_release, device="cpu").model
    window = Window(model, Observation({0: clip.rgb[0], 5: clip.rgb[1]}), ReconstructOptions(samples=2))
    selection = select_geometry(window)
    assert len(selection.c2w) == len(selection.depth) == 6
    assert [candidate.frames.tolist() for candidate in selection.candidates] == [[0, 5]] * 2
    assert np.isfinite(selection.depth).all()


def test_dino_features_shift_with_the_image(small_model, clip):
    features = make_dino_extractor(small_model)
    grid, shifted = features(clip.rgb[0]), features(np.roll(clip.rgb[0], 56, axis=1))
    columns = grid.shape[1]
    correlation = [(np.roll(grid, shift, axis=1) * shifted).sum() for shift in range(columns)]
    assert np.argmax(correlation) == round(columns / 4)
