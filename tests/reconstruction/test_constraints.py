from types import SimpleNamespace

import numpy as np
import pytest

from tests.accuracy import compute_depth_error
from tests.reconstruction.findings import get_finding_codes
from ugg4d import Observation, UserError
from ugg4d.data.procedural import procedural_clip
from ugg4d.geometry.alignment import Similarity, compute_path_radius
from ugg4d.geometry.poses import OPENCV_TO_OPENGL, scale_translation, to_rotation_matrix
from ugg4d.reconstruction.constraints import align_to_world
from ugg4d.reconstruction.estimate import Estimate
from ugg4d.runtime.stack import Stack


def transform_world(clip, scale):
    """Return the clip's poses and depth in a rotated and translated world, with lengths times `scale`."""
    world = Similarity(scale, to_rotation_matrix(np.array([0.4, -1.0, 2.0])), np.array([3e3, -40.0, 7.0]))
    return world.transform_poses(clip.c2w), clip.depth * np.float32(scale)


@pytest.mark.parametrize("scale", [0.02, 20.0])
def test_given_cameras_are_unchanged_and_set_depth_units(nano, orbit, scale):
    c2w, depth = transform_world(orbit, scale)
    scene = nano.complete(Observation(orbit.rgb, c2w=c2w, intrinsics=orbit.intrinsics, metric=True))
    np.testing.assert_array_equal(scene.c2w, c2w)
    np.testing.assert_array_equal(scene.intrinsics, orbit.intrinsics)
    assert np.median(compute_depth_error(scene.depth, depth, scale=1)) < 0.01
    assert scene.units == "metric"
    assert scene.fixed_depth is None and not scene.scale_borrowed.any()


def test_two_given_poses_set_world_frame(nano, long_orbit):
    c2w, _ = transform_world(long_orbit, 3.0)
    scene = nano.complete(Observation(long_orbit.rgb, c2w={1: c2w[1], 15: c2w[15]}))
    np.testing.assert_array_equal(scene.c2w[[1, 15]], c2w[[1, 15]])
    assert np.linalg.norm(scene.c2w[:, :3, 3] - c2w[:, :3, 3], axis=1).max() < 0.02 * compute_path_radius(c2w)
    assert scene.units == "given"


def test_given_depth_with_holes_is_completed_and_sets_scale(nano, orbit):
    given = orbit.depth[3].copy()
    given[100:140, 60:120], given[:10] = 0, np.nan
    scene = nano.complete(Observation(orbit.rgb, depth={3: given}, intrinsics={0: orbit.intrinsics[0]}))
    known = given > 0
    np.testing.assert_array_equal(scene.depth[3][known], given[known])
    assert np.median(compute_depth_error(scene.depth[3], orbit.depth[3], scale=1)[~known]) < 0.05
    assert compute_path_radius(scene.c2w) == pytest.approx(compute_path_radius(orbit.c2w), rel=0.01)
    np.testing.assert_allclose(scene.intrinsics, orbit.intrinsics)
    fixed = np.asarray(scene.fixed_depth)
    assert np.flatnonzero(fixed.any((1, 2))).tolist() == [3]
    assert fixed[3].mean() == pytest.approx(known.mean(), abs=0.01)
    assert (np.asarray(scene.maps.confidence)[fixed] == 1).all()


def test_given_geometry_sets_world_frame_without_refinement(nano, orbit):
    c2w, depth = transform_world(orbit, 50.0)
    scene = nano.complete(Observation(orbit.rgb, c2w={0: c2w[0]}, depth={0: depth[0]}), refine=False)
    np.testing.assert_array_equal(scene.c2w[0], c2w[0])
    assert np.linalg.norm(scene.c2w[-1, :3, 3] - c2w[-1, :3, 3]) < compute_path_radius(c2w)
    assert np.median(compute_depth_error(scene.depth[-1], depth[-1], scale=1)) < 0.2


def test_unit_mismatch_between_poses_and_depth_is_reported(nano, orbit):
    observation = Observation(orbit.rgb[:4], c2w=orbit.c2w[:4], depth=orbit.depth[:4] * 1000)
    assert "units-differ" in get_finding_codes(nano.complete(observation))


def test_coincident_given_poses_do_not_set_scale(nano, orbit):
    c2w = np.tile(np.eye(4), (3, 1, 1))
    c2w[:, :3, 3] = 0.1  # the mean of three of these is not exactly 0.1
    scene = nano.complete(Observation(orbit.rgb[[0, 0, 0]], c2w=c2w))
    assert scene.units == "relative"
    assert 0.5 < np.median(scene.depth[0]) < 2


@pytest.mark.parametrize("pixels", [np.s_[121, :], np.s_[122, :], np.s_[101, 203]])
def test_sparse_given_depth_sets_scale(nano, orbit, pixels):
    given = np.zeros_like(orbit.depth[1])
    given[pixels] = orbit.depth[1][pixels]
    scene = nano.complete(Observation(orbit.rgb[:3], depth={1: given}, metric=True))
    assert np.median(orbit.depth[:3] / np.asarray(scene.depth)) == pytest.approx(1, abs=0.04)


def test_given_poses_join_shots_across_cut(nano, orbit):
    other = procedural_clip(9, frames=1, size=(320, 240), moving=0)
    c2w, depth = transform_world(orbit, 20.0)
    scene = nano.complete(Observation([255 - other.rgb[0], *orbit.rgb[:3]], c2w=c2w[[5, 0, 1, 2]], is_video=True))
    assert scene.shots == (0,)
    assert 0.5 < np.median(scene.depth[0]) / np.median(depth[0]) < 2
    assert "scale-borrowed" in get_finding_codes(scene)
    assert scene.scale_borrowed.tolist() == [True, False, False, False]


def test_opengl_poses_and_disparity_are_rejected(nano, orbit):
    with pytest.raises(UserError, match="OpenGL"):
        nano.complete(Observation(orbit.rgb, c2w=orbit.c2w @ OPENCV_TO_OPENGL))
    disparity = 1 / orbit.depth[:2]
    with pytest.raises(UserError, match="disparity"):
        nano.complete(Observation(orbit.rgb[:2], depth=(disparity - disparity.min()) / np.ptp(disparity)))


@pytest.mark.parametrize(("frames", "refine"), [([0], True), ([0, 0, 0], True), ([0, 1, 2], False)])
def test_focal_hint_is_kept_if_focal_length_is_unobserved(nano, orbit, frames, refine):
    scene = nano.complete(Observation(orbit.rgb[frames], focal_hints=777.0), refine=refine)
    np.testing.assert_allclose(scene.intrinsics[:, [0, 1], [0, 1]], 777)


@pytest.mark.parametrize(("baseline_factor", "expected"), [(1, []), (1e-4, ["baseline-too-short"])])
def test_short_baseline_is_reported_if_poses_set_scale(orbit, baseline_factor, expected):
    indices, observation = np.arange(6), Observation(orbit.rgb, c2w=orbit.c2w)
    c2w = scale_translation(orbit.c2w, baseline_factor)
    estimate = Estimate(indices, c2w, orbit.intrinsics, Stack.wrap(orbit.depth * baseline_factor))
    world = align_to_world(SimpleNamespace(observation=observation, input_indices=indices), estimate, None)
    assert get_finding_codes(world) == expected
