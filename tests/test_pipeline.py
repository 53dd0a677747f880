import cv2
import numpy as np
import pytest

from ugg4d import Observation, Pipeline, UserError
from ugg4d.geometry.poses import make_poses
from ugg4d.geometry.projection import make_intrinsics
from ugg4d.progress import Progress


def test_unknown_keyword_is_rejected_before_input_is_read(nano):
    with pytest.raises(UserError, match="no option sample here; did you mean samples"):
        nano.reconstruct("missing.mp4", sample=4)
    with pytest.raises(UserError, match=r"no option gpu here; choose from device, .*window"):
        Pipeline.load(gpu=0)
    with pytest.raises(UserError, match="no option amount"):
        nano.complete(Observation(np.zeros((1, 8, 8, 3), np.uint8)), amount=2)


def make_texture(width, height):
    coarse = np.random.default_rng(0).integers(0, 256, (height // 6, width // 6, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


@pytest.mark.parametrize("size", [(1080, 1920), (1242, 375)])
def test_depth_and_intrinsics_are_at_input_resolution(nano, size):
    scene = nano.reconstruct(make_texture(*size))
    assert scene.depth.shape == (1, *size[::-1])
    assert scene.depth[0].min() > 0
    np.testing.assert_allclose(scene.intrinsics[0, :2, 2], np.divide(size, 2), atol=0.1)


def test_fronto_parallel_plane_has_constant_depth(nano):
    """Depth is along the optical axis: the corners' ray distance is 40% greater than the centre's."""
    wall, steps = make_texture(360, 240), np.arange(4)
    frames = [wall[:, 10 * step : 320 + 10 * step] for step in steps]
    c2w = make_poses(np.eye(3), np.outer(steps, [0.1, 0, 0]))
    scene = nano.reconstruct(frames, cameras={"c2w": c2w, "intrinsics": make_intrinsics(200, (320, 240))})
    assert np.quantile(scene.depth[1], [0.02, 0.98]) == pytest.approx(2, rel=0.02)


@pytest.mark.parametrize("length", [49, 50, 51])
def test_clip_length_is_preserved_near_window_length(tiny_release, length):
    pipeline = Pipeline.load(tiny_release, device="cpu", window=50, frame_size=(32, 32))
    scene = pipeline.reconstruct([make_texture(48, 48)] * length, refine=False, steps=1)
    assert len(scene) == len(scene.depth) == length


def test_each_stage_is_reported_and_timed(nano):
    stages = []
    progress = Progress(lambda stage, done, total: stages.append(stage))
    seconds = nano.reconstruct(make_texture(64, 48), progress=progress).provenance.seconds
    assert seconds.keys() == set(stages)
    assert seconds["sampling"] > 0
