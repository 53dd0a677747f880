"""Videos in which a moving object has more matches than the static scene, and videos that cannot be solved."""

import cv2
import numpy as np
import pytest

from tests.accuracy import compute_ate_percent
from tests.reconstruction.findings import get_finding_codes
from ugg4d import Observation
from ugg4d.data.procedural import procedural_clip
from ugg4d.geometry.poses import compute_se3_exp, make_identity_poses
from ugg4d.geometry.projection import make_pixel_centres

SIZE = (320, 240)
X, Y = (make_pixel_centres(SIZE) / SIZE).transpose(2, 0, 1)


def render_texture(shift, seed=0):
    noise = np.random.default_rng(seed).integers(0, 255, (60, 240, 3), np.uint8)
    return cv2.warpAffine(
        noise, np.array([[5.0, 0, shift[0] - 440], [0, 5.0, shift[1] - 30]]), SIZE, flags=cv2.INTER_CUBIC
    )


@pytest.fixture(scope="module")
def walk():
    steps = np.arange(10)[:, None] * np.array([0.07, 0, 0.05, 0, 0.015, 0])
    return procedural_clip(5, size=SIZE, c2w=compute_se3_exp(steps), moving=0)


@pytest.mark.parametrize("seed", [0, 2])
def test_followed_subject_is_masked(nano, walk, seed):
    frames, subject = walk.rgb.copy(), (abs(X - 0.5) < 0.29) & (Y > 0.1)
    for i, frame in enumerate(frames):
        frame[subject] = render_texture((5 * np.sin(i), 5 * np.sin(2 * i)), seed)[subject]
    scene = nano.reconstruct(frames)
    assert compute_ate_percent(scene.c2w, walk.c2w) < 2
    assert "subject-followed" in get_finding_codes(scene)
    assert scene.verdict == "good"
    assert np.asarray(scene.motion)[:, subject].mean() > 0.95 and np.min(scene.depth) > 0


def test_object_passing_lens_does_not_bias_path(nano, walk):
    frames, centres = walk.rgb.copy(), 0.22 * (np.arange(10) - 4.5)
    object_masks = abs(X - 0.5 - centres[:, None, None]) < 0.33
    for frame, centre, mask in zip(frames, centres, object_masks, strict=True):
        frame[mask] = render_texture((centre * SIZE[0], 0))[mask]
    scene = nano.complete(Observation(frames, is_video=True))
    assert "lens-passed" in get_finding_codes(scene)
    assert compute_ate_percent(scene.c2w, walk.c2w) < 3
    assert max((object_masks & ~np.asarray(scene.motion)).mean((1, 2))) < 0.035  # also while it enters and leaves
    assert np.min(scene.depth) > 0


def test_turntable_gives_orbit_but_oscillating_subject_does_not(nano, walk):
    clip = procedural_clip(11, frames=8, size=SIZE, camera="orbit", amount=0.9, moving=0)
    subject = np.hypot(X - 0.5, Y - 0.5) < 0.33
    scene = nano.reconstruct(np.where(subject[..., None], clip.rgb, 255 - walk.rgb[0]))
    assert "turntable" in get_finding_codes(scene) and not np.any(scene.motion)
    assert compute_ate_percent(scene.c2w, clip.c2w) < 2
    assert not np.asarray(scene.depth)[:, np.hypot(X - 0.5, Y - 0.5) > 0.45].any()
    assert np.asarray(scene.depth)[:, subject].min() > 0
    confident = np.asarray(scene.confidence) > 0
    assert confident[:, ~subject].sum() < 0.01 * confident.sum() and confident[:, subject].mean() > 0.75

    oscillating = [render_texture((12 * np.sin(i), 9 * np.cos(1.3 * i))) for i in range(6)]
    scene = nano.reconstruct(np.where(subject[..., None], oscillating, walk.rgb[0]))
    np.testing.assert_allclose(scene.c2w, make_identity_poses(6), atol=1e-9)
    assert scene.verdict == "good"


def test_unrelated_frame_is_untrusted(nano, orbit):
    scene = nano.reconstruct([*orbit.rgb[:4], render_texture((0, 0))])
    assert scene.verdict == "doubtful"
    assert scene.trusted.tolist() == [True] * 4 + [False]
    assert [finding.frames for finding in scene.findings if finding.code == "untrusted-frames"] == [(4,)]
    assert scene.error[:4].max() < 0.3


def test_non_rigid_warps_do_not_get_good_verdict(nano, walk):
    rng = np.random.default_rng(0)
    warps = [cv2.resize(rng.normal(0, 3, (3, 4, 2)), SIZE, interpolation=cv2.INTER_CUBIC) for _ in range(6)]
    source_pixels = [(make_pixel_centres(SIZE) + warp).astype(np.float32) for warp in warps]
    scene = nano.reconstruct(
        [cv2.remap(*pair, None, cv2.INTER_LINEAR) for pair in zip(walk.rgb, source_pixels, strict=False)]
    )
    assert scene.verdict in ("doubtful", "failed")


def test_dissolve_does_not_get_good_verdict(nano, walk, long_orbit):
    blend_weights = np.array([0, 0, 0, 0.2, 0.4, 0.6, 0.8, 1, 1, 1])[:, None, None, None]
    frames = ((1 - blend_weights) * walk.rgb + blend_weights * (255 - long_orbit.rgb[:20:2])).astype(np.uint8)
    assert nano.complete(Observation(frames, is_video=True)).verdict != "good"


def test_blank_clip_gets_failed_verdict(nano):
    scene = nano.reconstruct(np.full((4, 90, 160, 3), 128, np.uint8))
    assert scene.verdict == "failed" and not scene.trusted.any()
