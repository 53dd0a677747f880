import numpy as np
import pytest

from tests.accuracy import compute_ate_percent, compute_depth_error, compute_focal_error
from ugg4d.data.procedural import procedural_clip
from ugg4d.geometry.poses import compute_relative_pose, compute_rotation_angle


@pytest.fixture(scope="module")
def refined(nano, long_orbit):
    return nano.reconstruct(long_orbit.rgb)


def test_every_camera_is_accurate(refined, long_orbit):
    assert compute_ate_percent(refined.c2w, long_orbit.c2w) < 0.5
    assert compute_focal_error(refined, long_orbit) < 0.02
    pose_errors = compute_relative_pose(compute_relative_pose(long_orbit.c2w, long_orbit.c2w[0]), refined.c2w)
    assert compute_rotation_angle(pose_errors[:, :3, :3]).max() < 0.3
    assert (refined.units, refined.shots, refined.findings) == ("relative", (0,), ())


def test_depth_is_accurate_and_temporally_consistent(refined, long_orbit):
    assert compute_depth_error(refined.depth, long_orbit.depth).mean() < 0.05
    scales = np.median(long_orbit.depth / np.asarray(refined.depth), axis=(1, 2))
    assert scales.max() / scales.min() < 1.01


def test_refinement_improves_on_model_prediction(nano, refined, long_orbit):
    unrefined = nano.reconstruct(long_orbit.rgb, refine=False)
    assert compute_ate_percent(refined.c2w, long_orbit.c2w) < compute_ate_percent(unrefined.c2w, long_orbit.c2w) < 20
    errors = [compute_depth_error(scene.depth, long_orbit.depth).mean() for scene in (refined, unrefined)]
    assert errors[0] < errors[1] < 0.25


def test_low_confidence_pixels_have_larger_error(refined, long_orbit):
    error, confidence = compute_depth_error(refined.depth, long_orbit.depth), np.asarray(refined.confidence)
    assert error[confidence > np.quantile(confidence, 0.2)].mean() < 0.8 * error.mean()


def test_static_scene_has_no_motion_mask(refined):
    assert np.mean(refined.motion) < 0.005


def test_large_moving_object_is_masked_and_does_not_bias_cameras(nano):
    clip = procedural_clip(5, frames=9, size=(320, 240), camera="truck", crossing=0.3)
    scene = nano.reconstruct(clip.rgb)
    motion = np.asarray(scene.motion)
    ious = (motion & clip.motion).sum((1, 2)) / (motion | clip.motion).sum((1, 2))
    assert ious.min() > 0.7
    assert compute_ate_percent(scene.c2w, clip.c2w) < 0.3


def test_wide_baseline_pair_is_refined(nano, orbit):
    scene = nano.reconstruct(orbit.rgb[[0, -1]])
    estimated, truth = scene.c2w[1], compute_relative_pose(orbit.c2w[-1], orbit.c2w[0])
    directions = [pose[:3, 3] / np.linalg.norm(pose[:3, 3]) for pose in (estimated, truth)]
    assert np.degrees(np.arccos(np.dot(*directions))) < 3


def test_zoom_option_estimates_per_frame_focal_length(nano, orbit):
    intrinsics = orbit.intrinsics.copy()
    intrinsics[:, :2, :2] *= np.linspace(1, 1.25, len(intrinsics))[:, None, None]
    clip = procedural_clip(4, size=(320, 240), moving=0, c2w=orbit.c2w, intrinsics=intrinsics)
    assert compute_focal_error(nano.reconstruct(clip.rgb, zoom=True), clip) < 0.03
