"""Videos with zoom, fisheye distortion, loop closures and dropouts."""

import cv2
import numpy as np
import pytest

from tests.accuracy import compute_ate_percent, compute_focal_error
from tests.reconstruction.findings import get_finding_codes
from ugg4d import Observation
from ugg4d.data.procedural import procedural_clip
from ugg4d.geometry.poses import compute_relative_pose, compute_rotation_angle, compute_se3_exp
from ugg4d.geometry.projection import make_intrinsics, make_pixel_centres

SIZE = (320, 240)


def test_zoom_is_detected(nano, long_orbit):
    intrinsics = long_orbit.intrinsics.copy()
    intrinsics[:, :2, :2] *= np.linspace(1, 1.3, len(intrinsics))[:, None, None]
    clip = procedural_clip(4, size=SIZE, moving=0, c2w=long_orbit.c2w, intrinsics=intrinsics)
    scene = nano.reconstruct(clip.rgb)
    assert compute_focal_error(scene, clip) < 0.03
    assert compute_ate_percent(scene.c2w, clip.c2w) < 2


@pytest.mark.parametrize("has_depth", [False, True])
def test_fisheye_distortion_is_estimated_and_removed(nano, orbit, has_depth):
    focal = 230.0
    wide = procedural_clip(4, size=(640, 480), moving=0, c2w=orbit.c2w, intrinsics=make_intrinsics(focal, (640, 480)))
    offsets = make_pixel_centres(SIZE) - np.divide(SIZE, 2)
    angles = np.linalg.norm(offsets, axis=-1, keepdims=True) / focal
    source = (offsets * np.tan(angles) / angles + (319.5, 239.5)).astype(np.float32)
    frames = [cv2.remap(frame, source, None, cv2.INTER_CUBIC) for frame in wide.rgb]
    scene = nano.reconstruct(
        frames, depth={0: cv2.remap(wide.depth[0], source, None, cv2.INTER_NEAREST)} if has_depth else None
    )
    assert {distortion.model for distortion in scene.distortion} == {"RADIAL_FISHEYE"}
    assert "distortion-estimated" in get_finding_codes(scene)
    assert scene.intrinsics[0, 0, 0] == pytest.approx(focal, rel=0.02)
    assert compute_ate_percent(scene.c2w, wide.c2w) < 0.5
    pinhole = wide.rgb[0, 120:360, 160:480]
    assert cv2.PSNR(cv2.blur(scene.frames[0], (3, 3)), cv2.blur(pinhole, (3, 3))) > 32
    if has_depth:
        assert np.quantile(abs(scene.depth[0] / wide.depth[0, 120:360, 160:480] - 1), 0.8) < 0.01


def test_full_circle_closes_loop(nano):
    """On a small circle a wrong focal length causes depth reversal, and the walls are repeated structure."""
    step = np.array([0.12, 0, 0, 0, 2 * np.pi / 24, 0])
    clip = procedural_clip(12, size=(256, 192), moving=0, c2w=compute_se3_exp(np.arange(25)[:, None] * step))
    scene = nano.complete(Observation(clip.rgb, is_video=True))
    assert compute_rotation_angle(compute_relative_pose(scene.c2w[0], scene.c2w[-1])[:3, :3]) < 0.03
    assert np.median(scene.depth[-1] / scene.depth[0]) == pytest.approx(1, abs=0.005)
    assert compute_ate_percent(scene.c2w, clip.c2w) < 1


def test_shot_that_revisits_view_joins_its_world_frame(nano, orbit):
    other = 255 - procedural_clip(9, frames=3, size=SIZE, camera="walk", moving=0).rgb
    scene = nano.complete(Observation([*orbit.rgb[:3], *other, *orbit.rgb[3:]], is_video=True))
    assert scene.frame_shots.tolist() == [0, 0, 0, 1, 1, 1, 0, 0, 0]
    assert compute_ate_percent(scene.c2w[scene.frame_shots == 0], orbit.c2w) < 0.5


def test_overexposed_or_blurred_frames_do_not_split_shot(nano, long_orbit):
    frames = long_orbit.rgb[:12].copy()
    frames[3] = 255
    frames[7:9] = [cv2.GaussianBlur(frame, (0, 0), 20) for frame in frames[7:9]]
    scene = nano.complete(Observation(frames, is_video=True))
    assert scene.shots == (0,)
    assert [finding.frames for finding in scene.findings if finding.code == "blank-frames"] == [(3, 7, 8)]
    sharp = np.delete(np.arange(12), [3, 7, 8])
    assert compute_ate_percent(scene.c2w[sharp], long_orbit.c2w[sharp]) < 1
    assert compute_ate_percent(scene.c2w, long_orbit.c2w[:12]) < 10
