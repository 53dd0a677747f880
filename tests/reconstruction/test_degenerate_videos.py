import numpy as np
import pytest

from tests.accuracy import compute_ate_percent, compute_focal_error
from tests.reconstruction.findings import get_finding_codes
from ugg4d.data.procedural import procedural_clip
from ugg4d.geometry.poses import compute_rotation_angle, make_identity_poses


def is_finite(scene):
    arrays = (scene.c2w, scene.intrinsics, scene.depth, scene.confidence)
    return all(np.isfinite(array).all() for array in arrays) and np.min(scene.depth) > 0


def test_static_camera_is_detected_despite_moving_object(nano):
    clip = procedural_clip(6, frames=6, size=(320, 240), camera="still", crossing=0.2)
    noise = np.random.default_rng(0).normal(0, 2, clip.rgb.shape)
    scene = nano.reconstruct((clip.rgb + noise).clip(0, 255).astype(np.uint8))
    np.testing.assert_allclose(scene.c2w, make_identity_poses(6), atol=1e-9)
    assert {"no-parallax", "focal-unobserved"} <= set(get_finding_codes(scene))
    assert np.asarray(scene.motion)[clip.motion].mean() > 0.7


def test_pan_has_no_translation(nano):
    clip = procedural_clip(7, frames=7, size=(320, 240), camera="pan", moving=0)
    scene = nano.reconstruct(clip.rgb)
    assert np.abs(scene.c2w[:, :3, 3]).max() < 1e-9
    assert "no-parallax" in get_finding_codes(scene)
    assert compute_rotation_angle(scene.c2w[-1, :3, :3]) > 1
    assert compute_focal_error(scene, clip) < 0.02


def test_lateral_translation_leaves_focal_length_unobserved(nano):
    clip = procedural_clip(8, frames=4, size=(320, 240), camera="truck", moving=0)
    assert "focal-unobserved" in get_finding_codes(nano.reconstruct(clip.rgb))


def test_blank_clip_gives_finite_output_and_too_few_matches(nano):
    scene = nano.reconstruct(np.full((7, 90, 160, 3), 128, np.uint8))
    assert is_finite(scene) and "too-few-matches" in get_finding_codes(scene)
    assert scene.shots == (0,)


def test_each_shot_has_independent_world_frame(nano, orbit):
    other = procedural_clip(9, frames=4, size=(320, 240), camera="walk", moving=0)
    scene = nano.reconstruct(np.concatenate([orbit.rgb[:4], 255 - other.rgb]))
    assert scene.shots == (0, 4)
    np.testing.assert_allclose(scene.c2w[[0, 4]], make_identity_poses(2), atol=1e-9)
    assert compute_ate_percent(scene.c2w[:4], orbit.c2w[:4]) < 2
    assert compute_ate_percent(scene.c2w[4:], other.c2w) < 2


@pytest.mark.parametrize("shape", [(1, 240, 320), (2, 37, 401), (2, 301, 17)])
def test_short_clips_of_extreme_shapes_give_complete_output(nano, shape):
    scene = nano.reconstruct(np.random.default_rng(0).integers(0, 255, (*shape, 3), np.uint8))
    assert scene.depth.shape == scene.motion.shape == shape
    assert is_finite(scene)
