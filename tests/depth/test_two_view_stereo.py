import numpy as np

from ugg4d.depth.two_view_stereo import estimate_pair_depth
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.posed_image import PosedImage


def make_photo(room, frame, disparity, image=None):
    camera = Camera(room.c2w[frame], room.intrinsics[frame], room.rgb.shape[2:0:-1])
    return PosedImage(camera, room.rgb[frame] if image is None else image, disparity.astype(np.float32))


def test_depth_of_the_wrong_scale_and_slant_is_corrected(room):
    slant = np.linspace(0.8, 1.25, room.depth.shape[2])
    measured = estimate_pair_depth(
        make_photo(room, 0, 40 * slant / room.depth[0]), make_photo(room, 4, 0.01 / room.depth[4] ** 0.8)
    )
    for result, truth in zip(measured, room.depth[[0, 4]], strict=True):
        error = np.abs(np.log(result.disparity * truth))
        confident = result.log_sigma < np.median(result.log_sigma)
        assert np.median(error) < 0.02
        assert error[confident].mean() < error[~confident].mean()


def test_blank_photos_are_not_matched(room):
    blank = np.full_like(room.rgb[0], 128)
    assert estimate_pair_depth(*(make_photo(room, frame, 1 / room.depth[frame], blank) for frame in (0, 4))) is None
