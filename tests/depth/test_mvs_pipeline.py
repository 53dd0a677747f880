from dataclasses import replace

import cv2
import numpy as np
import pytest

from tests.wall_scene import make_wall_scene
from ugg4d.depth.mvs.pipeline import compute_dense_maps
from ugg4d.geometry.projection import resize_intrinsics
from ugg4d.progress import Progress
from ugg4d.runtime.stack import Stack


def downsample_depth(scene, **maps):
    """Imitate reconstructed depth: downsampled, blurred and with a smooth error."""
    coarse = np.stack([cv2.blur(depth, (7, 7))[::2, ::2] for depth in scene.maps.depth])
    coarse *= 1 + 0.1 * np.sin(np.arange(coarse.shape[2], dtype=np.float32) / 5)
    stacks = {name: Stack.wrap(values) for name, values in ({"depth": coarse} | maps).items()}
    return replace(scene, maps=replace(scene.maps, **stacks))


def run_mvs(scene):
    return replace(scene, maps=compute_dense_maps(scene, Progress()))


def is_accurate(depth, truth):
    return np.abs(np.asarray(depth) / np.asarray(truth) - 1) < 0.03


@pytest.fixture(scope="module")
def truth():
    return make_wall_scene(16)


def test_mvs_improves_every_frame_and_confidence_predicts_accuracy(truth):
    coarse = downsample_depth(truth)
    dense = run_mvs(coarse)
    accurate, static = is_accurate(dense.maps.depth, truth.depth), ~np.asarray(truth.motion)
    assert is_accurate(coarse.depth, truth.depth)[static].mean() < 0.3
    assert min(frame[mask].mean() for frame, mask in zip(accurate, static, strict=True)) > 0.85
    confidence = np.asarray(dense.maps.confidence)
    assert confidence[accurate & static].mean() > 1.3 * confidence[~accurate & static].mean()
    assert confidence.max() < 1
    np.testing.assert_array_equal(np.asarray(dense.depth)[~static], np.asarray(coarse.depth)[~static])


def test_unknown_depth_stays_unknown(truth):
    depth = np.asarray(downsample_depth(truth).maps.depth)
    depth[:, :10], depth[3] = 0, 0
    coarse = downsample_depth(truth, depth=depth)
    dense = run_mvs(coarse)
    np.testing.assert_array_equal(np.asarray(dense.maps.depth) == 0, np.asarray(coarse.depth) == 0)
    assert not np.asarray(dense.maps.confidence)[:, :20].any()


def test_given_depth_keeps_its_values_and_size(truth):
    confidence = np.asarray(truth.maps.confidence)
    confidence[0], confidence[5, :20] = 1, 1
    coarse = replace(downsample_depth(truth, confidence=confidence), fixed_depth=Stack.wrap(confidence == 1))
    before, after = (np.asarray(scene.maps.depth) for scene in (coarse, run_mvs(coarse)))
    np.testing.assert_array_equal(after[confidence == 1], before[confidence == 1])
    assert is_accurate(after[5, 20:], truth.depth[5, 40::2, ::2]).mean() > 0.7


def test_shot_without_parallax_is_unchanged(truth):
    static_scene = downsample_depth(make_wall_scene(4, translation=0.0))
    assert compute_dense_maps(static_scene, Progress()) is static_scene.maps
    single_frame_shot = replace(downsample_depth(truth), frame_shots=np.arange(16) == 7)
    np.testing.assert_array_equal(run_mvs(single_frame_shot).depth[7], single_frame_shot.depth[7])


def test_frames_may_differ_in_size():
    truth = make_wall_scene(5, mover=False)
    sizes = [(128, 96), (96, 72)] * 2 + [(128, 96)]
    frames = [cv2.resize(*pair, interpolation=cv2.INTER_AREA) for pair in zip(truth.frames, sizes, strict=True)]
    intrinsics = [resize_intrinsics(k, (128, 96), size) for k, size in zip(truth.intrinsics, sizes, strict=True)]
    mixed = replace(downsample_depth(truth), frames=Stack.wrap(frames), intrinsics=np.array(intrinsics))
    assert is_accurate(run_mvs(mixed).maps.depth, truth.depth).mean((1, 2)).min() > 0.8


def test_untrusted_frame_is_unchanged_and_not_a_source():
    truth = make_wall_scene(4, mover=False)
    c2w = truth.c2w.copy()
    c2w[1, :3, 3] += 0.2
    coarse = replace(downsample_depth(truth), c2w=c2w, trusted=np.arange(4) != 1)
    dense = run_mvs(coarse)
    np.testing.assert_array_equal(dense.depth[1], coarse.depth[1])
    assert is_accurate(dense.depth[[0, 2, 3]], truth.depth[[0, 2, 3]]).mean() > 0.8


def test_dense_option_runs_mvs_and_is_recorded(nano, room):
    scene = nano.reconstruct(room.rgb[::2], dense=True)
    assert scene.provenance.settings["dense"] is True
    assert "narrow stereo" in scene.provenance.seconds
    depth = np.asarray(scene.maps.depth)
    assert is_accurate(depth * np.median(room.depth[::2] / depth), room.depth[::2]).mean() > 0.8


def test_sparse_given_depth_survives_reconstruction_and_stereo(nano, room):
    given = np.zeros_like(room.depth[::2])
    given[:, 3::17, 2::13] = room.depth[::2, 3::17, 2::13]
    depth = np.asarray(nano.reconstruct(room.rgb[::2], depth=given, dense=True).maps.depth)
    np.testing.assert_array_equal(depth[given > 0], given[given > 0])
    assert is_accurate(depth, room.depth[::2]).mean() > 0.8
