import numpy as np
import pytest

from ugg4d.matching.matches import Matches
from ugg4d.segmentation.dominant_motion import _is_rotating, _segment_passing_objects, _StepMatches


def test_mask_of_object_that_stops_does_not_spread_to_background():
    points = np.random.default_rng(0).random((1500, 2))

    def get_step(keyframe):
        """From keyframes 2 to 5 an object moves to the right, and the solution follows it. Then it stops."""
        on_object = (abs(points[:, 0] - 0.1 * keyframe) < 0.15) & (2 <= keyframe < 5)
        target = points + np.where(on_object[:, None], (0.1, 0), (-0.01, 0))
        return _StepMatches(Matches.from_points(points, target), on_object == on_object.any(), np.zeros(len(points)))

    masks = _segment_passing_objects(get_step, 12)
    assert {2, 3, 4, 5} <= set(masks) <= set(range(7))
    assert max(mask.mean() for mask in masks.values()) < 0.4


@pytest.mark.parametrize(("log_inverse_depth", "is_masked"), [(0.7, True), (-0.7, False)])
def test_only_foreground_layer_is_masked_as_passing(log_inverse_depth, is_masked):
    points = np.random.default_rng(0).random((1500, 2))

    def get_step(keyframe):
        """The solution follows a band with a distinct motion. If that band is further away, it is the background."""
        band = (abs(points[:, 0] - 0.1 * keyframe) < 0.15) & (2 <= keyframe < 5)
        target = points + np.where(band[:, None], (0.1, 0), (-0.01, 0))
        return _StepMatches(Matches.from_points(points, target), band == band.any(), log_inverse_depth * band)

    assert bool(_segment_passing_objects(get_step, 12)) == is_masked


@pytest.mark.parametrize("pan", [0, 0.02])
@pytest.mark.parametrize(("directions", "expected"), [([1] * 12, True), ([1, -1] * 6, False)])
def test_rotation_is_detected_whether_or_not_the_camera_pans(pan, directions, expected):
    points = np.random.default_rng(0).random((500, 2))
    is_background = abs(points - 0.5).max(1) > 0.3
    shifts = (np.where(is_background[:, None], (pan, 0), (0.05 * direction, 0)) for direction in directions)
    steps = [
        _StepMatches(Matches.from_points(points, points + shift), is_background, np.zeros(500)) for shift in shifts
    ]
    assert _is_rotating(steps, is_sequential=True) == expected


def test_object_that_crosses_the_frame_is_not_rotating():
    offsets, shift = np.random.default_rng(0).uniform(-0.1, 0.1, (100, 2)), np.array([0.05, 0])
    sources = [offsets + np.array([0.2, 0.5]) + step * shift for step in range(12)]
    outliers = np.zeros(100, bool)
    steps = [_StepMatches(Matches.from_points(source, source + shift), outliers, np.zeros(100)) for source in sources]
    assert not _is_rotating(steps, is_sequential=True)
