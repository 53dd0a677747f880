import av
import cv2
import numpy as np
import PIL.Image
import pytest

from tests.io.sample_files import compute_mean_error, make_image, write_video
from ugg4d.io.media.frame_source import open_video, read_frame_source
from ugg4d.io.media.images import decode_image

RAMP = np.tile(np.linspace(0, 1, 64), (48, 1))
SIGNALS = [RAMP / 2, RAMP, 0.5 + RAMP / 2]
"""A dark, a full and a bright frame, which a range for each frame would make equal."""


def check_frames(frames):
    for frame, signal in zip(frames, SIGNALS, strict=True):
        assert np.abs(frame - 255 * signal[..., None]).mean() < 2


@pytest.mark.parametrize(
    ("suffix", "dtype", "channel_count", "low", "high"),
    [
        ("tif", np.uint16, 1, 29_000, 30_000),
        ("png", np.uint16, 1, 1, 4095),
        ("pgm", np.uint16, 1, 1, 4095),
        ("png", np.uint16, 3, 1, 1023),
        ("tif", np.uint16, 3, 1, 1023),
        ("ppm", np.uint16, 3, 1, 1023),
        ("tif", np.float32, 1, -10, 35),
    ],
)
def test_clip_is_stretched_by_one_range_that_ignores_hot_pixels(tmp_path, suffix, dtype, channel_count, low, high):
    for index, signal in enumerate(SIGNALS):
        levels = np.dstack([low + (high - low) * signal] * channel_count).astype(dtype)
        levels[0, 0] = 60_000
        cv2.imwrite(str(tmp_path / f"{index}.{suffix}"), levels)
    frames = read_frame_source(tmp_path).frames
    check_frames(frames)
    check_frames(decode_image(frames.read_jpeg(index)) for index in range(3))


def test_16_bit_video_is_stretched(tmp_path):
    frames = [av.VideoFrame.from_ndarray((29_000 + 1000 * signal).astype(np.uint16), "gray16le") for signal in SIGNALS]
    path = write_video(tmp_path / "a.mkv", frames, "ffv1", "gray16le")
    check_frames(read_frame_source(path).frames)
    check_frames(open_video(path)[0])


@pytest.mark.parametrize("convert", [list, lambda arrays: list(map(PIL.Image.fromarray, arrays))])
def test_frames_in_memory_are_stretched(convert):
    check_frames(read_frame_source(convert([(29_000 + 1000 * signal).astype(np.uint16) for signal in SIGNALS])).frames)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_full_range_colour_image_keeps_its_levels_and_alpha(tmp_path, suffix):
    colour, path = make_image(), tmp_path / f"a.{suffix}"
    cv2.imwrite(str(path), np.dstack([colour[..., ::-1], np.uint8(255) * (RAMP < 0.5)]) * np.uint16(257))
    source = read_frame_source(path)
    assert compute_mean_error(source.frames[0][:, :32], colour[:, :32]) == 0
    assert (source.frames[0][:, 32:] == 255).all() and np.array_equal(source.masks[0], RAMP < 0.5)
