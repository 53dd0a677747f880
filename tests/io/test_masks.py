import io

import av
import cv2
import numpy as np
import PIL.Image
import pytest

from tests.io.sample_files import make_image, make_random_poses, write_colmap, write_images, write_video
from ugg4d import Observation
from ugg4d.io.inputs import read_observation
from ugg4d.matching.resized_frames import resize_frames
from ugg4d.progress import Progress
from ugg4d.runtime.errors import UserError

KEEP_MASK = np.ones((48, 64), bool)
KEEP_MASK[20:, 13:40] = False
WHITE = KEEP_MASK * np.uint8(255)
FRAMES = [make_image(seed) for seed in range(3)]


def make_palette_mask():
    image = PIL.Image.fromarray(KEEP_MASK.astype(np.uint8)).convert("P")
    image.putpalette([0, 0, 0, 128, 0, 0])
    return image


def make_jpeg_decoded_mask():
    buffer = io.BytesIO()
    PIL.Image.fromarray(WHITE).save(buffer, "JPEG", quality=80)
    return np.array(PIL.Image.open(buffer))


def make_rgba(colour, alpha):
    return np.dstack([np.broadcast_to(np.atleast_3d(colour), (48, 64, 3)), alpha]).astype(np.uint8)


MASK_FILES = {
    "grey.png": WHITE,
    "one bit.png": KEEP_MASK,
    "ones.png": KEEP_MASK.astype(np.uint8),
    "labels.png": KEEP_MASK * np.arange(1, 65, dtype=np.uint8),
    "deep.png": KEEP_MASK * np.uint16(65535),
    "palette.png": make_palette_mask(),
    "noisy.jpg": WHITE,
    "colour.jpg": np.dstack([WHITE] * 3),
    "once a jpeg.png": make_jpeg_decoded_mask(),
    "opaque.png": make_rgba(WHITE, np.full((48, 64), 255)),
    "white on nothing.png": make_rgba(255, WHITE),
    "black on nothing.png": make_rgba(0, ~WHITE),
    "cut out.png": make_rgba(FRAMES[0] * (np.arange(64) > 5)[:, None], WHITE),
    "floats.tif": KEEP_MASK.astype(np.float32),
}


@pytest.mark.parametrize("name", MASK_FILES)
def test_mask_is_identical_in_every_image_format(tmp_path, name):
    image = MASK_FILES[name]
    (PIL.Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(tmp_path / name)
    np.testing.assert_array_equal(read_observation(FRAMES, masks=tmp_path / name).masks.stack, [KEEP_MASK] * 3)


@pytest.mark.parametrize("template", ["{}.png", "{}.jpg.png", "{}_mask.png", "mask_{}.png"])
def test_mask_directory_is_matched_by_name(tmp_path, template):
    write_images(tmp_path / "photos", ["door.jpg", "gate.jpg", "wall.jpg"])
    (tmp_path / "masks").mkdir()
    for name, mask in {"wall": WHITE, "door": ~WHITE}.items():
        cv2.imwrite(str(tmp_path / "masks" / template.format(name)), mask)
    observation = read_observation(tmp_path / "photos", masks=tmp_path / "masks")
    assert list(observation.masks) == [0, 2]
    assert [(finding.code, finding.frames) for finding in observation.findings] == [("partly-given", (1,))]
    np.testing.assert_array_equal(observation.masks.stack, [~KEEP_MASK, KEEP_MASK])


def test_masks_in_the_image_directory_are_not_frames(tmp_path):
    write_images(tmp_path, ["a.jpg", "b.jpg"])
    for name in ("a_mask.png", "b.jpg.png"):
        cv2.imwrite(str(tmp_path / name), WHITE)
    observation = read_observation(tmp_path, masks=tmp_path)
    assert observation.names == ["a.jpg", "b.jpg"]
    np.testing.assert_array_equal(observation.masks.stack, [KEEP_MASK] * 2)


def test_mask_arrays_are_shared_or_per_frame():
    for masks, frames in [
        (KEEP_MASK, [0, 1, 2]),
        (np.dstack([WHITE] * 3), [0, 1, 2]),
        (np.stack([KEEP_MASK] * 3).astype(float), [0, 1, 2]),
        ([None, WHITE, KEEP_MASK], [1, 2]),
        ({2: PIL.Image.fromarray(WHITE)}, [2]),
    ]:
        stack = read_observation(FRAMES, masks=masks).masks
        assert list(stack) == frames
        np.testing.assert_array_equal(stack.stack, [KEEP_MASK] * len(frames))


def test_alpha_is_a_mask_in_files_arrays_and_video(tmp_path):
    frames = [make_rgba(frame, WHITE) for frame in FRAMES]
    for index, frame in enumerate(frames):
        PIL.Image.fromarray(frame).save(tmp_path / f"{index}.png")
    video = write_video(
        tmp_path / "a.mov", [av.VideoFrame.from_ndarray(frame, "rgba") for frame in frames], "png", "rgba"
    )
    planes = np.stack(frames).transpose(0, 3, 1, 2) / 255
    for source in (tmp_path, video, frames, planes, [*map(PIL.Image.fromarray, frames)]):
        np.testing.assert_array_equal(read_observation(source).masks.stack, [KEEP_MASK] * 3)
    left = np.array([[True, False]] * 2)[:, :, None].repeat(4, 1)[..., 0]
    intersection = read_observation(tmp_path, masks=left).take([2, 0]).masks[1]
    np.testing.assert_array_equal(intersection, KEEP_MASK & (np.arange(64) < 32))


def test_mask_is_undistorted_with_its_frame(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), WHITE)
    model = write_colmap(tmp_path / "model", make_random_poses(1), ["a.png"], "SIMPLE_RADIAL 64 48 40 32 24 -0.3")
    observation = read_observation(tmp_path / "a.png", cameras=model, masks=KEEP_MASK)
    assert (observation.masks[0] != KEEP_MASK).sum() > 20
    assert (observation.masks[0] != (observation.frames[0][..., 0] > 127)).sum() < 5


def test_invalid_masks_are_rejected():
    for masks, message in [
        (np.zeros((48, 64)), "all black"),
        (KEEP_MASK.T, "rotate the maps"),
        ([KEEP_MASK] * 2, "2 masks for 3 frames"),
        (3, "a mask must be"),
    ]:
        with pytest.raises(UserError, match=message):
            read_observation(FRAMES, masks=masks)
    masked = Observation([make_rgba(frame, 0 * WHITE) for frame in FRAMES])
    with pytest.raises(UserError, match="leave out every pixel"):
        resize_frames(masked.frames.stack, Progress(), masked.masks)
