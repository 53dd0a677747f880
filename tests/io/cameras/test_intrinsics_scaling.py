import numpy as np
import pytest

from ugg4d.geometry.projection import make_intrinsics
from ugg4d.io.cameras import CameraRecords, scale_intrinsics_to_frames
from ugg4d.options import InputOptions
from ugg4d.runtime.errors import UserError


def scale_intrinsics(intrinsics, size, image_size=None, camera_pixels=None, same_images=True):
    records = CameraRecords(intrinsics=intrinsics[None], image_sizes=image_size and np.array([image_size], float))
    return scale_intrinsics_to_frames(
        records, size, InputOptions(camera_pixels=camera_pixels), same_images=same_images
    )[0]


def test_intrinsics_scale_to_downsampled_images_with_rounded_sides():
    scaled = scale_intrinsics(make_intrinsics(700, (1242, 375)), (512, 155), image_size=(1242, 375))
    np.testing.assert_allclose(scaled, [[700 * 512 / 1242, 0, 256], [0, 700 * 155 / 375, 77.5], [0, 0, 1]])


@pytest.mark.parametrize(
    ("size", "focal"),
    [((1920, 1080), 1125), ((1080, 1920), 843.75), ((400, 300), 312.5), ((384, 256), 266.5)],
)
def test_paper_crop_intrinsics_require_camera_pixels(size, focal):
    paper_intrinsics = make_intrinsics(300, (384, 288))
    with pytest.raises(UserError, match="--camera-pixels authors"):
        scale_intrinsics(paper_intrinsics, size)
    np.testing.assert_allclose(
        scale_intrinsics(paper_intrinsics, size, camera_pixels="authors"), make_intrinsics(focal, size), atol=0.51
    )
    np.testing.assert_array_equal(scale_intrinsics(paper_intrinsics, size, camera_pixels="frames"), paper_intrinsics)


@pytest.mark.parametrize(("size", "centre"), [((384, 288), (190, 146)), ((1242, 375), (609.6, 172.9))])
def test_centred_intrinsics_without_image_size_are_unchanged(size, centre):
    intrinsics = make_intrinsics(500, np.multiply(centre, 2))
    np.testing.assert_array_equal(scale_intrinsics(intrinsics, size), intrinsics)


def test_aspect_mismatch_requires_camera_pixels_only_for_same_images():
    wide = {"intrinsics": make_intrinsics(100, (200, 100)), "image_size": (200, 100), "size": (50, 50)}
    with pytest.raises(UserError, match=r"200x100, but the frames are 50x50.*cropped or stretched"):
        scale_intrinsics(**wide)
    np.testing.assert_allclose(scale_intrinsics(**wide, camera_pixels="cropped"), make_intrinsics(50, (50, 50)))
    np.testing.assert_allclose(scale_intrinsics(**wide, same_images=False), make_intrinsics(50, (50, 50)))
    np.testing.assert_allclose(
        scale_intrinsics(**wide, camera_pixels="stretched"), [[25, 0, 25], [0, 50, 25], [0, 0, 1]]
    )
    with pytest.raises(UserError, match="upright"):
        scale_intrinsics(**wide | {"size": (100, 200)})
