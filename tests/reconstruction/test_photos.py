"""Photo collections in any order, of mixed sizes, and of one or several scenes."""

import cv2
import numpy as np
import pytest

from tests.accuracy import compute_ate_percent
from tests.reconstruction.findings import get_finding_codes
from ugg4d import Observation, Pipeline, UserError
from ugg4d.data.procedural import procedural_clip
from ugg4d.geometry.alignment import Similarity
from ugg4d.geometry.poses import compute_relative_pose, compute_rotation_angle, compute_se3_exp
from ugg4d.geometry.projection import make_intrinsics
from ugg4d.options import ReconstructOptions
from ugg4d.progress import Progress
from ugg4d.reconstruction.job import reconstruct
from ugg4d.runtime.stack import Stack
from ugg4d.search.selection import Selection

SIZE = (320, 240)
SHUFFLED = [5, 0, 7, 2, 4, 1, 6, 3]


def compute_rotation_errors(c2w, truth):
    estimated, expected = (compute_relative_pose(poses[:-1], poses[1:])[:, :3, :3] for poses in (c2w, truth))
    return compute_rotation_angle(estimated.swapaxes(1, 2) @ expected)


@pytest.fixture(scope="module")
def wide_orbit():
    return procedural_clip(11, frames=8, size=SIZE, camera="orbit", amount=0.9, moving=0)


@pytest.fixture(scope="module")
def shuffled(nano, wide_orbit):
    return nano.reconstruct(wide_orbit.rgb[SHUFFLED])


def test_result_is_independent_of_photo_order(nano, wide_orbit, shuffled):
    assert shuffled.shots == (0,)
    np.testing.assert_allclose(shuffled.c2w[0], np.eye(4), atol=1e-9)
    assert compute_ate_percent(shuffled.c2w, wide_orbit.c2w[SHUFFLED]) < 0.3
    assert compute_ate_percent(shuffled.c2w, nano.reconstruct(wide_orbit.rgb).c2w[SHUFFLED]) < 0.3
    np.testing.assert_array_equal(np.asarray(shuffled.frames), wide_orbit.rgb[SHUFFLED])
    scales = np.median(wide_orbit.depth[SHUFFLED] / np.asarray(shuffled.depth), axis=(1, 2))
    assert scales.max() / scales.min() < 1.02


def test_undistorted_lens_stays_centred_pinhole(shuffled):
    np.testing.assert_allclose(shuffled.intrinsics[:, :2, 2] * 2, [SIZE] * 8)
    assert np.ptp(shuffled.intrinsics, axis=0).max() < 1e-6
    assert shuffled.distortion is None


def test_tracks_are_long_with_low_reprojection_error(shuffled):
    tracks = shuffled.tracks
    assert len(tracks) > 1000 and tracks.lengths.mean() >= 4
    for frame in range(len(shuffled)):
        in_frame = tracks.frames == frame
        projected = shuffled.camera(frame).project(tracks.points[tracks.track_indices[in_frame]])[0]
        assert np.linalg.norm(projected - tracks.pixels[in_frame], axis=1).mean() < 0.4


def test_rotated_photo_and_second_camera_are_registered(nano, wide_orbit):
    photos, c2w, focals = list(wide_orbit.rgb), wide_orbit.c2w.copy(), wide_orbit.intrinsics[:, 0, 0].copy()
    photos[2], c2w[2] = np.rot90(photos[2]), c2w[2] @ compute_se3_exp(np.array([0, 0, 0, 0, 0, np.pi / 2]))
    photos[5], focals[5] = cv2.resize(photos[5][40:200, 40:280], (480, 320)), 2 * focals[5]
    scene = nano.reconstruct(photos)
    assert scene.shots == (0,)
    assert [depth.shape for depth in scene.depth] == [read_photo.shape[:2] for read_photo in photos]
    assert compute_ate_percent(scene.c2w, c2w) < 1 and compute_rotation_errors(scene.c2w, c2w).max() < 0.3
    np.testing.assert_allclose(scene.intrinsics[:, 0, 0], focals, rtol=0.03)


def test_equal_sizes_among_many_cameras_do_not_share_focal_length(nano, wide_orbit):
    crops = [(0, 0), (8, 6), (20, 0), (0, 20), (40, 10)]  # the second is enlarged to the size of the first
    photos = [image[y : SIZE[1] - y, x : SIZE[0] - x] for image, (x, y) in zip(wide_orbit.rgb, crops, strict=False)]
    photos[1] = cv2.resize(photos[1], SIZE, interpolation=cv2.INTER_CUBIC)
    focals = nano.reconstruct(photos).intrinsics[:, 0, 0]
    assert focals[1] / focals[0] == pytest.approx(320 / 304, abs=0.01)


def test_photos_of_two_scenes_make_two_shots(nano, wide_orbit):
    other = 255 - procedural_clip(9, frames=3, size=SIZE, camera="walk", moving=0).rgb
    scene = nano.reconstruct([wide_orbit.rgb[2], other[1], wide_orbit.rgb[0], other[0], wide_orbit.rgb[1], other[2]])
    assert scene.frame_shots.tolist() == [0, 1, 0, 1, 0, 1]
    assert "several-shots" in get_finding_codes(scene)


def test_nadir_strips_over_planar_ground_are_reconstructed(nano):
    rng, intrinsics = np.random.default_rng(0), make_intrinsics(300, SIZE)
    octaves = [cv2.resize(rng.normal(size=(900 // k, 900 // k, 3)), (900, 900), interpolation=2) for k in (4, 15, 50)]
    ground = (128 + 30 * sum(octaves)).clip(0, 255).astype(np.uint8)
    c2w = compute_se3_exp(np.array([[0, 0, 0, *rng.normal(0, 0.01, 2), np.pi * (i // 4)] for i in range(8)]))
    c2w[:, :3, 3] = [(380 + 130 * (i // 4), 300 + 80 * min(i, 7 - i), -300) for i in range(8)]
    centred = intrinsics - 0.5 * np.eye(3, k=2) - 0.5 * np.diag([0, 1], 1)
    photos = [cv2.warpPerspective(ground, centred @ np.linalg.inv(pose)[:3, [0, 1, 3]], SIZE) for pose in c2w]
    scene = nano.complete(Observation([photos[i] for i in SHUFFLED], focal_hints=300))
    assert compute_ate_percent(scene.c2w, c2w[SHUFFLED]) < 0.5
    assert compute_rotation_errors(scene.c2w, c2w[SHUFFLED]).max() < 0.3


def test_accurate_prior_connects_photos_without_feature_matches(nano, monkeypatch):
    monkeypatch.setattr("ugg4d.matching.geometric_verification.match_and_verify", lambda *_: np.empty((0, 2), int))
    c2w = compute_se3_exp(np.array([[0.5 * i, 0, 0, 0, -0.1 * i, 0.9 * i] for i in range(3)]))
    clip = procedural_clip(11, size=SIZE, c2w=c2w, moving=0)

    def select_perturbed_truth(window):
        frame_indices = [
            np.abs(clip.rgb - image.astype(int)).sum((1, 2, 3)).argmin() for image in window.observation.frames.values()
        ]
        frame_indices *= window.observation.length // len(frame_indices)
        poses = Similarity(0.2).transform_poses(clip.c2w[frame_indices]) @ compute_se3_exp(
            np.outer(frame_indices, [0, 0, 0, 0.01, -0.01, 0])
        )
        return Selection(poses, clip.intrinsics[frame_indices], 0.2 * clip.depth[frame_indices])

    scene = reconstruct(
        lambda: nano.model, Observation(clip.rgb), ReconstructOptions(), Progress(), select_perturbed_truth
    )
    assert scene.shots == (0,)
    assert compute_rotation_errors(scene.c2w, clip.c2w).max() < 0.2


def test_release_model_accepts_unordered_photos(tiny_release, wide_orbit):
    # Its weights are random, so its depth is useless and the focal length must come from EXIF.
    photos = Observation(wide_orbit.rgb[SHUFFLED], focal_hints=wide_orbit.intrinsics[0, 0, 0])
    scene = Pipeline.load(tiny_release, device="cpu").complete(photos, steps=1)
    assert compute_ate_percent(scene.c2w, wide_orbit.c2w[SHUFFLED]) < 2


def test_too_many_unordered_photos_are_rejected_before_reading(nano):
    read_indices = set()

    def read_photo(index):
        read_indices.add(index)
        return np.random.default_rng(index).integers(0, 255, (24, 32, 3), np.uint8)

    with pytest.raises(UserError, match="5,001 images are in no order"):
        nano.reconstruct(Stack(5001, read_photo, lambda _: (32, 24)))
    assert len(read_indices) < 100
