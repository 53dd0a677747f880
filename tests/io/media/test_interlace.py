import cv2
import numpy as np
import pytest

from tests.io.sample_files import compute_mean_error, write_video
from ugg4d.io.media.frame_source import read_frame_source
from ugg4d.options import InputOptions

COARSE = np.random.default_rng(0).integers(20, 236, (8, 40), np.uint8)
WALL = np.dstack([cv2.resize(COARSE, (480, 96), interpolation=cv2.INTER_CUBIC)] * 3)
FIELDS = [np.ascontiguousarray(WALL[:, 6 * field :][:, :128]) for field in range(48)]


@pytest.mark.parametrize("order", ["tff", "bff"])
@pytest.mark.parametrize("tagged", [True, False])
def test_interlaced_video_gives_progressive_frames_with_correct_timestamps(tmp_path, order, tagged):
    first = (np.arange(96) % 2 == (order == "bff"))[:, None, None]
    combed = [np.where(first, early, late) for early, late in zip(FIELDS[::2], FIELDS[1::2], strict=True)]
    tag = {"flags": "+ildct+ilme", "x264-params": f"{order}=1"} if tagged else {}
    path = write_video(tmp_path / "a.mp4", combed, crf="10", **tag)
    frame_source = read_frame_source(path, InputOptions(start=0.3, fps=5))
    np.testing.assert_allclose(frame_source.timestamps, frame_source.input_indices / 10)
    assert len(frame_source) > 9 and compute_mean_error(combed[5], FIELDS[10]) > 12
    for input_index, frame in zip(frame_source.input_indices, frame_source.frames, strict=True):
        # The encoder reads the field order from frame tags, which cannot be set here, so accept either field.
        assert min(compute_mean_error(frame, FIELDS[2 * input_index + late]) for late in range(1 + tagged)) < 3


def test_progressive_video_is_unchanged(tmp_path):
    striped = [np.where((np.arange(96) % 2)[:, None, None], field, field // 2) for field in FIELDS[:20]]
    for frames in (FIELDS[:20], striped):
        frame_source = read_frame_source(write_video(tmp_path / "a.mov", frames, "png", "rgb24"))
        np.testing.assert_array_equal(frame_source.frames, frames)
